"""Measured step times, and the prefill chunk size and decode costs that follow from them."""

from collections import defaultdict

import numpy as np

from fireside.runtime.engine.timing import StepTime, update_ema

# The target duration of a step with prefill: when other sequences are decoding, and when none is.
MIXED_STEP_S = 0.25
PREFILL_STEP_S = 1.0
# The same for a prefill-only job. A request that arrives waits for the rest of such a step.
LOW_PRIORITY_STEP_S = 0.2
# Attention is computed in blocks of this many tokens, and smaller chunks are slower.
CHUNK_ALIGNMENT = 64
MIN_CHUNK_TOKENS = 16
# Each step lowers every batch size's time by this factor. Otherwise a slow period could keep
# a size from ever being used, and so measured, again.
DECAY = 0.9995
# A step without drafts that takes under this fraction of its usual time has a much shorter
# context, so the times of the other batch sizes are stale.
STALE_FRACTION = 0.6


class StepTimes:
    """In its methods, `num_seqs` counts the decoding sequences in a batch."""

    def __init__(self) -> None:
        self._prefill_token_s = 0.0
        # The same by batch size, for sizes that are multiples of `CHUNK_ALIGNMENT`.
        self._prefill_token_s_by_size: dict[int, float] = {}
        # A decode step's time, by its number of sequences and then of tokens. This is far from
        # linear: on some CPUs two tokens cost three times one, and eight less than seven.
        self._decode_times: defaultdict[int, dict[int, StepTime]] = defaultdict(dict)

    def chunk_size(self, num_seqs: int) -> int:
        """Choose how many prompt tokens the next step should prefill."""
        if not self._prefill_token_s:
            return CHUNK_ALIGNMENT
        # Where a decode step is slow anyway, small chunks would only repeat its fixed cost.
        decode_s = self._plain_step_s(1)
        if not num_seqs:
            size = int(max(PREFILL_STEP_S, 20 * decode_s) / self._prefill_token_s)
            return max(self._min_efficient_chunk(), size - size % CHUNK_ALIGNMENT)
        size = int(max(MIXED_STEP_S, 4 * decode_s) / self._prefill_token_s)
        if size < CHUNK_ALIGNMENT // 2:
            return max(MIN_CHUNK_TOKENS, size)
        return max(CHUNK_ALIGNMENT, size - size % CHUNK_ALIGNMENT)

    def low_priority_chunk_size(self) -> int:
        """Choose how many tokens of a prefill-only job the next step should take."""
        if not self._prefill_token_s:
            return MIN_CHUNK_TOKENS
        step_s = max(LOW_PRIORITY_STEP_S, 2 * self._plain_step_s(1))
        size = int(step_s / self._prefill_token_s)
        return max(MIN_CHUNK_TOKENS, size - size % MIN_CHUNK_TOKENS)

    def costs(self, num_seqs: int, max_tokens: int) -> list[float]:
        """Estimate a decode step's seconds for each batch size from 0 to `max_tokens`.

        The list is empty until a step without drafts has been timed.
        """
        times = self._decode_times[num_seqs]
        measured = {size: each.seconds for size, each in times.items() if each.seconds}
        if num_seqs not in measured:
            return []
        sizes = sorted(measured)
        seconds = [measured[size] for size in sizes]
        # Extrapolate optimistically past the largest measured size, so that larger ones get tried.
        end_s = seconds[-1] + self.marginal_token_s(num_seqs) * max_tokens
        curve = np.interp(
            range(max_tokens + 1), [*sizes, sizes[-1] + max_tokens], [*seconds, end_s]
        )
        costs: list[float] = curve.tolist()
        return costs

    def marginal_token_s(self, num_seqs: int) -> float:
        """Estimate a lower bound on the time that one more token adds to a decode step."""
        per_seq_s = self._plain_step_s(num_seqs) / num_seqs
        # A short prompt's time for each token is mostly the step's fixed cost, so it is capped.
        cap_s = per_seq_s / 8 if num_seqs == 1 else per_seq_s / 2
        return min(self._prefill_token_s or per_seq_s, cap_s)

    def pass_overhead_s(self, num_seqs: int) -> float:
        """Estimate the fixed cost of a forward pass, apart from its tokens."""
        return self._plain_step_s(num_seqs) - num_seqs * self.marginal_token_s(num_seqs)

    def record_prefill(self, elapsed_s: float, num_tokens: int, num_prefill_tokens: int) -> None:
        """Record the time of a step with prefill. `num_tokens` includes its decode tokens."""
        if num_prefill_tokens < MIN_CHUNK_TOKENS:
            return
        token_s = elapsed_s / num_tokens
        self._prefill_token_s = update_ema(self._prefill_token_s, token_s, 0.5)
        if not num_tokens % CHUNK_ALIGNMENT:
            by_size = self._prefill_token_s_by_size
            by_size[num_tokens] = update_ema(by_size.get(num_tokens, 0.0), token_s, 0.5)

    def record_decode(
        self, elapsed_s: float, num_tokens: int, num_seqs: int, num_passes: int = 1
    ) -> None:
        """Record the time of a step without prefill, as if it had been a single forward pass."""
        measured = self._decode_times[num_seqs]
        extra_passes_s = (num_passes - 1) * self.pass_overhead_s(num_seqs)
        step_s = max(elapsed_s / num_passes, elapsed_s - extra_passes_s)
        if num_tokens == num_seqs and step_s < STALE_FRACTION * self._plain_step_s(num_seqs):
            measured.clear()
        for step_time in measured.values():
            step_time.scale(DECAY)
        measured.setdefault(num_tokens, StepTime()).add(step_s)

    def _plain_step_s(self, num_seqs: int) -> float:
        """The time of a decode step without drafts, or 0 if that is not known yet."""
        step_time = self._decode_times[num_seqs].get(num_seqs)
        return step_time.seconds if step_time else 0.0

    def _min_efficient_chunk(self) -> int:
        """Find the chunk size past which doubling gains little, or the next that is untimed.

        This matters when some layers are on the CPU, as each step first sends them to the GPU.
        """
        size, token_s = CHUNK_ALIGNMENT, self._prefill_token_s_by_size
        while token_s.get(2 * size, 0.0) < 0.75 * token_s.get(size, 0.0):
            size *= 2
        return size
