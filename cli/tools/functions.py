"""Serve a Python file's functions over MCP, in a process of their own that can be stopped."""

import asyncio
import inspect
import logging
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import wraps
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic_core import to_json

from fireside.runtime.core import system

# All of the user's code runs on this one thread, since an SQLite connection that the file opens
# works on no other. It is not the server's thread, so a function may run its own event loop.
THREAD = ThreadPoolExecutor(1)
LOOP = asyncio.new_event_loop()


def main(path: Path) -> None:
    system.prepare_streams()
    # Warnings, which the client reads from stderr and shows to the user.
    skipped: list[str] = []
    module = THREAD.submit(_import_file, path).result()
    server = MCPServer(path.name, log_level="CRITICAL")
    for name, function in vars(module).items():
        is_own = getattr(function, "__module__", None) == module.__name__
        if name.startswith("_") or not is_own or not inspect.isfunction(inspect.unwrap(function)):
            continue
        if reason := _reason_to_skip(function):
            skipped.append(f"{name}() in {path.name} is left out: {reason}")
            continue
        try:
            server.add_tool(
                _as_tool(function), name, None, inspect.getdoc(function), structured_output=False
            )
        except Exception:
            skipped.append(f"{name}() in {path.name} is left out: JSON cannot hold its parameters")
    print(*skipped, sep="\n", file=sys.stderr, flush=True)
    logging.disable()
    server.run()


def _import_file(path: Path) -> ModuleType:
    """Import the file, with its neighbours importable and no `__pycache__` left beside it."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader("user_functions", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        # stdout carries the protocol.
        with redirect_stdout(sys.stderr):
            loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == str(path)]
        sys.exit(f"{lines[-1] if lines else ''}{type(error).__name__}: {error}")
    return module


def _reason_to_skip(function: Callable[..., Any]) -> str:
    """Say why a function cannot be a tool, or return an empty string if it can."""
    if not inspect.getdoc(function):
        return "it has no docstring"
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.annotation is parameter.empty:
            return f"`{name}` has no type"
    return ""


def _as_tool(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, since the SDK would hide an exception's text and split a list."""

    def call(*args: Any, **kwargs: Any) -> str:
        result = function(*args, **kwargs)
        if inspect.isasyncgen(result):
            result = _collect(result)
        if inspect.isawaitable(result):
            result = LOOP.run_until_complete(result)
        # A generator runs the user's code as it is read, so it is read on this thread.
        return (
            result if isinstance(result, str) else to_json(result, fallback=_to_jsonable).decode()
        )

    @wraps(function)
    async def tool(*args: Any, **kwargs: Any) -> str:
        try:
            return await asyncio.wrap_future(THREAD.submit(call, *args, **kwargs))
        except (Exception, SystemExit) as error:
            raise ToolError(f"{type(error).__name__}: {error}") from None

    return tool


async def _collect(generator: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in generator]


def _to_jsonable(value: Any) -> Any:
    """Convert a value that JSON has no type for. `str` would cut an array, or hide a row."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "keys"):
        return dict(value)
    return str(value)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
