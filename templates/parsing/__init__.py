"""The streaming parser: model output becomes thinking, text and tool call events."""
