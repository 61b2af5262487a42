"""The prefix cache: computed tokens, kept in the KV pool, in RAM and on disk for later requests.

Its contract with the scheduler, which sees only `PrefixCache`:

1. A `Slot` mirrors one of the back end's sequences. Only the cache changes a slot, and between
   steps `slot.tokens` is exactly what the back end holds there.
2. `acquire` lends a slot that holds the longest usable prefix of a prompt, short of its last
   token, whose logits are needed. The slot is the borrower's until `release`, and is never evicted.
3. The borrower feeds the back end itself. It reports the tokens that stay with `extend`, and has
   the rejected rest of a draft taken out with `drop_draft`, and tokens that it only tried with
   `rewind`.
4. `match`, `match_anywhere` and `cells` only answer questions. They change nothing.
5. The cache may lose any idle prefix. That costs time, and never changes a reply.
6. Lending or evicting a slot compares a number of prefixes that is linear in the slots.
7. A prefix matches only within its `Scope`, so no answer depends on another caller's tokens.
"""
