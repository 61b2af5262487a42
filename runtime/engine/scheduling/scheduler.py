"""Continuous batching: each step plans a batch, runs it and records the results."""

import time

from fireside.runtime.core.errors import ContextOverflow, Failure, FiresideError, NoRoom
from fireside.runtime.core.status import Activity
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.sampling.sampler import SPARE, Draw, ban, sample
from fireside.runtime.engine.scheduling import admission, checkpoints
from fireside.runtime.engine.scheduling.planner import Planner, Step
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.engine.speculation.rule import Speculation
from fireside.runtime.ipc.jobs import Prefilled, Started
from fireside.runtime.ipc.messages import Answer, Report
from fireside.runtime.llama.backend import Backend, Feed, Logits, Rows, Shortlist, Wanted

# Stands in for the draw of a row that will be sampled alone.
_UNUSED_DRAW = (1.0, 1, 1.0, 0.0, 0.0)


class Scheduler:
    def __init__(
        self, backend: Backend, cache: PrefixCache, speculation: Speculation, banned: list[int]
    ) -> None:
        self.waiting: list[Sequence] = []
        # The oldest first.
        self.running: list[Sequence] = []
        self.cache = cache
        self._backend = backend
        self._speculation = speculation
        self._banned = banned
        self._planner = Planner(backend)
        self._reports: list[Report] = []
        self._prefilled = self._drafted = self._accepted = 0
        self._preempting = False

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def activity(self) -> Activity:
        return Activity(
            queued=len(self.waiting),
            running=len(self.running),
            kv_used=self.cache.cells(),
            kv_held=self.cache.cells(busy_only=True),
            kv_size=self._backend.cells,
            drafted=self._drafted,
            accepted=self._accepted,
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.finish:
            self._reports += sequence.reports()
        else:
            self.waiting.append(sequence)

    def cancel(self, job_id: int) -> None:
        self.waiting = [sequence for sequence in self.waiting if sequence.job.id != job_id]
        for sequence in self.running:
            if sequence.job.id == job_id:
                self._release(sequence)
                break

    def end_thought(self, job_id: int) -> None:
        for sequence in [*self.waiting, *self.running]:
            if sequence.job.id == job_id:
                sequence.end_thought()

    def admit(self) -> None:
        """Give slots to waiting sequences, in order, while the KV pool has room."""
        for sequence in self.waiting[:]:
            if self._preempting or len(self.running) == self._backend.slots:
                break
            if coming := admission.coming_prefix(sequence, self.running, self.cache):
                other, length = coming
                other.boundaries.add(length)
                continue
            needed = admission.cells_needed(sequence, self.running, self.cache)
            if self.running and needed > self._backend.cells:
                # Those behind it wait too, or smaller requests would starve it.
                break
            self.waiting.remove(sequence)
            self._start(sequence)

    def step(self) -> None:
        if not self.running:
            return
        sequences = self._planner.take_turn(self.running)
        self._backend.use_adapter(sequences[0].job.adapter)
        if sequence := self._planner.image_due(sequences):
            began = time.monotonic()
            self._prefill_image(sequence)
            self._planner.note_image(time.monotonic() - began)
            return
        step = self._planner.plan(sequences, self._drafts(sequences))
        draws, wanted = self._draws(step)
        began = time.monotonic()
        rows = self._backend.decode(list(step.values()), wanted)
        if rows is None:
            self._make_room()
        else:
            self._planner.note_step(step, time.monotonic() - began)
            self._record(step, rows, draws, wanted)

    def reports(self) -> list[Report]:
        """What has happened since this was last asked."""
        reports, self._reports = self._reports, []
        return reports

    def _start(self, sequence: Sequence) -> None:
        shared = self.cache.match_anywhere(sequence.query)
        slot = self.cache.acquire(sequence.query)
        length, cached = len(sequence.tokens), len(slot.tokens)
        boundaries = set()
        if self._backend.needs_checkpoints:
            boundaries = checkpoints.positions(sequence, cached, shared)
        if sequence.seeded:
            # A second run finds all but the last token cached, so the first feeds that alone too.
            boundaries |= {length - 1} - {cached}
        sequence.schedule(slot, self._prefilled + length - cached, boundaries)
        self._speculation.begin(slot.id, sequence.scope, sequence.seeded)
        self.running.append(sequence)
        if not sequence.started:
            sequence.started = True
            cached = min(cached, sequence.prompt_length) + sequence.extra_cells(cached)
            self._reports.append(Started(sequence.job.id, cached))

    def _drafts(self, sequences: list[Sequence]) -> dict[int, list[int]]:
        if not (prices := self._planner.prices(sequences)):
            return {}
        # A drafter takes a stream's tokens to only ever grow, which tried ones do not.
        sequences = [sequence for sequence in sequences if sequence.lookahead_start is None]
        streams = {sequence.slot.id: sequence.tokens for sequence in sequences}
        most = {sequence.slot.id: sequence.room - 1 for sequence in sequences}
        return self._speculation.drafts(streams, most, prices)

    def _prefill_image(self, sequence: Sequence) -> None:
        position = sequence.computed
        tile = sequence.tiles[position]
        self.cache.make_room(tile.cells)
        try:
            fitted = self._backend.decode_image(sequence.slot.id, position, tile)
        except NoRoom as error:
            self._fail(sequence, error)
            return
        if fitted:
            self.cache.extend(sequence.slot, sequence.tokens[position : position + tile.length])
            self._note_prefill(sequence, tile.length)
        else:
            self._make_room()

    def _make_room(self) -> None:
        """Free some cells: evict an idle slot if there is one, or else preempt the newest."""
        if self.cache.evict():
            return
        sequence = self.running[-1]
        if len(self.running) == 1:
            problem = "the request does not fit in the model's cache by itself"
            self._fail(sequence, ContextOverflow(problem, "load the model with a larger --ctx"))
            return
        self._release(sequence)
        self.cache.evict()
        self.waiting.insert(0, sequence)
        # Admission stops until a request ends. Else this one would come back and be preempted
        # again, and none would get on.
        self._preempting = True

    def _draws(self, step: Step) -> tuple[list[Draw], Wanted | None]:
        """How to sample each row of a step, and what that takes; None if all rows are needed."""
        draws: list[Draw] = []
        whole: list[int] = []
        for sequence, feed in step.items():
            if sequence.batchable:
                draws += sequence.sampler.draws(sequence.generated, feed.outputs)
            else:
                whole += range(len(draws), len(draws) + feed.outputs)
                draws += [_UNUSED_DRAW] * feed.outputs
        if len(whole) == len(draws):
            return draws, None
        return draws, Wanted(max(draw[1] for draw in draws) + len(self._banned) + SPARE, whole)

    def _record(self, step: Step, rows: Rows, draws: list[Draw], wanted: Wanted | None) -> None:
        if self._banned:
            ban(rows, self._banned)
        # All rows are sampled at once, but for those of sequences that must change them first.
        sampled: list[int | None] = [*sample(rows, draws)] if wanted else [None] * len(draws)
        for index in wanted.whole if wanted else ():
            sampled[index] = None
        whole = rows.whole if isinstance(rows, Shortlist) else dict(enumerate(rows))
        first = 0
        for sequence, feed in step.items():
            draft = feed.draft
            certain = feed.tokens[: len(feed.tokens) - len(draft)]
            self.cache.extend(sequence.slot, certain)
            if not sequence.decoding:
                self._note_prefill(sequence, len(certain))
            if feed.outputs:
                self._decode(sequence, feed, first, whole, sampled)
                first += feed.outputs

    def _decode(
        self,
        sequence: Sequence,
        feed: Feed,
        first: int,
        whole: dict[int, Logits],
        sampled: list[int | None],
    ) -> None:
        """Add a token for each row from `first` on, for as long as they are the drafted ones."""
        sequence.decoding = True
        self._drafted += feed.outputs - 1
        looked_ahead = sequence.lookahead_start is not None
        error = None
        for row, drafted in enumerate([*feed.draft, None], first):
            try:
                sequence.advance(whole.get(row), sampled[row])
            except FiresideError as failure:
                error = failure
                break
            if drafted is None or sequence.tokens[sequence.computed] != drafted:
                break
            if sequence.lookahead_start is not None:
                break
            # A thought has ended inside the draft, and what follows it needs a whole row.
            if row + 1 not in whole and not sequence.batchable:
                break
            self.cache.extend(sequence.slot, [drafted])
            self._accepted += 1
            # Forced tokens have followed, and the next row was computed without them.
            if sequence.finish or sequence.uncomputed:
                break
        if sequence.computed < feed.position + len(feed.tokens):
            self.cache.drop_draft(sequence.slot)
        if error:
            self._fail(sequence, error)
            return
        self._reports += sequence.reports()
        if sequence.finish:
            self._release(sequence)
        elif looked_ahead or sequence.lookahead_start is not None:
            self._follow_lookahead(sequence)

    def _follow_lookahead(self, sequence: Sequence) -> None:
        """Take tried tokens out of the slot, and keep a way back to before the next ones."""
        self.cache.rewind(sequence.slot, sequence.query)
        start = sequence.lookahead_start
        if self._backend.needs_checkpoints and start is not None and sequence.computed <= start:
            self.cache.checkpoint(sequence.slot, temporary=True)

    def _note_prefill(self, sequence: Sequence, count: int) -> None:
        self._prefilled += count
        if passed := {at for at in sequence.boundaries if at <= sequence.computed}:
            sequence.boundaries -= passed
            if self._backend.needs_checkpoints:
                self.cache.checkpoint(sequence.slot)
        if sequence.uncomputed:
            fraction = sequence.computed / len(sequence.tokens)
            self._reports.append(Prefilled(sequence.job.id, fraction))

    def _fail(self, sequence: Sequence, error: FiresideError) -> None:
        self._reports.append(Answer(sequence.job.id, Failure.of(error)))
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._preempting = False
        self.running.remove(sequence)
        self.cache.release(sequence.slot)
