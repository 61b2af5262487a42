"""What users see: replies, Markdown, progress and messages."""
