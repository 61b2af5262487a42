"""Tools for a chat: MCP servers and Python functions, with their names and approvals."""
