"""Chat templates: conversations to prompts, and model output to events."""
