"""Continuous batching: which requests run, and what each step feeds the model."""
