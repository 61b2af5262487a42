"""A request in the engine: its tokens so far, its place in the schedule, and its next token."""

from array import array
from typing import Literal

from fireside.runtime.engine.cache.prefix import Query, Scope
from fireside.runtime.engine.cache.slots import Slot
from fireside.runtime.engine.sampling.constraints import Constraints
from fireside.runtime.engine.sampling.healing import Healing
from fireside.runtime.engine.sampling.lookahead import Lookahead
from fireside.runtime.engine.sampling.sampler import Sampler, likeliest, log_softmax, sample
from fireside.runtime.engine.sampling.vocabulary import ReplyVocabulary
from fireside.runtime.ipc.jobs import Finished, Job, Piece, ThoughtCut
from fireside.runtime.llama.backend import Logits, Tile
from fireside.templates.events import Logprob


class Sequence:
    """All of a request's state but its KV cells, which are the cache's.

    Only the scheduler changes it. Admission and the planner read it, and return what they decide.
    """

    def __init__(
        self,
        job: Job,
        prompt: list[int],
        vocabulary: ReplyVocabulary,
        room: int,
        tiles: dict[int, Tile] | None = None,
        healing: Healing | None = None,
    ) -> None:
        """`room` is the context left after the prompt; `tiles` are its images, by position."""
        self.job = job
        self.tokens = array("q", prompt)
        self.prompt_length = len(prompt)
        self.scope = Scope(job.caller, job.adapter)
        self.tiles = tiles or {}
        self.sampler = Sampler(job.sampling, job.logit_bias, vocabulary.piece)
        self._healing = healing or Healing()
        self.seeded = job.sampling.seed is not None
        self.finish: Literal["stop", "length"] | None = None
        # What the client has not been sent yet.
        self._reports: list[Piece | ThoughtCut | Finished] = []
        # Whether the client has been told that work began. That outlasts a preemption.
        self.started = False
        # Whether prefill is over. After a preemption it starts again.
        self.decoding = False
        # The count of tokens prefilled, for all requests, by which this prompt would end if it ran
        # alone from its admission. The earliest goes first, so a short prompt overtakes a long one,
        # and yet no stream of short ones starves it.
        self.deadline = 0
        # The lengths at which a step must end: for a checkpoint, or for a request that waits to
        # share the prefix.
        self.boundaries: set[int] = set()
        # Set once it is scheduled.
        self.slot: Slot
        self._plain = self.sampler.batchable and job.logprobs is None
        self.vocabulary = vocabulary
        limit = room if job.max_tokens is None else min(room, job.max_tokens)
        self._longest = len(prompt) + limit
        self._lookahead: Lookahead[list[int]] | None = None
        # While there is a lookahead, the tokens from this position on are only being tried.
        self.lookahead_start: int | None = None
        self._constraints = Constraints(job, vocabulary, limit)
        self._extend(self._constraints.forced())

    def schedule(self, slot: Slot, deadline: int, boundaries: set[int]) -> None:
        """Begin to run in `slot`, at first or after a preemption."""
        self.slot, self.deadline, self.boundaries = slot, deadline, boundaries
        self.decoding = False

    @property
    def computed(self) -> int:
        """How many of the tokens are in the KV cache."""
        return len(self.slot.tokens)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - len(self.slot.tokens)

    @property
    def query(self) -> Query:
        job = self.job
        return Query(self.tokens, self.scope, job.chat_id, not job.disk_cache, job.requested_at)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def room(self) -> int:
        return self._longest - len(self.tokens)

    def extra_cells(self, length: int | None = None) -> int:
        """The cells that the images in a prefix take beyond their tokens."""
        tiles = (tile for at, tile in self.tiles.items() if length is None or at < length)
        return sum(tile.cells - tile.length for tile in tiles)

    @property
    def batchable(self) -> bool:
        """Whether the next token takes no more than a row's best tokens, as they are."""
        needs_row = self._lookahead or self._constraints.restricts or self._healing.pending
        return self._plain and not needs_row

    def end_thought(self) -> None:
        self._constraints.thought.request_end("user")

    def reports(self) -> list[Piece | ThoughtCut | Finished]:
        """What has happened since this was last asked."""
        reports, self._reports = self._reports, []
        if reason := self._constraints.thought.take_cut():
            reports.insert(0, ThoughtCut(self.job.id, reason))
        if self.finish:
            probability = self._constraints.probability
            reports.append(Finished(self.job.id, self.finish, self.generated, probability))
        return reports

    def advance(self, row: Logits | None, sampled: int | None) -> None:
        """Choose the next token, and add it with any that must follow.

        `sampled` is this row's result from sampling the whole step, if that was done. With it, a
        `batchable` sequence needs no `row`.
        """
        if self._lookahead:
            self._look_ahead(row)
            return
        logprobs = None
        if sampled is None or not self.batchable:
            assert row is not None
            logprobs = None if self.job.logprobs is None else log_softmax(row)
            self.sampler.adjust(row, self.tokens, self.prompt_length)
            self._constraints.restrict(row)
            self._healing.restrict(row)
            sampled = int(row.argmax()) if self._constraints.greedy else self._sample(row)
        replacement = self._constraints.instead_of(sampled)
        if replacement or sampled in self._constraints.ends:
            self._extend(replacement or [sampled])
            return
        self._add(sampled, None if logprobs is None else self._logprob(sampled, logprobs))
        if self._constraints.watches or not self.room:
            self._extend(self._constraints.accept(sampled))

    def _sample(self, row: Logits) -> int:
        return sample(row[None], self.sampler.draws(self.generated, 1))[0]

    def _look_ahead(self, row: Logits | None) -> None:
        """Give the lookahead its row, or None to start it, and put its next tokens in place."""
        assert self._lookahead and self.lookahead_start is not None
        del self.tokens[self.lookahead_start :]
        try:
            self.tokens.extend(next(self._lookahead) if row is None else self._lookahead.send(row))
        except StopIteration as end:
            self._lookahead = self.lookahead_start = None
            self._extend(end.value)

    def _extend(self, forced: list[int]) -> None:
        fitting = forced[: self.room]
        for token in fitting:
            if token in self._constraints.ends:
                self.tokens.append(token)
                self.finish = "stop"
                return
            self._add(token, None)
        if self._constraints.complete and fitting == forced:
            self.finish = "stop"
        elif self.room <= 0:
            self.finish = "length"
        elif lookahead := self._constraints.lookahead(self._sample):
            self._lookahead, self.lookahead_start = lookahead, len(self.tokens)
            self._look_ahead(None)

    def _add(self, token: int, logprob: Logprob | None) -> None:
        vocabulary = self.vocabulary
        self.tokens.append(token)
        piece = Piece(self.job.id, vocabulary.piece(token), token in vocabulary.special, logprob)
        self._reports.append(self._healing.trim(piece))

    def _logprob(self, token: int, logprobs: Logits) -> Logprob:
        piece = self.vocabulary.piece
        others = likeliest(logprobs[None], self.job.logprobs)[0][0] if self.job.logprobs else []
        top = [(piece(int(other)), float(logprobs[other])) for other in others]
        return Logprob(piece(token), float(logprobs[token]), top)
