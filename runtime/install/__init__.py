"""Fetches or compiles the bindings (llama-cpp-python), and tests them."""
