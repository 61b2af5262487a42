"""Pulling models from the Hugging Face hub."""
