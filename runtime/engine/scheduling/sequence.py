"""A job in progress: its tokens so far, and how the next one is chosen."""

from array import array
from typing import Literal

from fireside.runtime.engine.backend import Logits, Tile
from fireside.runtime.engine.constraints import Constraints, Vocabulary
from fireside.runtime.engine.job import Job, Piece
from fireside.runtime.engine.sampler import Sampler, likeliest, log_softmax, sample
from fireside.templates.events import Logprob


class Sequence:
    def __init__(
        self,
        job: Job,
        prompt: list[int],
        vocabulary: Vocabulary,
        room: int,
        tiles: dict[int, Tile] | None = None,
    ) -> None:
        """`room` is the context left after the prompt; `tiles` are its images, by position."""
        self.job = job
        self.tokens = array("q", prompt)
        self.prompt_length = len(prompt)
        self.tiles = tiles or {}
        self.sampler = Sampler(job.sampling, job.logit_bias)
        self.seeded = job.sampling.seed is not None
        self.finish: Literal["stop", "length"] | None = None
        # Generated tokens that the client has not been sent yet.
        self.pieces: list[Piece] = []
        self.started = False
        self._vocabulary = vocabulary
        self._limit = room if job.max_tokens is None else min(room, job.max_tokens)
        self._constraints = Constraints(job, vocabulary)
        self._extend(self._constraints.begin())

    @property
    def written(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def room(self) -> int:
        return self._limit - self.written

    def extra_cells(self, length: int | None = None) -> int:
        """The cells that the images in a prefix take beyond their tokens."""
        tiles = (tile for at, tile in self.tiles.items() if length is None or at < length)
        return sum(tile.cells - tile.length for tile in tiles)

    @property
    def batchable(self) -> bool:
        """Whether the next token can be sampled from the logits as they are."""
        return self.sampler.batchable and not self._constraints.restricts

    def advance(self, row: Logits, sampled: int | None) -> None:
        """Choose the next token, and add it with any that must follow.

        `sampled` is this row's result from sampling the whole step, if that was done.
        """
        logprobs = None if self.job.logprobs is None else log_softmax(row)
        if sampled is None or not self.batchable:
            self.sampler.adjust(row, self.tokens, self.prompt_length)
            self._constraints.restrict(row)
            [sampled] = sample(row[None], [self.sampler.draw(self.written)])
        if sampled in self._vocabulary.ends:
            self.tokens.append(sampled)
            self.finish = "stop"
            return
        self._add(sampled, None if logprobs is None else self._logprob(sampled, logprobs))
        self._extend(self._constraints.accept(sampled))

    def _extend(self, forced: list[int]) -> None:
        fitting = forced[: self.room]
        for token in fitting:
            if token in self._vocabulary.ends:
                self.finish = "stop"
                return
            self._add(token, None)
        if self._constraints.complete and fitting == forced:
            self.finish = "stop"
        elif self.room <= 0:
            self.finish = "length"

    def _add(self, token: int, logprob: Logprob | None) -> None:
        vocabulary = self._vocabulary
        self.tokens.append(token)
        self.pieces.append(
            Piece(self.job.id, vocabulary.piece(token), token in vocabulary.special, logprob)
        )

    def _logprob(self, token: int, logprobs: Logits) -> Logprob:
        piece = self._vocabulary.piece
        others = likeliest(logprobs[None], self.job.logprobs)[0][0] if self.job.logprobs else []
        top = [(piece(int(other)), float(logprobs[other])) for other in others]
        return Logprob(piece(token), float(logprobs[token]), top)
