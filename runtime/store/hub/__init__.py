"""Pulls models from the Hugging Face hub."""
