"""Continuous batching with chunked prefill: which requests run, and what is in each batch.

A request is a `Sequence`. It waits in a queue, first come first served, until a slot is free and
the KV cache has cells for its prompt (`admission`). Then each `Scheduler.step`:

1. Plans a batch (`planner`). Every decoding sequence feeds its last token and any draft tokens.
   Prompts fill the rest of the token budget, the earliest virtual finish time first. The budget
   comes from measured step times (`step_times`), so that prefill does not stall decoding for long.
2. Runs the batch. If the KV cache is full, it evicts an idle prefix or else preempts the newest
   sequence, and the next step plans again.
3. Samples all rows at once, appends each sequence's tokens and verifies its draft.

Recurrent and sliding-window models cannot resume from an arbitrary token, so their prefill also
stops at a few positions to save a checkpoint (`checkpoints`).

A prefill-only job fills the cache for a request that is still being typed. It runs alone and in
short steps, only while no request runs or waits, and any request preempts it.
"""
