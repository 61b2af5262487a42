"""Resolves, pulls and chooses the model that a command uses."""
