"""Tools for a chat: MCP servers and Python functions, and the loop that runs a model's calls."""
