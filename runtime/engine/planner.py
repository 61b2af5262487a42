"""What goes into the next step: whose turn it is, and how many tokens each request feeds."""

import time

from fireside.runtime.engine.backend import Backend, Feed
from fireside.runtime.engine.pace import Pace
from fireside.runtime.engine.running import Running
from fireside.runtime.engine.speculation import Prices

Batch = dict[Running, Feed]

# A stream may feed this many known tokens in a step before it counts as reading.
KNOWN_TOKENS = 32
MAX_DRAFT = 31
# How long one adapter's requests run while another's wait.
TURN_SECONDS = 0.25
# A batch's shape changes its rounding, so the steps of a lone seeded request ignore the clock.
SEEDED_CHUNK = 256
SEEDED_STEPS = [0.0, 1.0, *(2 + 0.35 * guesses for guesses in range(1, MAX_DRAFT + 1))]


class Planner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pace = Pace()
        self._adapter, self._turn_ends = "", 0.0
        self._next_image = 0.0

    def take_turn(self, running: list[Running]) -> list[Running]:
        """The requests that may run now. An adapter covers a whole step, so adapters take turns."""
        adapters = sorted({request.slot.adapter for request in running})
        now = time.monotonic()
        if self._adapter not in adapters or now >= self._turn_ends:
            self._adapter = next((name for name in adapters if name > self._adapter), adapters[0])
            self._turn_ends = now + TURN_SECONDS
        return [request for request in running if request.slot.adapter == self._adapter]

    def image_due(self, requests: list[Running]) -> Running | None:
        """The request whose image this step is for, if any. An image needs a call of its own."""
        stalled = [r for r in requests if len(r.slot.tokens) in r.sequence.tiles]
        if len(stalled) < len(requests) and time.monotonic() < self._next_image:
            return None
        return min(stalled, key=lambda request: request.deadline, default=None)

    def plan(self, requests: list[Running]) -> Batch:
        """Every stream's next token and draft, and then a chunk of the prompts."""
        streams = [r for r in requests if r.writing and r.unread <= KNOWN_TOKENS]
        readers = [r for r in requests if not r.writing or r.unread > KNOWN_TOKENS]
        seeded = len(requests) == 1 and requests[0].sequence.seeded
        room = self._backend.max_tokens
        for request in requests:
            request.draft = []
        if not readers:
            self._draft(streams, seeded, min(self._backend.max_outputs, room))

        batch: Batch = {}
        for request in streams:
            room -= _feed(batch, request, room)
        if readers:
            chunk = SEEDED_CHUNK if seeded else self._pace.chunk(len(streams))
            # Streams count towards the chunk, so that the batch is a whole number of tiles.
            room = min(room, max(chunk - len(streams), chunk // 2))
        for request in sorted(readers, key=lambda request: request.deadline):
            room -= _feed(batch, request, room)
        return batch

    def note_step(self, batch: Batch, seconds: float) -> None:
        size = sum(len(feed.tokens) for feed in batch.values())
        read = sum(len(feed.tokens) for request, feed in batch.items() if not request.writing)
        self._pace.record(seconds, size, read)

    def note_image(self, seconds: float) -> None:
        # Text gets as long again before the next image.
        self._next_image = time.monotonic() + seconds

    def _draft(self, streams: list[Running], seeded: bool, most: int) -> None:
        """Give the streams the drafts that pay, in a step of at most this many tokens."""
        count = len(streams)
        steps = SEEDED_STEPS[: most + 1] if seeded else self._pace.costs(count, most)
        size = sum(request.unread for request in streams)
        for request in streams:
            sequence = request.sequence
            if steps and size < len(steps):
                longest = min(MAX_DRAFT, sequence.room - 1)
                prices = Prices(steps[count] / count, steps[size : size + longest + 1])
                request.draft = request.speculation.draft(sequence.tokens, prices)
                size += len(request.draft)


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
