"""Speculative decoding: the drafters, and the one rule for when to use them."""
