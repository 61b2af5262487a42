"""The server's end of an engine: it starts the child, routes its reports and explains its death."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator

from fireside.runtime.engine import wire
from fireside.runtime.engine.job import Finished
from fireside.runtime.engine.pipe import LAST_SECONDS
from fireside.runtime.engine.wire import Answer, Cancel, Command, Load, Loaded, Task, TaskReport
from fireside.runtime.errors import EngineError, Failure, FiresideError, InvalidRequest
from fireside.runtime.llama import rpc
from fireside.runtime.status import Activity
from fireside.templates.events import Notice, Progress

Notify = Callable[[Progress | Notice], None]

log = logging.getLogger("fireside")
task_ids = itertools.count()


class Channel:
    """The reports on one task, each with the time at which it came.

    They queue without limit, so a client that stops reading holds nobody up. The context's size
    bounds them.
    """

    def __init__(self, send_cancel: Callable[[], None]) -> None:
        self._send_cancel = send_cancel
        self._reports: deque[tuple[float, TaskReport]] = deque()
        self._ready = asyncio.Event()
        self._ended = False

    def put(self, now: float, report: TaskReport) -> None:
        self._reports.append((now, report))
        self._ended = self._ended or isinstance(report, Finished | Answer)
        self._ready.set()

    @property
    def must_wait(self) -> bool:
        """Whether `get` would wait or raise, so that what has been read should go out first."""
        return not self._reports or isinstance(self._reports[0][1], Answer)

    def cancel(self) -> None:
        if not self._ended:
            self._ended = True
            self._send_cancel()

    async def get(self) -> tuple[float, TaskReport]:
        """The next report. A failure is raised."""
        while not self._reports:
            self._ready.clear()
            await self._ready.wait()
        now, report = self._reports.popleft()
        if isinstance(report, Answer) and isinstance(report.value, Failure):
            raise report.value.error()
        return now, report


class Engine:
    def __init__(self, process: asyncio.subprocess.Process, load: Load, notify: Notify) -> None:
        self.activity = Activity()
        self.channels: dict[int, Channel] = {}
        # Why the engine ended, once it has.
        self.failure: FiresideError | None = None
        self._process = process
        self._load = load
        self._notify = notify
        self._loaded: asyncio.Future[Loaded] = asyncio.get_running_loop().create_future()
        self._last_words: deque[str] = deque(maxlen=30)
        self._watcher = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, load: Load, notify: Notify) -> tuple["Engine", Loaded]:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "fireside.runtime.engine.child"),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            # NumPy's threads would only compete with the model's.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C at the server's terminal is for the server to act on.
            start_new_session=True,
        )
        engine = cls(process, load, notify)
        engine.send(load)
        try:
            return engine, await engine._loaded
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await engine._watcher
            raise

    def send(self, command: Command) -> None:
        stdin = self._process.stdin
        if stdin and not stdin.is_closing():
            try:
                stdin.write(wire.frame([command]))
            except OverflowError:
                # JSON's integers have no bound, and MessagePack's do.
                raise InvalidRequest("a number is too large", "keep to 64 bits") from None

    @contextlib.contextmanager
    def run(self, task: Task) -> Iterator[Channel]:
        """Send a task. Leaving before it has ended cancels it."""
        if self.failure:
            raise Failure.of(self.failure).error()
        self.send(task)
        channel = self.channels[task.id] = Channel(lambda: self.send(Cancel(task.id)))
        try:
            yield channel
        finally:
            del self.channels[task.id]
            channel.cancel()

    async def stop(self) -> None:
        self.failure = self.failure or EngineError(
            f"{self._load.name} was unloaded during the request", "send the request again"
        )
        if self._process.stdin:
            self._process.stdin.close()
        _, running = await asyncio.wait([self._watcher], timeout=LAST_SECONDS + 2)
        if running:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await asyncio.wait([self._watcher])

    async def _watch(self) -> None:
        await asyncio.gather(self._read_reports(), self._read_errors())
        status = await self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        if not self.failure:
            # Set at once, so that no new request is sent here while workers are being asked.
            self.failure = self._explain(status)
            if lost := await asyncio.to_thread(rpc.unreachable, self._load.options.workers or ()):
                self.failure = rpc.gone(lost)
            log.error("%s", self.failure)
        if not self._loaded.done():
            self._loaded.set_exception(self.failure)
        for task_id, channel in self.channels.items():
            channel.put(time.monotonic(), Answer(task_id, Failure.of(self.failure)))

    async def _read_reports(self) -> None:
        stdout = self._process.stdout
        with contextlib.suppress(asyncio.IncompleteReadError):
            while stdout:
                size = int.from_bytes(await stdout.readexactly(wire.LENGTH_BYTES))
                reports = wire.reports.decode(await stdout.readexactly(size))
                now = time.monotonic()
                for report in reports:
                    self._route(now, report)

    def _route(self, now: float, report: wire.Report) -> None:
        if isinstance(report, TaskReport):
            if channel := self.channels.get(report.id):
                channel.put(now, report)
        elif isinstance(report, wire.Working):
            self.activity = report.activity
        elif isinstance(report, Failure):
            self.failure = report.error()
        elif not isinstance(report, Loaded):
            self._notify(report)
        elif not self._loaded.done():
            self._loaded.set_result(report)

    async def _read_errors(self) -> None:
        while self._process.stderr and (data := await self._process.stderr.read(2**16)):
            for line in data.decode(errors="replace").splitlines():
                self._last_words.append(line)
                log.debug("engine: %s", line)
                if line.startswith("warning: "):
                    log.warning("%s", line.removeprefix("warning: "))

    def _explain(self, status: int) -> FiresideError:
        subject = f"the engine for {self._load.name}"
        if status == -signal.SIGILL:
            return EngineError(
                f"{subject} used an instruction that this processor lacks (SIGILL)",
                "run `fireside setup` to build it for this machine",
            )
        if status == -signal.SIGKILL:
            return EngineError(
                f"{subject} was killed, perhaps because memory ran out",
                "try again; if it recurs, pass a smaller --ctx or choose a smaller model",
            )
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        clues = [line for line in self._last_words if "ASSERT" in line or "error" in line.lower()]
        clue = f": {clues[-1].strip()}" if clues else ""
        return EngineError(
            f"{subject} stopped ({ending}){clue}",
            "try again, which starts a new one; if it recurs, run `fireside doctor`",
        )
