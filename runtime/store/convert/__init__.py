"""Conversion of safetensors repositories to GGUF."""
