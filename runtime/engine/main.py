"""The program that the server starts for each model."""

import os

from fireside.runtime.engine.pipe import Pipe
from fireside.runtime.engine.wire import Load
from fireside.runtime.errors import EngineError, FiresideError


def main() -> None:
    pipe = Pipe()
    try:
        from fireside.runtime.engine.host import Host
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        pipe.fail(
            EngineError(
                f"the engine (llama-cpp-python) is missing or broken: {error}",
                "run `fireside setup` to build it for this machine",
            )
        )
    try:
        match pipe.receive():
            case [Load() as load]:
                Host(pipe, load).run()
    except FiresideError as error:
        pipe.fail(error)
    except BaseException as error:
        pipe.crash(error)
    # The system frees a model faster than its destructors would.
    os._exit(0)


if __name__ == "__main__":
    main()
