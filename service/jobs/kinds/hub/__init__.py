"""Import and export jobs move models between the zoo and a Hugging Face Hub."""
