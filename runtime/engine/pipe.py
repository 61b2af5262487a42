"""The engine's end of its pipe to the server."""

import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from fireside.runtime.core.child import take_pipes
from fireside.runtime.core.errors import Failure, FiresideError
from fireside.runtime.ipc import messages
from fireside.runtime.ipc.messages import Command, Report

# Once the server has hung up, the engine has this long to write its cached prompts.
SHUTDOWN_TIMEOUT_S = 10.0


class Pipe:
    def __init__(self) -> None:
        self._input, self._output = take_pipes()
        self._lock = threading.Lock()

    def receive(self) -> list[Command]:
        """Read the next frame's commands, or return none once the server has hung up or died."""
        size = int.from_bytes(self._input.read(messages.LENGTH_BYTES))
        body = self._input.read(size)
        return messages.commands.decode(body) if size and len(body) == size else []

    def listen(self, handle: Callable[[Command | None], None]) -> None:
        """Call `handle` with each command on a new thread. At the end pass None, and later exit."""

        def read() -> None:
            try:
                while commands := self.receive():
                    for command in commands:
                        handle(command)
            except BaseException as error:
                self.crash(error)
            handle(None)
            # The main thread may be stuck in native code.
            threading.Event().wait(SHUTDOWN_TIMEOUT_S)
            os._exit(0)

        threading.Thread(target=read, daemon=True).start()

    def send(self, reports: list[Report]) -> None:
        with self._lock:
            try:
                self._output.write(messages.frame(reports))
                self._output.flush()
            except OSError:
                # The server has hung up.
                os._exit(0)

    def fail(self, error: FiresideError) -> NoReturn:
        self.send([Failure.of(error)])
        os._exit(1)

    def crash(self, error: BaseException) -> NoReturn:
        traceback.print_exception(error)
        os._exit(1)
