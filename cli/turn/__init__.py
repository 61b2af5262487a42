"""One turn of a chat, from its settings to the saved reply. Front ends only display it."""
