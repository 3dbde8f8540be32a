"""The zoo is the catalogue of models, of their revisions and of the files in each revision."""
