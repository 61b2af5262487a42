"""Choose how many slots a model gets, and whether it speculates.

A slot of most models costs next to nothing. One of a hybrid or sliding-window model takes memory
even while it is empty, and more for each draft token that it can roll back.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.placement.sizes import SlotCost

SLOT_COUNTS = (32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
MAX_GPU_SLOTS, MAX_CPU_SLOTS = 32, 16
# A CPU gains little from more streams than this, so it gets more only at a negligible cost.
USEFUL_CPU_SLOTS = 8
# This many slots come before a context beyond the default. They are dropped before it shrinks.
BASE_SLOTS = 4
# The slots after the first may take this fraction of the memory that they lie in.
SLOT_MEMORY_FRACTION = 0.05
# This much is always affordable.
NEGLIGIBLE_BYTES = 200 * 10**6
# In draft tokens. Each costs a CPU more time than a GPU, so drafts are shorter there.
MAX_GPU_ROLLBACK, MAX_CPU_ROLLBACK = 3, 2


@dataclass
class SlotPolicy:
    cost: SlotCost
    options: LoadOptions
    has_head: bool
    has_gpu: bool
    # The size of the memory that the slots lie in: the best device's, or RAM.
    memory_bytes: int

    def variants(self, candidate: Plan, *, base_only: bool = False) -> list[Plan]:
        """Vary a candidate's slots, draft head and rollback, from the best to the smallest.

        `base_only` is as in `slot_counts`.
        """
        if self.options.draft:
            # A drafter that the user named is never given up, though its rollback may be.
            rollback = self._max_rollback()
            return self._speculating(candidate, self.slot_counts(rollback, base_only), rollback, 0)
        plain = replace(candidate, use_draft_head=False, max_rollback=0)
        variants = [replace(plain, num_slots=count) for count in self.slot_counts(0, base_only)]
        if not self.has_head:
            return variants
        # The model's own head is given up before the second slot is.
        rollback = self._max_rollback()
        counts = self.slot_counts(rollback, base_only)
        counts = [count for count in counts if count > 1] or counts
        return self._speculating(candidate, counts, rollback, 1) + variants

    def slot_counts(self, rollback: int, base_only: bool = False) -> list[int]:
        """The affordable numbers of slots, largest first.

        With `base_only`, more than BASE_SLOTS are affordable only at a negligible cost.
        """
        if self.options.parallel:
            return [self.options.parallel]
        if self.has_gpu:
            max_slots, useful_slots = MAX_GPU_SLOTS, MAX_GPU_SLOTS
        else:
            max_slots, useful_slots = MAX_CPU_SLOTS, USEFUL_CPU_SLOTS
        if base_only:
            useful_slots = BASE_SLOTS

        def is_affordable(count: int) -> bool:
            budget = self._budget_bytes if count <= useful_slots else NEGLIGIBLE_BYTES
            return self._extra_bytes(count, rollback) <= budget

        return [count for count in SLOT_COUNTS if count <= max_slots and is_affordable(count)]

    def _speculating(
        self, candidate: Plan, counts: list[int], max_rollback: int, min_rollback: int
    ) -> list[Plan]:
        """The variants with a drafter: ever fewer slots, and then ever less rollback."""
        candidate = replace(candidate, use_draft_head=self.has_head, max_rollback=max_rollback)
        fewer_slots = [replace(candidate, num_slots=count) for count in counts]
        rollbacks = reversed(range(min_rollback, max_rollback))
        return fewer_slots + [replace(fewer_slots[-1], max_rollback=less) for less in rollbacks]

    def _max_rollback(self) -> int:
        """The deepest rollback that keeps the base slots within their budget, and at least one."""
        if not self.cost.rollback_bytes:
            return 0
        num_slots = self.options.parallel or BASE_SLOTS
        rollback = MAX_GPU_ROLLBACK if self.has_gpu else MAX_CPU_ROLLBACK
        while rollback > 1 and self._extra_bytes(num_slots, rollback) > self._budget_bytes:
            rollback -= 1
        return rollback

    def _extra_bytes(self, num_slots: int, rollback: int) -> int:
        """The memory of the slots after the first."""
        return (num_slots - 1) * (self.cost.state_bytes + rollback * self.cost.rollback_bytes)

    @property
    def _budget_bytes(self) -> float:
        return max(NEGLIGIBLE_BYTES, SLOT_MEMORY_FRACTION * self.memory_bytes)
