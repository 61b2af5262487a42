"""Sampling and constrained decoding: from a row of logits to a sequence's next tokens.

Most rows need only top-k, top-p, min-p and temperature, and `sampler.sample` does a whole batch of
them at once. Any other row is handled alone by its `Sequence`, which:

1. Applies logit bias and penalties (`sampler`, `dry`).
2. Masks the tokens that a grammar, the end of a thought or token healing rules out (`constraints`,
   `healing`).
3. Samples, and then appends the tokens that are *forced*: those that a grammar leaves no choice
   about, or the text that closes a thought at its limit.

A *thought* is a reasoning model's thinking block, between an *opener* and a *closer* such as
<think> and </think>. `thought` tracks it, and `thought_limits`, `loops` and `early_exit` decide
when to *cut* it short. A `logit_probe` reads the logits after tokens that are then discarded, to
score `choices` or to test for an early exit.
"""
