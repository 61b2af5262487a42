"""The server's end of an engine: starts the child, sends it tasks, dispatches its reports."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from fireside.runtime.core import system
from fireside.runtime.core.child import python_command
from fireside.runtime.core.errors import EngineError, Failure, FiresideError, InvalidRequest
from fireside.runtime.core.status import DeviceShare, EngineStats
from fireside.runtime.engine.pipe import SHUTDOWN_TIMEOUT_S
from fireside.runtime.ipc import messages
from fireside.runtime.ipc.jobs import Finished, Job
from fireside.runtime.ipc.messages import (
    Cancel,
    Check,
    Checked,
    Command,
    Load,
    Loaded,
    OneShotTask,
    Task,
    TaskReport,
    TaskResult,
)
from fireside.runtime.models.engine_exit import exit_error
from fireside.runtime.workers import rpc_client
from fireside.templates.events import Notice, Progress

Notify = Callable[[Progress | Notice], None]
Result = TypeVar("Result")

log = logging.getLogger("fireside")
task_ids = itertools.count()


def ignore(event: Progress | Notice) -> None:
    """Drop the event, for a protocol that has no way to send progress or notices."""


class Channel:
    """The engine's reports on one task, each with its arrival time."""

    def __init__(self, cancel: Callable[[], None], counts_as_use: bool) -> None:
        # Cancels the task. It does nothing once the task has finished.
        self.cancel = cancel
        # Whether the task keeps its model busy, and so from a reload, an eviction or expiry.
        self.counts_as_use = counts_as_use
        self._reports: asyncio.Queue[tuple[float, TaskReport]] = asyncio.Queue()

    def put(self, now: float, report: TaskReport) -> None:
        self._reports.put_nowait((now, report))

    async def get(self) -> tuple[float, TaskReport]:
        """The next report. A failure is raised."""
        now, report = await self._reports.get()
        if isinstance(report, TaskResult) and isinstance(report.value, Failure):
            raise report.value.error()
        return now, report


