"""Check every argument for valid UTF-8 and numeric range, and expand `~`, for all commands."""

import math
import os
from collections.abc import Callable
from typing import Any

from fireside.cli.inputs.files import require_utf8
from fireside.runtime.core.errors import InvalidRequest

# The largest integer that SQLite and the engine's messages can hold.
MAX_NUMBER = 2**63 - 1


def with_checks(command: Any) -> Callable[..., object]:
    """Wrap the command's callback so that it checks its arguments first."""
    function = command.callback

    def run(**values: Any) -> object:
        for parameter in command.params:
            argument = values.get(parameter.name)
            for value in argument if isinstance(argument, tuple | list) else [argument]:
                _check(parameter, value)
            if _is_file(parameter):
                values[parameter.name] = _expand_home(argument)
        return function(**values)

    return run


def _is_file(parameter: Any) -> bool:
    return parameter.type.name == "path" or "FILE" in (parameter.metavar or parameter.name).upper()


def _expand_home(argument: Any) -> Any:
    """Expand a leading `~/`, as cmd.exe and PowerShell do not."""
    if isinstance(argument, tuple | list):
        return [_expand_home(each) for each in argument]
    if isinstance(argument, str) and argument.startswith(("~/", f"~{os.sep}")):
        return os.path.expanduser(argument)  # noqa: PTH111
    return argument


def _check(parameter: Any, value: object) -> None:
    is_option = parameter.param_type_name == "option"
    placeholder = (parameter.metavar or parameter.name).upper().strip("[]")
    name = max(parameter.opts, key=len) if is_option else placeholder
    # A file that is only opened may have any name. Its reader checks the names that it passes on.
    if isinstance(value, str) and not _is_file(parameter):
        require_utf8(value, name)
    elif isinstance(value, int) and not -MAX_NUMBER - 1 <= value <= MAX_NUMBER:
        raise InvalidRequest(f"{name} is out of range", "give a smaller number")
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequest(f"{name} is out of range", "give a finite number")
