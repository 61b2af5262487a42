"""Continuous batching: each step plans a batch, runs it and records the results."""

import time
from collections.abc import Callable

import numpy as np

from fireside.runtime.engine import admission
from fireside.runtime.engine.backend import Backend, Logits
from fireside.runtime.engine.cache import PrefixCache
from fireside.runtime.engine.job import Finished, Reading, Started
from fireside.runtime.engine.planner import Batch, Planner
from fireside.runtime.engine.running import Running
from fireside.runtime.engine.sampler import BATCH_TOP_K, sample
from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.engine.slots import cells
from fireside.runtime.engine.speculation import Drafter, Speculation
from fireside.runtime.engine.wire import Answer, Report
from fireside.runtime.errors import ContextOverflow, Failure, FiresideError, NoRoom
from fireside.runtime.status import Activity

# Stands in for the draw of a row that will be sampled alone.
_UNUSED_DRAW = (1.0, 1, 1.0, 0.0, 0.0)


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        cache: PrefixCache,
        drafters: Callable[[int, bool], list[Drafter]],
        banned: list[int],
    ) -> None:
        """`drafters` is given a reply's slot and whether it is seeded."""
        self.waiting: list[Sequence] = []
        # The oldest first.
        self.running: list[Running] = []
        self._backend = backend
        self.cache = cache
        self._drafters = drafters
        self._banned = banned
        self._planner = Planner(backend)
        self._reports: list[Report] = []
        self._tokens_read = self._drafted = self._accepted = 0
        self._pool_full = False

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def activity(self) -> Activity:
        return Activity(
            queued=len(self.waiting),
            running=len(self.running),
            kv_used=cells(self.cache.slots),
            kv_size=self._backend.cells,
            drafted=self._drafted,
            accepted=self._accepted,
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.finish:
            self._report(sequence)
        else:
            self.waiting.append(sequence)

    def cancel(self, job_id: int) -> None:
        self.waiting = [sequence for sequence in self.waiting if sequence.job.id != job_id]
        for request in self.running:
            if request.sequence.job.id == job_id:
                self._release(request)
                break

    def admit(self) -> None:
        """Give slots to waiting requests, in order, while the pool has room."""
        for sequence in self.waiting[:]:
            if self._pool_full or len(self.running) == self._backend.slots:
                break
            if admission.awaits_prefix(sequence, self.running, self.cache):
                continue
            needed = admission.cells_needed(sequence, self.running, self.cache)
            if self.running and needed > self._backend.cells:
                break
            self.waiting.remove(sequence)
            self._start(sequence)

    def step(self) -> None:
        if not self.running:
            return
        requests = self._planner.take_turn(self.running)
        self._backend.use_adapter(requests[0].slot.adapter)
        if request := self._planner.image_due(requests):
            began = time.monotonic()
            self._read_image(request)
            self._planner.note_image(time.monotonic() - began)
            return
        batch = self._planner.plan(requests)
        began = time.monotonic()
        logits = self._backend.decode(list(batch.values()))
        if logits is None:
            self._make_room()
        else:
            self._planner.note_step(batch, time.monotonic() - began)
            self._record(batch, logits)

    def reports(self) -> list[Report]:
        """What has happened since this was last asked."""
        reports, self._reports = self._reports, []
        return reports

    def _start(self, sequence: Sequence) -> None:
        shared = self.cache.shared(sequence)
        slot = self.cache.acquire(sequence)
        length, cached = len(sequence.tokens), len(slot.tokens)
        drafters = self._drafters(slot.id, sequence.seeded) if self._backend.rolls_back else []
        request = Running(
            sequence, slot, Speculation(drafters), self._tokens_read + length - cached
        )
        if self._backend.needs_checkpoints:
            request.marks = admission.checkpoint_marks(sequence, cached, shared)
        if sequence.seeded:
            # A second run finds all but the last token cached, so the first feeds that alone too.
            request.marks |= {length - 1} - {cached}
        self.running.append(request)
        if not sequence.started:
            sequence.started = True
            cached = min(cached, sequence.prompt_length) + sequence.extra_cells(cached)
            self._reports.append(Started(sequence.job.id, cached))

    def _read_image(self, request: Running) -> None:
        sequence, slot = request.sequence, request.slot
        position = len(slot.tokens)
        tile = sequence.tiles[position]
        self.cache.make_room(tile.cells)
        try:
            fitted = self._backend.decode_image(slot.id, position, tile)
        except NoRoom as error:
            self._fail(request, error)
            return
        if fitted:
            slot.tokens += sequence.tokens[position : position + tile.length]
            self._note_reading(request, tile.length)
        else:
            self._make_room()

    def _make_room(self) -> None:
        """Free some cells: an idle slot's if there is one, or else the newest request's."""
        if self.cache.evict():
            return
        request = self.running[-1]
        if len(self.running) == 1:
            problem = "the request does not fit in the model's cache by itself"
            self._fail(request, ContextOverflow(problem, "load the model with a larger --ctx"))
            return
        self._release(request)
        self.cache.evict()
        self.waiting.insert(0, request.sequence)
        # Until a request ends, this one would only be paused again, and none would get on.
        self._pool_full = True

    def _record(self, batch: Batch, logits: Logits) -> None:
        sampled = self._sample(batch, logits)
        row = 0
        for request, feed in batch.items():
            known = feed.tokens[: len(feed.tokens) - len(request.draft)]
            request.slot.tokens.extend(known)
            self._drafted += len(request.draft)
            if not request.writing:
                self._note_reading(request, len(known))
            if feed.outputs:
                end = row + feed.outputs
                self._write(request, logits[row:end], sampled[row:end])
                row = end

    def _sample(self, batch: Batch, logits: Logits) -> list[int] | list[None]:
        """Sample all rows at once. A request that must change its row first will do its own."""
        if self._banned:
            logits[:, self._banned] = -np.inf
        draws = []
        for request, feed in batch.items():
            sequence = request.sequence
            for ahead in range(feed.outputs):
                draw = sequence.sampler.draw(sequence.written + ahead)
                draws.append(draw if draw[1] <= BATCH_TOP_K else _UNUSED_DRAW)
        if any(feed.outputs and request.sequence.batchable for request, feed in batch.items()):
            return sample(logits, draws)
        return [None] * len(draws)

    def _write(self, request: Running, rows: Logits, sampled: list[int] | list[None]) -> None:
        """Add a token for each row, for as long as they are the drafted ones."""
        sequence, slot = request.sequence, request.slot
        request.writing = True
        error = None
        drafted_length = len(slot.tokens) + len(request.draft)
        for index, guess in enumerate([*request.draft, None]):
            try:
                sequence.advance(rows[index], sampled[index])
            except FiresideError as failure:
                error = failure
                break
            if guess is None or sequence.tokens[len(slot.tokens) :][:1].tolist() != [guess]:
                break
            slot.tokens.append(guess)
            self._accepted += 1
            if sequence.finish or request.unread:
                break
        if len(slot.tokens) < drafted_length:
            self._backend.cut(slot.id, len(slot.tokens))
        if error:
            self._fail(request, error)
            return
        self._report(sequence)
        if sequence.finish:
            self._release(request)

    def _note_reading(self, request: Running, count: int) -> None:
        self._tokens_read += count
        length = len(request.slot.tokens)
        if passed := {mark for mark in request.marks if mark <= length}:
            request.marks -= passed
            if self._backend.needs_checkpoints:
                self.cache.checkpoint(request.slot)
        if request.unread:
            sequence = request.sequence
            self._reports.append(Reading(sequence.job.id, length / len(sequence.tokens)))

    def _report(self, sequence: Sequence) -> None:
        self._reports += sequence.pieces
        sequence.pieces = []
        if sequence.finish:
            self._reports.append(Finished(sequence.job.id, sequence.finish, sequence.written))

    def _fail(self, request: Running, error: FiresideError) -> None:
        self._reports.append(Answer(request.sequence.job.id, Failure.of(error)))
        self._release(request)

    def _release(self, request: Running) -> None:
        self._pool_full = False
        self.running.remove(request)
        self.cache.release(request.slot)
