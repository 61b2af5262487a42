"""Continuous batching: each step plans a batch, runs it and records the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fireside.runtime.engine.backend import Backend, Feed, Logits
from fireside.runtime.engine.cache import PrefixCache
from fireside.runtime.engine.drafts import Drafter, Speculation
from fireside.runtime.engine.job import Finished, Reading, Started
from fireside.runtime.engine.pace import Pace, Prices
from fireside.runtime.engine.prefix import common_length
from fireside.runtime.engine.sampler import BATCH_TOP_K, sample
from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.engine.slots import Slot, cells
from fireside.runtime.engine.wire import Answer, Report
from fireside.runtime.errors import ContextOverflow, Failure, FiresideError
from fireside.runtime.status import Activity

# A request waits for another to compute a common prefix if that spares it this many tokens.
WORTH_WAITING = 16
# Cells kept free for each running request, so that a new one is not paused at once.
HEADROOM = 16
# A checkpoint is made this far before a prompt's end: the next turn may render that part otherwise.
CHECKPOINT_MARGIN = 32
# A stream may feed this many known tokens in a step before it counts as reading.
KNOWN_TOKENS = 32
# How long one adapter's requests run while another's wait.
TURN_SECONDS = 0.25
# A batch's shape changes its rounding, so the steps of a lone seeded request ignore the clock.
SEEDED_CHUNK = 256
SEEDED_PRICES = Prices(saving=1.0, cost=0.3)
_UNUSED_DRAW = (1.0, 1, 1.0, 0.0, 0.0)


@dataclass(eq=False)
class Running:
    """A sequence that has a slot."""

    sequence: Sequence
    slot: Slot
    speculation: Speculation
    # Prompts are read in the order in which they would end if each were alone. So a short one
    # overtakes a long one, and no stream of short ones holds a long one up for ever.
    deadline: int
    # The lengths at which a batch must end, for a checkpoint or for a request that waits.
    marks: set[int] = field(default_factory=set)
    writing: bool = False
    draft: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.sequence.tokens) - len(self.slot.tokens)


Batch = dict[Running, Feed]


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
        self._pace = Pace()
        self._reports: list[Report] = []
        self._tokens_read = self._drafted = self._accepted = 0
        self._adapter, self._turn_ends = "", 0.0
        self._next_image = 0.0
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
            if self._awaits_prefix(sequence):
                continue
            if self.running and not self._fits(sequence):
                break
            self.waiting.remove(sequence)
            self._start(sequence)

    def step(self) -> None:
        if not self.running:
            return
        requests = self._take_turn()
        if self._read_image(requests):
            return
        batch = self._plan(requests)
        began = time.monotonic()
        logits = self._backend.decode(list(batch.values()))
        if logits is None:
            self._make_room()
        else:
            self._measure(batch, time.monotonic() - began)
            self._record(batch, logits)

    def reports(self) -> list[Report]:
        """What has happened since this was last asked."""
        reports, self._reports = self._reports, []
        return reports

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether a running request is about to compute a good part of this one's prompt."""
        for other in self.running:
            if other.writing or other.sequence.job.adapter != sequence.job.adapter:
                continue
            common = common_length(other.sequence.tokens, sequence.tokens)
            common = min(common, len(sequence.tokens) - 1)
            if common <= len(other.slot.tokens):
                continue
            if any(0 <= common - mark < WORTH_WAITING for mark in other.marks):
                return True
            if common - self.cache.longest(sequence, self.cache.slots)[0] >= WORTH_WAITING:
                other.marks.add(common)
                return True
        return False

    def _fits(self, sequence: Sequence) -> bool:
        slots = [request.slot for request in self.running]
        promised = cells(slots) + sum(request.unread + HEADROOM for request in self.running)
        needed = len(sequence.tokens) - self.cache.longest(sequence, slots)[0] + HEADROOM
        return promised + needed <= self._backend.cells

    def _start(self, sequence: Sequence) -> None:
        shared = self.cache.shared(sequence)
        slot = self.cache.acquire(sequence)
        length, cached = len(sequence.tokens), len(slot.tokens)
        drafters = self._drafters(slot.id, sequence.seeded) if self._backend.rolls_back else []
        request = Running(
            sequence, slot, Speculation(drafters), self._tokens_read + length - cached
        )
        if self._backend.needs_checkpoints:
            # Where this prompt parts from an earlier one, later ones are likely to part too.
            marks = {shared, sequence.prompt_length - CHECKPOINT_MARGIN}
            request.marks = {mark for mark in marks if cached + WORTH_WAITING <= mark < length}
        if sequence.seeded:
            # A second run finds all but the last token cached, so the first feeds that alone too.
            request.marks |= {length - 1} - {cached}
        self.running.append(request)
        if not sequence.started:
            sequence.started = True
            self._reports.append(Started(sequence.job.id, min(cached, sequence.prompt_length)))

    def _take_turn(self) -> list[Running]:
        """The requests that may run now. An adapter covers a whole step, so adapters take turns."""
        adapters = sorted({request.slot.adapter for request in self.running})
        now = time.monotonic()
        if self._adapter not in adapters or now >= self._turn_ends:
            self._adapter = next((name for name in adapters if name > self._adapter), adapters[0])
            self._turn_ends = now + TURN_SECONDS
            self._backend.use_adapter(self._adapter)
        return [request for request in self.running if request.slot.adapter == self._adapter]

    def _read_image(self, requests: list[Running]) -> bool:
        """Spend this step on an image, which needs a call of its own, if it is one's turn."""
        stalled = [r for r in requests if len(r.slot.tokens) in r.sequence.tiles]
        began = time.monotonic()
        if not stalled or (began < self._next_image and len(stalled) < len(requests)):
            return False
        request = min(stalled, key=lambda request: request.deadline)
        sequence, slot = request.sequence, request.slot
        position = len(slot.tokens)
        tile = sequence.tiles[position]
        if self._backend.decode_image(slot.id, position, tile):
            slot.tokens += sequence.tokens[position : position + tile.length]
            self._note_reading(request, tile.length)
        else:
            self._make_room()
        # Text gets as long again before the next image.
        self._next_image = 2 * time.monotonic() - began
        return True

    def _plan(self, requests: list[Running]) -> Batch:
        streams = [r for r in requests if r.writing and r.unread <= KNOWN_TOKENS]
        readers = [r for r in requests if not r.writing or r.unread > KNOWN_TOKENS]
        seeded = len(self.running) == 1 and requests[0].sequence.seeded
        prices = SEEDED_PRICES if seeded else None if readers else self._pace.prices(len(streams))

        batch: Batch = {}
        room = self._backend.max_tokens
        spare_rows = min(self._backend.max_outputs, room) - len(streams)
        for request in streams:
            sequence = request.sequence
            longest = min(spare_rows, sequence.room - 1, room - request.unread)
            request.draft = (
                request.speculation.draft(sequence.tokens, longest, prices) if prices else []
            )
            spare_rows -= len(request.draft)
            room -= _feed(batch, request, room)
        if readers:
            chunk = SEEDED_CHUNK if seeded else self._pace.chunk(len(streams))
            # Streams count towards the chunk, so that the batch is a whole number of tiles.
            room = min(room, max(chunk - len(streams), chunk // 2))
        for request in sorted(readers, key=lambda request: request.deadline):
            request.draft = []
            room -= _feed(batch, request, room)
        return batch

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

    def _measure(self, batch: Batch, seconds: float) -> None:
        streams = sum(request.writing for request in batch)
        drafted = sum(len(request.draft) for request in batch)
        fed = sum(len(feed.tokens) for feed in batch.values())
        self._pace.record(seconds, streams, drafted, fed - streams - drafted)
        self._drafted += drafted

    def _record(self, batch: Batch, logits: Logits) -> None:
        sampled = self._sample(batch, logits)
        row = 0
        for request, feed in batch.items():
            known = feed.tokens[: len(feed.tokens) - len(request.draft)]
            request.slot.tokens.extend(known)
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


def _feed(batch: Batch, request: Running, room: int) -> int:
    """Add to a batch what fits of a request's unread tokens and draft, and return how many."""
    sequence = request.sequence
    start = len(request.slot.tokens)
    images = (position for position in sequence.tiles if position >= start)
    end = min(len(sequence.tokens), start + room, *request.marks, *images)
    tokens = sequence.tokens[start:end].tolist() + request.draft
    if tokens:
        outputs = 1 + len(request.draft) if end == len(sequence.tokens) else 0
        batch[request] = Feed(request.slot.id, start, tokens, outputs)
    return len(tokens)
