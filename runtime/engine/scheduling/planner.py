"""Plan the next batch: which adapter runs, and how many tokens each sequence feeds."""

import time

from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation.cost_model import CostModel, RecurrentCosts
from fireside.runtime.engine.speculation.speculator import MAX_DRAFT_TOKENS
from fireside.runtime.llama.backend import Backend, Feed

Batch = dict[Sequence, Feed]

# A decoding sequence with more forced or replayed tokens than this is planned as a prefill.
MAX_DECODE_FEED_TOKENS = 32
# How long one LoRA adapter's sequences run while another's wait.
ADAPTER_TIME_SLICE_S = 0.25
# A batch's shape changes its rounding. So a seeded sequence that runs alone is planned with these
# fixed figures, in units of one decode step, and not with measured times.
SEEDED_CHUNK_TOKENS = 256
SEEDED_TOKEN_COST = 0.35
SEEDED_STEP_COSTS = [0.0, 1.0, *(2 + SEEDED_TOKEN_COST * n for n in range(1, MAX_DRAFT_TOKENS + 1))]


class Planner:
    """Reads sequences and never changes them. Its only state is timing."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._step_times = StepTimes()
        self._adapter, self._slice_ends_at = "", 0.0
        self._next_image_at = 0.0

    def select_by_adapter(self, running: list[Sequence]) -> list[Sequence]:
        """Select the sequences of one adapter, round robin, since it applies to a whole batch."""
        adapters = sorted({sequence.job.adapter for sequence in running})
        now = time.perf_counter()
        if self._adapter not in adapters or now >= self._slice_ends_at:
            self._adapter = next((name for name in adapters if name > self._adapter), adapters[0])
            self._slice_ends_at = now + ADAPTER_TIME_SLICE_S
        return [sequence for sequence in running if sequence.job.adapter == self._adapter]

    def select_image_prefill(self, sequences: list[Sequence]) -> Sequence | None:
        """Select a sequence whose image to prefill now, if any. An image takes a whole step."""
        at_image = [seq for seq in sequences if seq.num_computed_tokens in seq.images]
        if len(at_image) < len(sequences) and time.perf_counter() < self._next_image_at:
            return None
        return min(at_image, key=lambda sequence: sequence.virtual_finish_time, default=None)

    def cost_model(self, sequences: list[Sequence]) -> CostModel | None:
        """Model what drafts would cost in the next step.

        Returns None if it can take no drafts: it has prefill, is full, or has not been timed.
        """
        if not all(map(_is_decode, sequences)):
            return None
        backend, times, num_seqs = self._backend, self._step_times, len(sequences)
        max_tokens = min(backend.max_outputs, backend.max_batch_tokens)
        if _is_seeded_and_alone(sequences):
            step_s, token_s, pass_s = SEEDED_STEP_COSTS[: max_tokens + 1], SEEDED_TOKEN_COST, 0.0
        else:
            step_s = times.costs(num_seqs, max_tokens)
            token_s, pass_s = times.marginal_token_s(num_seqs), times.pass_overhead_s(num_seqs)
        recurrent = (
            RecurrentCosts(backend.max_rollback, token_s, pass_s) if backend.recurrent else None
        )
        num_uncomputed = {seq.slot.id: seq.num_uncomputed_tokens for seq in sequences}
        costs = CostModel(step_s, num_uncomputed, recurrent)
        return costs if costs.max_draft_tokens > 0 else None

    def plan(self, sequences: list[Sequence], drafts: dict[int, list[int]]) -> Batch:
        """Build a batch: every decode with its slot's draft, and then a chunk of prefill."""
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in sequences:
            (decodes if _is_decode(sequence) else prefills).append(sequence)
        token_budget = self._backend.max_batch_tokens
        batch: Batch = {}
        for sequence in decodes:
            draft = drafts.get(sequence.slot.id, [])
            token_budget -= _add_feed(batch, sequence, token_budget, draft)
        if prefills:
            if prefills[0].job.prefill_only:
                chunk_size = self._step_times.low_priority_chunk_size()
            elif _is_seeded_and_alone(sequences):
                chunk_size = SEEDED_CHUNK_TOKENS
            else:
                chunk_size = self._step_times.chunk_size(len(decodes))
            # Decode tokens count towards the chunk, so that the whole batch has an aligned size.
            token_budget = min(token_budget, max(chunk_size - len(decodes), chunk_size // 2))
        for sequence in sorted(prefills, key=lambda sequence: sequence.virtual_finish_time):
            token_budget -= _add_feed(batch, sequence, token_budget, [])
        return batch

    def record_step_time(self, batch: Batch, elapsed_s: float) -> None:
        num_tokens = sum(len(feed.tokens) for feed in batch.values())
        num_prefill_tokens = sum(len(feed.tokens) for s, feed in batch.items() if not s.decoding)
        if num_prefill_tokens:
            self._step_times.record_prefill(elapsed_s, num_tokens, num_prefill_tokens)
            return
        num_passes = 1
        if self._backend.recurrent:
            # A recurrent model takes one forward pass for each distinct feed length.
            num_passes = len({len(feed.tokens) for feed in batch.values()})
        self._step_times.record_decode(elapsed_s, num_tokens, len(batch), num_passes)

    def record_image_time(self, elapsed_s: float) -> None:
        # Other sequences get as much time as this image took, before the next image.
        self._next_image_at = time.perf_counter() + elapsed_s


def _is_decode(sequence: Sequence) -> bool:
    return sequence.decoding and sequence.num_uncomputed_tokens <= MAX_DECODE_FEED_TOKENS


def _is_seeded_and_alone(sequences: list[Sequence]) -> bool:
    return len(sequences) == 1 and sequences[0].seeded


def _add_feed(batch: Batch, sequence: Sequence, token_budget: int, draft: list[int]) -> int:
    """Add what fits of a sequence's uncomputed tokens, then its draft. Return how many in all."""
    start = sequence.num_computed_tokens
    end = min(len(sequence.tokens), start + token_budget, *sequence.chunk_boundaries)
    for image_position in sequence.images:
        if start <= image_position < end:
            end = image_position
    tokens = sequence.tokens[start:end].tolist() + draft
    if tokens:
        num_outputs = 1 + len(draft) if end == len(sequence.tokens) else 0
        batch[sequence] = Feed(sequence.slot.id, start, tokens, num_outputs)
    return len(tokens)
