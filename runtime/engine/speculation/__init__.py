"""Speculative decoding: guess a sequence's next tokens, and verify them all in one step.

A draft token is accepted only if it is the token that the sampler chooses anyway. So a bad draft
costs only time, and the one question is how much to draft. (Logits still round differently with a
batch's shape, which matters to seeded requests.) Before each decode step, `Speculator.propose`:

1. Compares the last drafts with what the model then generated, to update the acceptance rates.
2. Runs the lookup drafter (`ngrams`, over `ngram_counts`), which takes almost no time.
3. Runs the model drafter (`greedy`, over a draft head or a `standalone` draft model) if that is
   expected to raise throughput. If not, it is still tried now and then, within an exploration
   budget, in case acceptance has risen.
4. Keeps each sequence's better draft, and cuts the drafts to the lengths that maximize expected
   tokens a second under the measured step times (`cost_model`).

The scheduler appends the drafts to the batch, and verifies them. `drafter` has the interfaces.
"""
