"""The engine's main loop: take in work, step the scheduler, and report."""

import queue
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

from fireside.runtime.core.errors import EngineError, Failure, FiresideError
from fireside.runtime.engine import intake
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.engine.pipe import Pipe
from fireside.runtime.engine.scheduling.scheduler import Scheduler
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.ipc.messages import (
    Answer,
    Cancel,
    Command,
    EndThought,
    Forget,
    Load,
    Loaded,
    Task,
    Working,
)
from fireside.runtime.llama import rpc
from fireside.runtime.llama.vocabulary import STACK_BYTES

# For each of intake's lanes.
INTAKE_THREADS = 4
# Prompts go to disk after this long without work, when copying them delays nobody.
IDLE_SECONDS = 1.0
ACTIVITY_SECONDS = 0.5


class Host:
    def __init__(self, pipe: Pipe, load: Load) -> None:
        self._pipe = pipe
        # None ends the loop.
        self._inbox = queue.SimpleQueue[Sequence | Cancel | EndThought | Forget | None]()
        threading.stack_size(STACK_BYTES)
        self._lanes: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(INTAKE_THREADS)
        )
        self._arriving: dict[int, tuple[Future[None], threading.Event]] = {}
        self._step_began: float | None = time.monotonic()
        self._reported = (0, 0, 0)
        pipe.listen(self._receive)
        rpc.watch(load.options.workers or (), lambda: self._step_began, pipe.fail)
        self._model = LoadedModel(load, lambda event: pipe.send([event]))
        self._step_began = None

    def run(self) -> None:
        self._pipe.send([Loaded(self._model.plan, self._model.vocabulary.specials())])
        if not (scheduler := self._model.scheduler):
            while self._inbox.get() is not None:
                pass
            return
        while self._take_in(scheduler):
            self._step_began = time.monotonic()
            scheduler.admit()
            self._report(scheduler)
            scheduler.step()
            self._report(scheduler)
            self._step_began = None
        scheduler.cache.close()

    def _take_in(self, scheduler: Scheduler) -> bool:
        """Hand over all that has arrived, first waiting if there is nothing else to do."""
        wait, timeout = scheduler.idle, IDLE_SECONDS
        while wait or not self._inbox.empty():
            try:
                item = self._inbox.get(timeout=timeout)
            except queue.Empty:
                timeout = IDLE_SECONDS / 10 if scheduler.cache.persist() else 3600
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
                case Forget():
                    scheduler.cache.forget(item.chat_ids)
            wait = False
        return True

    def _report(self, scheduler: Scheduler) -> None:
        reports = scheduler.reports()
        tick = int(time.monotonic() / ACTIVITY_SECONDS)
        state = (len(scheduler.waiting), len(scheduler.running), tick)
        if state != self._reported or scheduler.idle:
            self._reported = state
            reports.insert(0, Working(scheduler.activity()))
        if reports:
            self._pipe.send(reports)

    def _receive(self, command: Command | None) -> None:
        """Runs on the pipe's thread."""
        if isinstance(command, Cancel) and (arriving := self._arriving.get(command.id)):
            future, cancelled = arriving
            cancelled.set()
            future.cancel()
            # It must reach the scheduler after the job that it cancels.
            future.add_done_callback(lambda _: self._inbox.put(command))
        elif command is None or isinstance(command, Cancel | EndThought | Forget):
            self._inbox.put(command)
        elif isinstance(command, Task):
            cancelled = threading.Event()
            future = self._lanes[intake.lane(command)].submit(self._prepare, command, cancelled)
            self._arriving[command.id] = future, cancelled
            future.add_done_callback(lambda _: self._arriving.pop(command.id))

    def _prepare(self, task: Task, cancelled: threading.Event) -> None:
        try:
            if isinstance(task, Job):
                sequence, accepted = intake.sequence_for(self._model, task)
                self._pipe.send([accepted])
                self._inbox.put(sequence)
            else:
                self._pipe.send([Answer(task.id, intake.answer(self._model, task, cancelled))])
        except FiresideError as error:
            self._pipe.send([Answer(task.id, Failure.of(error))])
        except Exception as error:
            # The scheduler has not been touched, so the other requests can go on.
            self._pipe.send([Answer(task.id, Failure.of(internal_error(error)))])


def internal_error(error: Exception) -> EngineError:
    """Report a bug by its type and place. Its message is left out, as it may quote the request."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return EngineError(
        f"the request could not be read ({type(error).__name__})",
        "please report this",
        private=f"{frame.filename}, line {frame.lineno}",
    )
