"""The sources of guesses at a reply's next tokens, one module each."""
