"""This package serves the zoo through the Hugging Face Hub's protocol, so that unmodified Hub clients can use it."""
