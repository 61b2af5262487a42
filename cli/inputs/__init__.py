"""What users hand to a command: files, pictures, piped text and rows."""
