"""A request's state in the engine, and how it turns a row of logits into its next tokens."""

from array import array
from typing import Literal

from fireside.runtime.engine.cache.prefix import CacheQuery, Scope
from fireside.runtime.engine.cache.slots import Slot
from fireside.runtime.engine.sampling.constraints import Constraints
from fireside.runtime.engine.sampling.healing import TokenHealer
from fireside.runtime.engine.sampling.logit_probe import LogitProbe
from fireside.runtime.engine.sampling.sampler import Sampler, log_softmax, sample, top_tokens
from fireside.runtime.engine.sampling.vocabulary import SamplingVocabulary
from fireside.runtime.ipc.jobs import Finished, Job, Piece, ThoughtCut
from fireside.runtime.llama.backend import ImageChunk, Logits
from fireside.templates.events import Logprob


class Sequence:
    """All of a request's state but its KV cells, which belong to the prefix cache.

    Only the scheduler changes it. Admission and the planner read it, and return what they decide.
    """

    def __init__(
        self,
        job: Job,
        prompt: list[int],
        vocabulary: SamplingVocabulary,
        max_reply_tokens: int,
        images: dict[int, ImageChunk] | None = None,
        healer: TokenHealer | None = None,
    ) -> None:
        """`max_reply_tokens` is the context left after the prompt. `images` are by position."""
        self.job = job
        self.tokens = array("q", prompt)
        self.num_prompt_tokens = len(prompt)
        self.scope = Scope(job.caller, job.adapter)
        self.images = images or {}
        self.sampler = Sampler(job.sampling, job.logit_bias, vocabulary.piece)
        self._healer = healer or TokenHealer()
        self.seeded = job.sampling.seed is not None
        self.finish_reason: Literal["stop", "length"] | None = None
        # Reports that have not been sent to the server yet.
        self._reports: list[Piece | ThoughtCut | Finished] = []
        # Whether `Started` has been reported. A preemption does not reset it.
        self.started = False
        # Whether prefill is over. A preemption resets it.
        self.decoding = False
        # As in fair queueing, with the count of all prefilled tokens as the clock. The earliest is
        # prefilled first, so short prompts overtake a long one but cannot starve it.
        self.virtual_finish_time = 0
        # The lengths at which a prefill chunk must end: for a checkpoint, or for a sequence that
        # waits to share the prefix.
        self.chunk_boundaries: set[int] = set()
        # Set by `schedule`.
        self.slot: Slot
        self._settings_are_batchable = self.sampler.batchable and job.logprobs is None
        self.vocabulary = vocabulary
        max_tokens = max_reply_tokens
        if job.max_tokens is not None:
            max_tokens = min(max_tokens, job.max_tokens)
        self._max_length = len(prompt) + max_tokens
        self._probe: LogitProbe[list[int]] | None = None
        # While a logit probe runs, the tokens from this position on are its own, and temporary.
        self.probe_start: int | None = None
        self._constraints = Constraints(job, vocabulary, max_tokens)
        self._append_forced(self._constraints.forced_tokens())

    def schedule(self, slot: Slot, virtual_finish_time: int, chunk_boundaries: set[int]) -> None:
        """Start running in `slot`, for the first time or after a preemption."""
        self.slot = slot
        self.virtual_finish_time = virtual_finish_time
        self.chunk_boundaries = chunk_boundaries
        self.decoding = False

    @property
    def num_computed_tokens(self) -> int:
        """How many of the tokens are in the KV cache."""
        return len(self.slot.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - len(self.slot.tokens)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_tokens_left(self) -> int:
        """How many more tokens `max_tokens` and the context allow."""
        return self._max_length - len(self.tokens)

    @property
    def cache_query(self) -> CacheQuery:
        job = self.job
        memory_only = not job.disk_cache
        return CacheQuery(self.tokens, self.scope, job.chat_id, memory_only, job.requested_at)

    def extra_image_cells(self, length: int | None = None) -> int:
        """Count the KV cells that images take beyond their positions, up to `length` if given."""
        chunks = (chunk for at, chunk in self.images.items() if length is None or at < length)
        return sum(chunk.num_cells - chunk.num_positions for chunk in chunks)

    @property
    def batchable(self) -> bool:
        """Whether the next token can be sampled with the batch, from unmodified top-k logits."""
        needs_full_row = self._probe or self._constraints.masks_logits or self._healer.pending
        return self._settings_are_batchable and not needs_full_row

    def end_thought(self) -> None:
        self._constraints.thought.request_end("user")

    def take_reports(self) -> list[Piece | ThoughtCut | Finished]:
        """Return the reports since the last call."""
        reports, self._reports = self._reports, []
        if reason := self._constraints.thought.take_cut_reason():
            reports.insert(0, ThoughtCut(self.job.id, reason))
        if self.finish_reason:
            probability = self._constraints.choice_probability
            reports.append(
                Finished(self.job.id, self.finish_reason, self.num_output_tokens, probability)
            )
        return reports

    def advance(self, row: Logits | None, sampled: int | None) -> None:
        """Choose the next token, and append it with any tokens that constraints force after it.

        `sampled` is this row's token from sampling the whole batch, if that was done. With it, a
        `batchable` sequence needs no `row`.
        """
        if self._probe:
            self._step_probe(row)
            return
        logprobs = None
        if sampled is None or not self.batchable:
            assert row is not None
            logprobs = None if self.job.logprobs is None else log_softmax(row)
            self.sampler.apply_penalties(row, self.tokens, self.num_prompt_tokens)
            self._constraints.mask_logits(row)
            self._healer.mask_logits(row)
            sampled = int(row.argmax()) if self._constraints.greedy else self._sample(row)
        replacement = self._constraints.replacement_for(sampled)
        if replacement or sampled in self._constraints.stop_tokens:
            self._append_forced(replacement or [sampled])
            return
        self._append(sampled, None if logprobs is None else self._logprob(sampled, logprobs))
        if self._constraints.active or not self.num_tokens_left:
            self._append_forced(self._constraints.accept(sampled))

    def _sample(self, row: Logits) -> int:
        return sample(row[None], self.sampler.row_params(self.num_output_tokens, 1))[0]

    def _step_probe(self, row: Logits | None) -> None:
        """Send the logit probe its row, or None to start it, and swap in its next tokens."""
        assert self._probe and self.probe_start is not None
        del self.tokens[self.probe_start :]
        try:
            self.tokens.extend(next(self._probe) if row is None else self._probe.send(row))
        except StopIteration as end:
            self._probe = self.probe_start = None
            self._append_forced(end.value)

    def _append_forced(self, forced: list[int]) -> None:
        """Append what fits of these tokens, then finish or start a logit probe if that is due."""
        fitting = forced[: self.num_tokens_left]
        for token in fitting:
            if token in self._constraints.stop_tokens:
                self.tokens.append(token)
                self.finish_reason = "stop"
                return
            self._append(token, None)
        if self._constraints.complete and fitting == forced:
            self.finish_reason = "stop"
        elif self.num_tokens_left <= 0:
            self.finish_reason = "length"
        elif logit_probe := self._constraints.logit_probe(self._sample):
            self._probe, self.probe_start = logit_probe, len(self.tokens)
            self._step_probe(None)

    def _append(self, token: int, logprob: Logprob | None) -> None:
        vocabulary = self.vocabulary
        self.tokens.append(token)
        piece = Piece(self.job.id, vocabulary.piece(token), token in vocabulary.special, logprob)
        self._reports.append(self._healer.trim(piece))

    def _logprob(self, token: int, logprobs: Logits) -> Logprob:
        piece = self.vocabulary.piece
        top_ids = top_tokens(logprobs[None], self.job.logprobs)[0][0] if self.job.logprobs else []
        top = [(piece(int(top_id)), float(logprobs[top_id])) for top_id in top_ids]
        return Logprob(piece(token), float(logprobs[token]), top)
