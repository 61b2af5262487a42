"""A request in the engine: its tokens so far, its place in the schedule, and its next token."""

from array import array
from typing import Literal

from fireside.runtime.engine.cache.prefix import Query
from fireside.runtime.engine.cache.slots import Slot
from fireside.runtime.engine.sampling.constraints import Constraints, ReplyVocabulary
from fireside.runtime.engine.sampling.healing import Healing
from fireside.runtime.engine.sampling.sampler import Sampler, likeliest, log_softmax, sample
from fireside.runtime.ipc.jobs import Job, Piece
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
        self.tiles = tiles or {}
        self.sampler = Sampler(job.sampling, job.logit_bias, vocabulary.piece)
        self._healing = healing or Healing()
        self.seeded = job.sampling.seed is not None
        self.finish: Literal["stop", "length"] | None = None
        # Generated tokens that the client has not been sent yet.
        self.pieces: list[Piece] = []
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
        self._constraints = Constraints(job, vocabulary)
        self._extend(self._constraints.begin())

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
        return Query(self.tokens, job.adapter, job.chat_id, private=not job.disk_cache)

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
        return self._plain and not self._constraints.restricts and not self._healing.pending

    def advance(self, row: Logits | None, sampled: int | None) -> None:
        """Choose the next token, and add it with any that must follow.

        `sampled` is this row's result from sampling the whole step, if that was done. With it, a
        `batchable` sequence needs no `row`.
        """
        logprobs = None
        if sampled is None or not self.batchable:
            assert row is not None
            logprobs = None if self.job.logprobs is None else log_softmax(row)
            self.sampler.adjust(row, self.tokens, self.prompt_length)
            self._constraints.restrict(row)
            self._healing.restrict(row)
            [sampled] = sample(row[None], self.sampler.draws(self.generated, 1))
        if sampled in self.vocabulary.ends:
            self._extend(self._constraints.instead_of_end() or [sampled])
            return
        self._add(sampled, None if logprobs is None else self._logprob(sampled, logprobs))
        if self._constraints.watches or not self.room:
            self._extend(self._constraints.accept(sampled))

    def _extend(self, forced: list[int]) -> None:
        fitting = forced[: self.room]
        for token in fitting:
            if token in self.vocabulary.ends:
                self.tokens.append(token)
                self.finish = "stop"
                return
            self._add(token, None)
        if self._constraints.complete and fitting == forced:
            self.finish = "stop"
        elif self.room <= 0:
            self.finish = "length"

    def _add(self, token: int, logprob: Logprob | None) -> None:
        vocabulary = self.vocabulary
        self.tokens.append(token)
        piece = Piece(self.job.id, vocabulary.piece(token), token in vocabulary.special, logprob)
        self.pieces.append(self._healing.trim(piece))

    def _logprob(self, token: int, logprobs: Logits) -> Logprob:
        piece = self.vocabulary.piece
        others = likeliest(logprobs[None], self.job.logprobs)[0][0] if self.job.logprobs else []
        top = [(piece(int(other)), float(logprobs[other])) for other in others]
        return Logprob(piece(token), float(logprobs[token]), top)
