"""The prefix cache: computed KV state that later requests with the same prefix can reuse.

It has three tiers: idle slots in the KV pool (`slots`), snapshots in RAM, and files (`disk_tier`,
over the folder in `disk`). A request takes its longest match from any tier. When cells run short,
the idle slot with the fewest unshared tokens for its age is evicted, and is first saved to the
lower tiers if enough of it is cached nowhere else. A KV pool in RAM takes memory as it fills, and
`memory` drops the idle prefixes that are old, or whose memory the machine needs.

Its contract with the scheduler, which sees only `PrefixCache` and `MemoryPolicy`:

1. A `Slot` mirrors one of the backend's sequences. Only the cache changes a slot, and between
   steps `slot.tokens` is exactly what the backend holds there.
2. `acquire` returns a slot that holds the longest reusable prefix of a prompt, short of its last
   token, whose logits are needed. The slot is busy until `release`, and is never evicted.
   `try_acquire` does the same at no loss to other chats, or not at all.
3. The scheduler feeds the backend itself. It records committed tokens with `extend`, removes
   rejected draft tokens with `drop_rejected`, and removes a logit probe's tokens with `rewind`.
4. `match`, `match_anywhere` and `num_used_cells` change nothing.
5. The cache may lose any idle prefix. That costs time, and never changes a reply.
6. Acquiring or evicting a slot compares a number of prefixes that is linear in the slots.
7. A prefix matches only within its `Scope`, so no result depends on another caller's tokens.
"""
