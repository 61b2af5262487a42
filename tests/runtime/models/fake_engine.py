"""A stand-in for the engine's process, with its wire format and a machine's memory limit."""

import asyncio

from fireside.runtime.core.errors import EngineError, Failure, OutOfMemory
from fireside.runtime.ipc import messages
from fireside.runtime.ipc.jobs import Accepted, Finished, Job, Piece
from fireside.runtime.ipc.messages import Cancel, Check, Checked, Load, Loaded
from fireside.runtime.ipc.plan import Plan
from fireside.templates.prompt import SpecialTokens

DEFAULT_CTX = 1024
# A context that no machine holds, which a check finds.
TOO_LARGE = 2**20
# Devices on which a load fails or crashes, which only the load itself finds.
FAILS, CRASHES = "fails", "crashes"


class Machine:
    """A machine with memory for `max_engines` engines."""

    def __init__(self, rng, max_engines):
        self.rng = rng
        self.max_engines = max_engines
        self.processes = []
        # The loads that were fitted while an engine that had been told to end still held memory.
        self.fitted_too_early = 0

    async def spawn(self):
        process = Process(self)
        self.processes.append(process)
        return process

    def alive(self):
        return [process for process in self.processes if not process.task.done()]

    def engines(self):
        return [process for process in self.alive() if process.load]

    async def pause(self, max_iterations=8):
        """Yield to the event loop a seeded number of times."""
        for _ in range(self.rng.randrange(max_iterations)):
            await asyncio.sleep(0)


class Process:
    """A fake engine process. The object also acts as its own stdin."""

    def __init__(self, machine):
        self.stdin, self.stdout, self.stderr = self, asyncio.StreamReader(), None
        self.load = None
        self._machine = machine
        self._closed = False
        self._commands = asyncio.Queue()
        self._jobs = {}
        self._stopping_at_start = [each for each in machine.engines() if each.is_closing()]
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._exit)

    def write(self, frame):
        for command in messages.commands.decode(frame[messages.LENGTH_BYTES :]):
            self._commands.put_nowait(command)

    def is_closing(self):
        return self._closed

    def close(self):
        self._closed = True
        self._commands.put_nowait(None)

    def kill(self):
        self.task.cancel()

    async def wait(self):
        await asyncio.wait([self.task])
        return -9 if self.task.cancelled() else self.task.result()

    def _send(self, report):
        if not self.task.done():
            self.stdout.feed_data(messages.frame([report]))

    def _exit(self, _):
        for job in self._jobs.values():
            job.cancel()
        self.stdout.feed_eof()

    async def _run(self):
        first = await self._commands.get()
        await self._machine.pause()
        load = first.load if isinstance(first, Check) else first
        if load.min_ctx >= TOO_LARGE:
            return self._fail(OutOfMemory("too large"))
        if isinstance(first, Check):
            self._send(Checked())
            return 0
        return await self._serve(first)

    async def _serve(self, load: Load):
        machine, options = self._machine, load.options
        machine.fitted_too_early += bool(self._stopping_at_start)
        if len(machine.engines()) >= machine.max_engines:
            return self._fail(OutOfMemory("no room"))
        self.load = load
        await machine.pause()
        if options.device == FAILS:
            return self._fail(EngineError("a bad option"))
        if options.device == CRASHES:
            return -11
        ctx = max(options.ctx or DEFAULT_CTX, load.min_ctx)
        self._send(
            Loaded(Plan(ctx, ctx, options.parallel or 4, options.threads or 1), SpecialTokens())
        )
        while command := await self._commands.get():
            if isinstance(command, Job):
                self._jobs[command.id] = asyncio.create_task(self._decode(command))
            elif isinstance(command, Cancel):
                self._jobs[command.id].cancel()
        for job in self._jobs.values():
            job.cancel()
        # A real engine saves its prompts here.
        await machine.pause(40)
        return 0

    async def _decode(self, job):
        """A job without `max_tokens` never ends."""
        self._send(Accepted(job.id, 1))
        for _ in range(job.max_tokens or 0):
            await self._machine.pause(3)
            self._send(Piece(job.id, b"x", False))
        if job.max_tokens:
            self._send(Finished(job.id, "length", job.max_tokens))

    def _fail(self, error):
        self._send(Failure.of(error))
        return 1
