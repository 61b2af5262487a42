"""What goes into the next step: whose turn it is, and how many tokens each sequence feeds."""

import time

from fireside.runtime.engine.scheduling.pace import Pace
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.engine.speculation.prices import Prices, Recurrence
from fireside.runtime.engine.speculation.rule import MAX_DRAFT
from fireside.runtime.llama.backend import Backend, Feed

Step = dict[Sequence, Feed]

# A decoding sequence with more tokens than this to feed, forced or replayed, counts as a prefill.
MAX_CERTAIN = 32
# How long one adapter's requests run while another's wait.
TURN_SECONDS = 0.25
# A batch's shape changes its rounding, so the steps of a lone seeded request ignore the clock.
SEEDED_CHUNK = 256
SEEDED_TOKEN = 0.35
SEEDED_STEPS = [0.0, 1.0, *(2 + SEEDED_TOKEN * drafted for drafted in range(1, MAX_DRAFT + 1))]


class Planner:
    """It reads the sequences and changes none. Its own state is what it has learnt of time."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pace = Pace()
        self._adapter, self._turn_ends = "", 0.0
        self._next_image = 0.0

    def take_turn(self, running: list[Sequence]) -> list[Sequence]:
        """The sequences that may run now. An adapter covers a whole step, so they take turns."""
        adapters = sorted({sequence.job.adapter for sequence in running})
        now = time.monotonic()
        if self._adapter not in adapters or now >= self._turn_ends:
            self._adapter = next((name for name in adapters if name > self._adapter), adapters[0])
            self._turn_ends = now + TURN_SECONDS
        return [sequence for sequence in running if sequence.job.adapter == self._adapter]

    def image_due(self, sequences: list[Sequence]) -> Sequence | None:
        """The sequence whose image this step is for, if any. An image needs a call of its own."""
        at_image = [sequence for sequence in sequences if sequence.computed in sequence.tiles]
        if len(at_image) < len(sequences) and time.monotonic() < self._next_image:
            return None
        return min(at_image, key=lambda sequence: sequence.deadline, default=None)

    def prices(self, sequences: list[Sequence]) -> Prices | None:
        """What drafts would cost in the next step; None if it has a prefill or is not timed."""
        if not all(map(_streams, sequences)):
            return None
        backend, count = self._backend, len(sequences)
        most = min(backend.max_outputs, backend.max_tokens)
        if _lone_seeded(sequences):
            steps, token, extra_pass = SEEDED_STEPS[: most + 1], SEEDED_TOKEN, 0.0
        else:
            steps = self._pace.costs(count, most)
            token, extra_pass = self._pace.token(count), self._pace.bare_pass(count)
        recurrence = Recurrence(backend.undo, token, extra_pass) if backend.recurrent else None
        prices = Prices(steps, {s.slot.id: s.uncomputed for s in sequences}, recurrence)
        return prices if prices.room > 0 else None

    def plan(self, sequences: list[Sequence], drafts: dict[int, list[int]]) -> Step:
        """Every stream's next token and its slot's draft, and then a chunk of prefill."""
        streams: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in sequences:
            (streams if _streams(sequence) else prefills).append(sequence)
        room = self._backend.max_tokens
        step: Step = {}
        for sequence in streams:
            room -= _feed(step, sequence, room, drafts.get(sequence.slot.id, []))
        if prefills:
            chunk = SEEDED_CHUNK if _lone_seeded(sequences) else self._pace.chunk(len(streams))
            # Streams count towards the chunk, so that the batch is a whole number of tiles.
            room = min(room, max(chunk - len(streams), chunk // 2))
        for sequence in sorted(prefills, key=lambda sequence: sequence.deadline):
            room -= _feed(step, sequence, room, [])
        return step

    def note_step(self, step: Step, seconds: float) -> None:
        size = sum(len(feed.tokens) for feed in step.values())
        prefilled = sum(len(feed.tokens) for s, feed in step.items() if not s.decoding)
        if prefilled:
            self._pace.record_prefill(seconds, size, prefilled)
            return
        # Feeds of unequal length take a recurrent model one pass over its weights each.
        passes = len({len(feed.tokens) for feed in step.values()}) if self._backend.recurrent else 1
        self._pace.record_decode(seconds, size, len(step), passes)

    def note_image(self, seconds: float) -> None:
        # Other requests get as much time as this image took, before the next one.
        self._next_image = time.monotonic() + seconds


def _streams(sequence: Sequence) -> bool:
    return sequence.decoding and sequence.uncomputed <= MAX_CERTAIN


def _lone_seeded(sequences: list[Sequence]) -> bool:
    return len(sequences) == 1 and sequences[0].seeded


def _feed(step: Step, sequence: Sequence, room: int, draft: list[int]) -> int:
    """Add to a step what fits of a sequence's uncomputed tokens and draft, and return how many."""
    start = sequence.computed
    end = min(len(sequence.tokens), start + room, *sequence.boundaries)
    for image in sequence.tiles:
        if start <= image < end:
            end = image
    tokens = sequence.tokens[start:end].tolist() + draft
    if tokens:
        outputs = 1 + len(draft) if end == len(sequence.tokens) else 0
        step[sequence] = Feed(sequence.slot.id, start, tokens, outputs)
    return len(tokens)
