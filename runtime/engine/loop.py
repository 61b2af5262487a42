"""The engine's main loop: receive commands, step the scheduler, and send its reports."""

import queue
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import structs

from fireside.runtime.core.errors import EngineError, Failure, FiresideError
from fireside.runtime.core.status import EngineStats
from fireside.runtime.engine import preprocess
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.engine.pipe import Pipe
from fireside.runtime.engine.scheduling.scheduler import Scheduler
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.ipc.messages import (
    ActivityReport,
    Cancel,
    Command,
    DropCachedPrompts,
    EndThought,
    Load,
    Loaded,
    Task,
    TaskResult,
)
from fireside.runtime.llama import cache_memory
from fireside.runtime.llama.vocabulary import STACK_BYTES
from fireside.runtime.workers import rpc_client
from fireside.templates.events import Notice

# The threads in each pool that `preprocess.pool_name` names.
THREADS_PER_POOL = 4
# Prompts go to disk after this long without work, when copying them delays nobody.
PERSIST_DELAY_S = 1.0
ACTIVITY_INTERVAL_S = 0.5
# How often the cache's memory is trimmed. Running sequences would take some of it back at once.
IDLE_TRIM_INTERVAL_S, BUSY_TRIM_INTERVAL_S = 5.0, 60.0


class EngineLoop:
    def __init__(self, pipe: Pipe, load: Load) -> None:
        self._pipe = pipe
        # None ends the loop.
        self._inbox = queue.SimpleQueue[Sequence | Cancel | EndThought | DropCachedPrompts | None]()
        threading.stack_size(STACK_BYTES)
        self._thread_pools: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(THREADS_PER_POOL)
        )
        # The tasks that are being preprocessed, by id, each with the event that cancels it.
        self._preprocessing: dict[int, tuple[Future[None], threading.Event]] = {}
        # None while idle. The watchdog of RPC workers reads it, and counts loading as a step.
        self._step_started_at: float | None = time.perf_counter()
        self._last_activity_state = (0, 0, 0)
        self._has_logged_slowdown = False
        self._trimmed_at = time.perf_counter()
        pipe.listen(self._route)
        rpc_client.watch(load.options.workers or (), lambda: self._step_started_at, pipe.fail)
        self._model = LoadedModel(load, lambda event: pipe.send([event]))
        self._step_started_at = None

    def run(self) -> None:
        loaded = Loaded(self._model.plan, self._model.vocabulary.specials())
        self._pipe.send([_activity_report(EngineStats()), loaded])
        if not (scheduler := self._model.scheduler):
            while self._inbox.get() is not None:
                pass
            return
        while self._drain_inbox(scheduler):
            self._step_started_at = time.perf_counter()
            scheduler.admit()
            self._send_reports(scheduler)
            scheduler.step()
            self._send_reports(scheduler)
            self._step_started_at = None
            if time.perf_counter() > self._trimmed_at + BUSY_TRIM_INTERVAL_S:
                self._trim_memory(scheduler)
        scheduler.cache.close()

    def _drain_inbox(self, scheduler: Scheduler) -> bool:
        """Pass the inbox to the scheduler, and return False once the server has hung up.

        While the scheduler is idle, this waits for a command, writes cached prompts to disk, and
        then gives memory back.
        """
        wait, timeout_s = scheduler.idle, PERSIST_DELAY_S
        while wait or not self._inbox.empty():
            try:
                item = self._inbox.get(timeout=timeout_s)
            except queue.Empty:
                if scheduler.cache.persist():
                    timeout_s = PERSIST_DELAY_S / 10
                else:
                    timeout_s = IDLE_TRIM_INTERVAL_S
                    self._trim_memory(scheduler)
                continue
            match item:
                case None:
                    return False
                case Sequence():
                    scheduler.add(item)
                case Cancel():
                    scheduler.cancel(item.id)
                case EndThought():
                    scheduler.end_thought(item.id)
                case DropCachedPrompts():
                    scheduler.forget(item.chat_ids)
            wait = False
        return True

    def _trim_memory(self, scheduler: Scheduler) -> None:
        self._trimmed_at = time.perf_counter()
        if scheduler.memory.trim():
            self._send_reports(scheduler)

    def _send_reports(self, scheduler: Scheduler) -> None:
        reports = scheduler.take_reports()
        # Activity is sent when a queue's length changes, and otherwise at intervals.
        tick = int(time.perf_counter() / ACTIVITY_INTERVAL_S)
        state = (len(scheduler.waiting), len(scheduler.running), tick)
        if state != self._last_activity_state or scheduler.idle:
            self._last_activity_state = state
            activity = scheduler.activity()
            reports.insert(0, _activity_report(activity))
            if activity.slowdown and not self._has_logged_slowdown:
                # For the log, which is all that the owner of an API server sees.
                reports.append(Notice(activity.slowdown.text, warning=True))
                self._has_logged_slowdown = True
        if reports:
            self._pipe.send(reports)

    def _route(self, command: Command | None) -> None:
        """Route a command to the inbox or to a worker thread. This runs on the pipe's thread."""
        if isinstance(command, Cancel) and (preprocessing := self._preprocessing.get(command.id)):
            future, cancelled = preprocessing
            cancelled.set()
            future.cancel()
            # The `Cancel` must reach the scheduler after the job that it cancels.
            future.add_done_callback(lambda _: self._inbox.put(command))
        elif command is None or isinstance(command, Cancel | EndThought | DropCachedPrompts):
            self._inbox.put(command)
        elif isinstance(command, Task):
            cancelled = threading.Event()
            pool = self._thread_pools[preprocess.pool_name(command)]
            future = pool.submit(self._preprocess, command, cancelled)
            self._preprocessing[command.id] = future, cancelled
            future.add_done_callback(lambda _: self._preprocessing.pop(command.id))

    def _preprocess(self, task: Task, cancelled: threading.Event) -> None:
        try:
            if isinstance(task, Job):
                sequence, accepted = preprocess.build_sequence(self._model, task)
                self._pipe.send([accepted])
                self._inbox.put(sequence)
            else:
                self._pipe.send(
                    [TaskResult(task.id, preprocess.run_task(self._model, task, cancelled))]
                )
        except FiresideError as error:
            self._pipe.send([TaskResult(task.id, Failure.of(error))])
        except Exception as error:
            # The scheduler has not been touched, so the other requests can go on.
            self._pipe.send([TaskResult(task.id, Failure.of(internal_error(error)))])


def _activity_report(activity: EngineStats) -> ActivityReport:
    return ActivityReport(structs.replace(activity, unused_bytes=cache_memory.unused_bytes()))


def internal_error(error: Exception) -> EngineError:
    """Report a bug by its type and place. Its message is left out, as it may quote the request."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return EngineError(
        f"the request could not be read ({type(error).__name__})",
        "please report this",
        private=f"{frame.filename}, line {frame.lineno}",
    )
