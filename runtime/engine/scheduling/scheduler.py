"""The scheduler: each step plans a batch, runs it and records the results."""

import time
from collections.abc import Container

from fireside.runtime.core.errors import ContextOverflow, Failure, FiresideError, OutOfMemory
from fireside.runtime.core.status import EngineStats
from fireside.runtime.engine.cache.memory import MemoryPolicy
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.cache.slots import Slot
from fireside.runtime.engine.sampling.sampler import TIE_MARGIN, RowParams, ban_tokens, sample
from fireside.runtime.engine.scheduling import admission, checkpoints
from fireside.runtime.engine.scheduling.planner import Batch, Planner
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.engine.scheduling.slowdown import SlowdownMonitor
from fireside.runtime.engine.speculation.speculator import Speculator
from fireside.runtime.ipc.jobs import Finished, PrefillProgress, Started
from fireside.runtime.ipc.messages import Report, TaskResult
from fireside.runtime.llama.backend import (
    Backend,
    Feed,
    Logits,
    LogitsRequest,
    Rows,
    TopKLogits,
    memory_full_error,
)

# The parameters of a row that its sequence will sample by itself, so the batch's result is unused.
_PLACEHOLDER_PARAMS = (1.0, 1, 1.0, 0.0, 0.0)


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        cache: PrefixCache,
        speculator: Speculator,
        banned_tokens: list[int],
        monitor: SlowdownMonitor | None = None,
    ) -> None:
        self.waiting: list[Sequence] = []
        # The prefill-only jobs that wait.
        self._low_priority: list[Sequence] = []
        # In order of admission.
        self.running: list[Sequence] = []
        self.cache = cache
        self._backend = backend
        self.memory = MemoryPolicy(backend, cache)
        self._speculator = speculator
        self._banned_tokens = banned_tokens
        self._monitor = monitor
        self._planner = Planner(backend)
        self._reports: list[Report] = []
        # The clock of `Sequence.virtual_finish_time`.
        self._num_prefilled_tokens = 0
        self._num_draft_tokens = self._num_accepted_tokens = 0
        self._admission_paused = False

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._low_priority)

    def activity(self) -> EngineStats:
        # A prefill-only job is not a request, and gives its cells up to any.
        num_running = 0 if self._runs_prefill_only else len(self.running)
        return EngineStats(
            queued=len(self.waiting),
            running=num_running,
            kv_used=self.cache.num_used_cells(),
            kv_held=self.cache.num_used_cells(busy_only=True) if num_running else 0,
            kv_size=self._backend.num_cells,
            drafted=self._num_draft_tokens,
            accepted=self._num_accepted_tokens,
            slowdown=self._monitor.slowdown if self._monitor else None,
        )

    def add(self, sequence: Sequence) -> None:
        # A grammar can force the whole reply before the model runs.
        if sequence.finish_reason:
            self._reports += sequence.take_reports()
        elif sequence.job.prefill_only:
            self._low_priority.append(sequence)
        else:
            if self._runs_prefill_only:
                self._low_priority.insert(0, self.running[0])
                self._release(self.running[0])
            self.waiting.append(sequence)

    def cancel(self, job_id: int) -> None:
        self.waiting = [sequence for sequence in self.waiting if sequence.job.id != job_id]
        self._low_priority = [each for each in self._low_priority if each.job.id != job_id]
        for sequence in self.running:
            if sequence.job.id == job_id:
                self._release(sequence)
                break

    def end_thought(self, job_id: int) -> None:
        for sequence in [*self.waiting, *self.running]:
            if sequence.job.id == job_id:
                sequence.end_thought()

    def forget(self, chat_ids: Container[str] | None) -> None:
        """Drop these chats' prefill-only jobs and prefixes, or all, and the n-gram counts."""
        for sequence in [*self.running, *self._low_priority]:
            if sequence.job.prefill_only and (chat_ids is None or sequence.job.chat_id in chat_ids):
                self._finish_prefill_only(sequence)
        self.cache.forget(chat_ids)
        self._speculator.forget()

    def admit(self) -> None:
        """Give slots to waiting sequences, in order, while the KV cache has cells for them."""
        for sequence in self.waiting[:]:
            if self._admission_paused or len(self.running) == self._backend.num_slots:
                break
            if inflight := admission.find_inflight_prefix(sequence, self.running, self.cache):
                other, length = inflight
                other.chunk_boundaries.add(length)
                continue
            num_cells = admission.cells_needed(sequence, self.running, self.cache)
            if self.running and num_cells > self._backend.num_cells:
                # The sequences behind it wait too, or smaller ones would starve it.
                break
            self.waiting.remove(sequence)
            divergence = self.cache.match_anywhere(sequence.cache_query)
            self._start(sequence, self.cache.acquire(sequence.cache_query), divergence)
        while self._low_priority and not self.running:
            self._start_prefill_only(self._low_priority.pop(0))

    def step(self) -> None:
        """Run one batch, or prefill one image chunk."""
        if not self.running:
            return
        sequences = self._planner.select_by_adapter(self.running)
        self._backend.use_adapter(sequences[0].job.adapter)
        if sequence := self._planner.select_image_prefill(sequences):
            started_at = time.perf_counter()
            self._prefill_image(sequence)
            self._planner.record_image_time(time.perf_counter() - started_at)
            return
        batch = self._planner.plan(sequences, self._propose_drafts(sequences))
        if not self._reserve_memory({feed.slot: len(feed.tokens) for feed in batch.values()}):
            return
        params, request = self._plan_sampling(batch)
        started_at = time.perf_counter()
        rows = self._backend.decode(list(batch.values()), request)
        if rows is None:
            self._evict_or_preempt()
        else:
            self._record_step_time(batch, time.perf_counter() - started_at)
            self._record_outputs(batch, rows, params, request)

    def take_reports(self) -> list[Report]:
        """Return the reports since the last call."""
        reports, self._reports = self._reports, []
        return reports

    @property
    def _runs_prefill_only(self) -> bool:
        return bool(self.running) and self.running[0].job.prefill_only

    def _start(self, sequence: Sequence, slot: Slot, divergence: int) -> None:
        length, num_cached = len(sequence.tokens), len(slot.tokens)
        boundaries = set()
        if self._backend.needs_checkpoints:
            boundaries = checkpoints.choose_positions(sequence, num_cached, divergence)
        if sequence.seeded:
            # A rerun finds all but the last token cached, and feeds that alone. This run must too,
            # or its logits would be rounded differently.
            boundaries |= {length - 1} - {num_cached}
        sequence.schedule(slot, self._num_prefilled_tokens + length - num_cached, boundaries)
        self._speculator.start_sequence(slot.id, sequence.scope, sequence.seeded)
        self.running.append(sequence)
        if not sequence.started:
            sequence.started = True
            num_cached_cells = min(num_cached, sequence.num_prompt_tokens)
            num_cached_cells += sequence.extra_image_cells(num_cached)
            self._reports.append(Started(sequence.job.id, num_cached_cells))

    def _start_prefill_only(self, sequence: Sequence) -> None:
        if admission.is_worth_prefilling(sequence, self.cache):
            divergence = self.cache.match_anywhere(sequence.cache_query)
            if slot := self.cache.try_acquire(sequence.cache_query):
                self._start(sequence, slot, divergence)
                # It ends here, with a checkpoint. A short question would get none of its own.
                sequence.chunk_boundaries.add(len(sequence.tokens) - 1)
                # A saved state may have held all of it.
                if sequence.num_uncomputed_tokens > 1:
                    return
        self._finish_prefill_only(sequence)

    def _finish_prefill_only(self, sequence: Sequence) -> None:
        self._reports.append(Finished(sequence.job.id, "length", 0))
        self.cancel(sequence.job.id)

    def _record_step_time(self, batch: Batch, elapsed_s: float) -> None:
        self._planner.record_step_time(batch, elapsed_s)
        if not self._monitor:
            return
        (sequence, feed), *others = batch.items()
        if others or not sequence.decoding or sequence.job.adapter:
            self._monitor.interrupt()
        elif len(feed.tokens) == 1 or self._monitor.is_quick(elapsed_s):
            # Drafts can explain a slow step, but a quick one ends a slowdown with or without them.
            self._monitor.record(elapsed_s, self.cache.num_used_cells(busy_only=True))

    def _propose_drafts(self, sequences: list[Sequence]) -> dict[int, list[int]]:
        # The monitor needs steps of one token. A seeded reply's batches must not depend on timing.
        if self._monitor and self._monitor.in_slow_run and not sequences[0].seeded:
            return {}
        if not (costs := self._planner.cost_model(sequences)):
            return {}
        # Drafters assume that tokens are only appended, but a logit probe removes its own.
        sequences = [sequence for sequence in sequences if sequence.probe_start is None]
        tokens_by_slot = {sequence.slot.id: sequence.tokens for sequence in sequences}
        max_tokens = {sequence.slot.id: sequence.num_tokens_left - 1 for sequence in sequences}
        return self._speculator.propose(tokens_by_slot, max_tokens, costs)

    def _prefill_image(self, sequence: Sequence) -> None:
        # An image's step is long and cannot be split, so another caller would have to wait for it.
        if sequence.job.prefill_only and admission.has_other_callers(sequence, self.cache):
            self._finish_prefill_only(sequence)
            return
        position = sequence.num_computed_tokens
        chunk = sequence.images[position]
        self.cache.evict_until_free(chunk.num_cells)
        if not self._reserve_memory({sequence.slot.id: chunk.num_cells}):
            return
        try:
            fitted = self._backend.decode_image(sequence.slot.id, position, chunk)
        except OutOfMemory as error:
            self._fail(sequence, error)
            return
        if fitted:
            self.cache.extend(
                sequence.slot, sequence.tokens[position : position + chunk.num_positions]
            )
            self._record_prefill(sequence, chunk.num_positions)
        else:
            self._evict_or_preempt()

    def _reserve_memory(self, num_cells_by_slot: dict[int, int]) -> bool:
        """Make sure of the RAM for a step, or else stop one sequence and return False."""
        optional, num_cells = self._runs_prefill_only, sum(num_cells_by_slot.values())
        if self.memory.reserve(num_cells_by_slot, num_cells, optional=optional):
            return True
        if optional:
            self._finish_prefill_only(self.running[0])
        else:
            self._preempt(memory_full_error())
            # Even a failed request's prefix must go, since it has filled the machine.
            self.cache.evict()
        return False

    def _evict_or_preempt(self) -> None:
        """Free KV cells: evict an idle slot, or else preempt the newest running sequence."""
        if not self.cache.evict():
            problem = "the request does not fit in the model's cache by itself"
            self._preempt(ContextOverflow(problem, "load the model with a larger --ctx"))

    def _preempt(self, error: FiresideError) -> None:
        """Make the newest running sequence wait, or fail it with `error` if it is the only one."""
        sequence = self.running[-1]
        if len(self.running) == 1:
            self._fail(sequence, error)
            return
        self._release(sequence)
        self.cache.evict()
        self.waiting.insert(0, sequence)
        # Admit nothing until a sequence ends, or this one would be admitted and preempted for ever.
        self._admission_paused = True

    def _plan_sampling(self, batch: Batch) -> tuple[list[RowParams], LogitsRequest | None]:
        """Return each row's sampling parameters, and which logits to fetch: None for all."""
        params: list[RowParams] = []
        full_rows: list[int] = []
        for sequence, feed in batch.items():
            if sequence.batchable:
                params += sequence.sampler.row_params(sequence.num_output_tokens, feed.num_outputs)
            else:
                full_rows += range(len(params), len(params) + feed.num_outputs)
                params += [_PLACEHOLDER_PARAMS] * feed.num_outputs
        if len(full_rows) == len(params):
            return params, None
        max_top_k = max(top_k for _, top_k, _, _, _ in params)
        return params, LogitsRequest(max_top_k + len(self._banned_tokens) + TIE_MARGIN, full_rows)

    def _record_outputs(
        self, batch: Batch, rows: Rows, params: list[RowParams], request: LogitsRequest | None
    ) -> None:
        """Sample the batch's logits, and update each sequence and its slot."""
        if self._banned_tokens:
            ban_tokens(rows, self._banned_tokens)
        # None marks a row that its sequence must mask or penalize, and then sample by itself.
        sampled: list[int | None] = [*sample(rows, params)] if request else [None] * len(params)
        for index in request.full_rows if request else ():
            sampled[index] = None
        full_rows = rows.full_rows if isinstance(rows, TopKLogits) else dict(enumerate(rows))
        first_row = 0
        for sequence, feed in batch.items():
            committed = feed.tokens[: len(feed.tokens) - len(feed.draft)]
            self.cache.extend(sequence.slot, committed)
            if not sequence.decoding:
                self._record_prefill(sequence, len(committed))
            if feed.num_outputs:
                self._advance_and_verify(sequence, feed, first_row, full_rows, sampled)
                first_row += feed.num_outputs

    def _advance_and_verify(
        self,
        sequence: Sequence,
        feed: Feed,
        first_row: int,
        full_rows: dict[int, Logits],
        sampled: list[int | None],
    ) -> None:
        """Append a token for each of a feed's rows, until one differs from its draft token."""
        sequence.decoding = True
        self._num_draft_tokens += feed.num_outputs - 1
        was_in_probe = sequence.probe_start is not None
        error = None
        for row, drafted in enumerate([*feed.draft, None], first_row):
            try:
                sequence.advance(full_rows.get(row), sampled[row])
            except FiresideError as failure:
                error = failure
                break
            if drafted is None or sequence.tokens[sequence.num_computed_tokens] != drafted:
                break
            if sequence.probe_start is not None:
                break
            # A thought has ended inside the draft, so the next row needs logits we did not fetch.
            if row + 1 not in full_rows and not sequence.batchable:
                break
            self.cache.extend(sequence.slot, [drafted])
            self._num_accepted_tokens += 1
            # Uncomputed tokens here are forced ones, and the next row was computed without them.
            if sequence.finish_reason or sequence.num_uncomputed_tokens:
                break
        if sequence.num_computed_tokens < feed.position + len(feed.tokens):
            self.cache.drop_rejected(sequence.slot)
        if error:
            self._fail(sequence, error)
            return
        self._reports += sequence.take_reports()
        if sequence.finish_reason:
            self._release(sequence)
        elif was_in_probe or sequence.probe_start is not None:
            self._rewind_probe(sequence)

    def _rewind_probe(self, sequence: Sequence) -> None:
        """Remove a logit probe's discarded tokens from the slot, and checkpoint before its next."""
        self.cache.rewind(sequence.slot, sequence.cache_query)
        start = sequence.probe_start
        before_probe = start is not None and sequence.num_computed_tokens <= start
        if self._backend.needs_checkpoints and before_probe:
            self.cache.checkpoint(sequence.slot, temporary=True)

    def _record_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        self._num_prefilled_tokens += num_tokens
        if passed := {at for at in sequence.chunk_boundaries if at <= sequence.num_computed_tokens}:
            sequence.chunk_boundaries -= passed
            if self._backend.needs_checkpoints:
                self.cache.checkpoint(sequence.slot)
        if sequence.job.prefill_only and sequence.num_uncomputed_tokens == 1:
            self._finish_prefill_only(sequence)
        elif sequence.num_uncomputed_tokens:
            fraction = sequence.num_computed_tokens / len(sequence.tokens)
            self._reports.append(PrefillProgress(sequence.job.id, fraction))

    def _fail(self, sequence: Sequence, error: FiresideError) -> None:
        self._reports.append(TaskResult(sequence.job.id, Failure.of(error)))
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        if self._monitor:
            self._monitor.interrupt()
        self._admission_paused = False
        self.running.remove(sequence)
        self.cache.release(sequence.slot)