class EngineClient:
    def __init__(self, process: asyncio.subprocess.Process, load: Load, notify: Notify) -> None:
        self.activity = EngineStats()
        # Memory that the engine allocated after loading, such as for a projector.
        self.extra_shares: list[DeviceShare] = []
        # The tasks that the engine has not finished, whether or not their reports have been read.
        self.unfinished: dict[int, Channel] = {}
        self.last_used = time.perf_counter()
        # Why the engine takes no more work, once that is so.
        self.failure: FiresideError | None = None
        self._num_users = 0
        self._idle = asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None
        self._process = process
        assert process.stdin and process.stdout
        self._stdin, self._stdout = process.stdin, process.stdout
        self._load = load
        self._notify = notify
        self._ready: asyncio.Future[Loaded | Checked] = asyncio.get_running_loop().create_future()
        self._stderr_tail: deque[str] = deque(maxlen=30)
        self._watcher = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, load: Load, notify: Notify) -> tuple["EngineClient", Loaded]:
        engine = cls(await _spawn(), load, notify)
        loaded = await engine._open(load)
        assert isinstance(loaded, Loaded)
        return engine, loaded

    @classmethod
    async def check(cls, load: Load) -> None:
        """Have a short-lived engine check `load`, without loading any weights."""
        engine = cls(await _spawn(), load, ignore)
        await engine._open(Check(load))
        await asyncio.wait([engine.stop()])

    async def _open(self, command: Load | Check) -> Loaded | Checked:
        try:
            self.send(command)
            return await self._ready
        except BaseException:
            await self._kill()
            raise

    @property
    def busy(self) -> bool:
        return self._num_users > 0 or any(each.counts_as_use for each in self.unfinished.values())

    @property
    def stopped(self) -> bool:
        """Whether `stop` was called, as opposed to the engine having died."""
        return self._stopping is not None

    async def wait_idle(self) -> None:
        while self.busy:
            self._idle.clear()
            await self._idle.wait()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Count the engine as busy while a request's tasks are being prepared."""
        self._num_users += 1
        try:
            yield
        finally:
            self._num_users -= 1
            self._mark_used()

    def send(self, command: Command) -> None:
        if not self._stdin.is_closing():
            try:
                self._stdin.write(messages.frame([command]))
            except OverflowError:
                # JSON's integers have no bound, and MessagePack's do.
                raise InvalidRequest("a number is too large", "keep to 64 bits") from None
            except UnicodeEncodeError:
                raise InvalidRequest("a file's name is not UTF-8 text", "rename it") from None

    @contextlib.contextmanager
    def run(self, task: Task) -> Iterator[Channel]:
        """Send a task. Leaving the block before the task has finished cancels it."""
        if self.failure:
            raise Failure.of(self.failure).error()
        self.send(task)
        counts_as_use = not (isinstance(task, Job) and task.prefill_only)
        channel = Channel(functools.partial(self._cancel, task.id), counts_as_use)
        self.unfinished[task.id] = channel
        try:
            yield channel
        finally:
            channel.cancel()

    async def ask(self, question: OneShotTask, kind: type[Result]) -> Result:
        """Run a task that has a single answer."""
        with self.run(question) as channel:
            _, answer = await channel.get()
        assert isinstance(answer, TaskResult) and isinstance(answer.value, kind)
        return answer.value

    def stop(self) -> asyncio.Task[None]:
        """Refuse work from now on. Returns a task that is done once the process has exited."""
        self.failure = self.failure or EngineError(
            f"{self._load.name} was unloaded during the request", "send the request again"
        )
        self._stopping = self._stopping or asyncio.create_task(self._shut_down())
        return self._stopping

    async def _shut_down(self) -> None:
        self._stdin.close()
        await asyncio.wait([self._watcher], timeout=SHUTDOWN_TIMEOUT_S + 2)
        await self._kill()

    async def _kill(self) -> None:
        self.failure = self.failure or EngineError(f"the engine for {self._load.name} was ended")
        self._ready.cancel()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.wait([self._watcher])

    def _cancel(self, task_id: int) -> None:
        if task_id in self.unfinished:
            self.send(Cancel(task_id))
            self._remove(task_id)

    def _remove(self, task_id: int) -> None:
        if self.unfinished.pop(task_id).counts_as_use:
            self._mark_used()

    def _mark_used(self) -> None:
        self.last_used = time.perf_counter()
        if not self.busy:
            self._idle.set()

    async def _watch(self) -> None:
        await asyncio.gather(self._read_reports(), self._read_stderr())
        status = await self._process.wait()
        self._stdin.close()
        if not self.failure:
            # Set before the workers are probed, so that no request is sent here meanwhile.
            self.failure = exit_error(
                self._load, status, list(self._stderr_tail), is_loading=not self._ready.done()
            )
            if lost := await asyncio.to_thread(
                rpc_client.find_unreachable, self._load.options.workers or ()
            ):
                self.failure = rpc_client.unreachable_error(lost)
            log.error("%s", self.failure)
        if not self._ready.done():
            self._ready.set_exception(self.failure)
        for task_id in list(self.unfinished):
            self._dispatch(time.perf_counter(), TaskResult(task_id, Failure.of(self.failure)))

    async def _read_reports(self) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await self._stdout.readexactly(messages.LENGTH_BYTES))
                reports = messages.reports.decode(await self._stdout.readexactly(size))
                now = time.perf_counter()
                for report in reports:
                    self._dispatch(now, report)

    def _dispatch(self, now: float, report: messages.Report) -> None:
        if isinstance(report, TaskReport):
            if channel := self.unfinished.get(report.id):
                channel.put(now, report)
                if isinstance(report, Finished | TaskResult):
                    self._remove(report.id)
        elif isinstance(report, messages.ActivityReport):
            self.activity = report.activity
        elif isinstance(report, messages.MemoryGrew):
            self.extra_shares.append(report.share)
        elif isinstance(report, Failure):
            self.failure = report.error()
        elif isinstance(report, Progress | Notice):
            self._notify(report)
        elif not self._ready.done():
            self._ready.set_result(report)

    async def _read_stderr(self) -> None:
        while self._process.stderr and (data := await self._process.stderr.read(2**16)):
            for line in data.decode(errors="replace").splitlines():
                self._stderr_tail.append(line)
                log.debug("engine: %s", line)
                if line.startswith("warning: "):
                    log.warning("%s", line.removeprefix("warning: "))


async def _spawn() -> asyncio.subprocess.Process:
    pipe = asyncio.subprocess.PIPE
    # NumPy's threads would only compete with the model's.
    command, environment = python_command("fireside.runtime.engine.main", OPENBLAS_NUM_THREADS="1")
    try:
        return await asyncio.create_subprocess_exec(
            *command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environment,
            # Ctrl-C at the server's terminal must reach only the server.
            **system.DETACHED,
        )
    except OSError as error:
        raise EngineError(f"cannot start an engine: {error.strerror}", "try again") from None
