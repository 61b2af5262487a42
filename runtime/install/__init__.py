"""Fetching and building the engine."""
