"""Runs chat templates, which are untrusted code, within limits on time and memory."""
