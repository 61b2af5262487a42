"""The saved chats."""
