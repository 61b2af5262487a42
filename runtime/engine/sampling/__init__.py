"""Choosing each token, within what the request allows."""
