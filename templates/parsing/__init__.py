"""A model's output becomes events: thought, answer and tool calls."""
