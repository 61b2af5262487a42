"""The program that the server starts for each model."""

import os

from fireside.runtime.core import bindings
from fireside.runtime.core.errors import EngineError, FiresideError
from fireside.runtime.engine.pipe import Pipe
from fireside.runtime.ipc.messages import Check, Checked, Load


def main() -> None:
    pipe = Pipe()
    try:
        bindings.require()
        from fireside.runtime.engine.loading import check
        from fireside.runtime.engine.loop import EngineLoop
    except FiresideError as error:
        pipe.fail(error)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        cause = "the engine (llama-cpp-python) is broken"
        pipe.fail(EngineError(cause, "run: fireside setup", private=str(error)))
    try:
        match pipe.receive():
            case [Load() as load]:
                EngineLoop(pipe, load).run()
            case [Check(load)]:
                check(load)
                pipe.send([Checked()])
    except FiresideError as error:
        pipe.fail(error)
    except BaseException as error:
        pipe.crash(error)
    # The operating system frees a model faster than its destructors would.
    os._exit(0)


if __name__ == "__main__":
    main()
