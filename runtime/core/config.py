"""The user's `config.toml`: defaults at the top, then `[presets.NAME]` and `[mcp.NAME]` tables."""

import os
import re
import shlex
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, structs

from fireside.runtime.core.encoding import decode
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.paths import config_file
from fireside.runtime.core.requests import MAX_SECONDS, ChatRequest, Seconds
from fireside.runtime.core.settings import Count, LoadOptions, Positive, Sampling, Serving, merged
from fireside.runtime.core.units import duration_seconds
from fireside.templates.conversation import Conversation, Effort

MAX_BYTES = 10**6
# A key of very many dotted parts costs the TOML parser quadratic time and memory.
DEEP_KEY = re.compile(r"""^[ \t\[]*(?:[\w"'-]+\.){100}""", re.MULTILINE)


class ReplyLimits(Struct, frozen=True):
    max_tokens: Positive | None = None
    think_budget: Count | None = None
    think_for: Seconds | None = None
    stop: list[str] | None = None


class CommandOptions(Struct, frozen=True):
    """Flags of `chat` and `batch` that the server knows nothing of."""

    prompt: str | None = None
    file: list[str] = []
    image: list[str] = []
    # As the flag takes it, or else as a table or a list.
    schema: str | dict[str, Any] | None = None
    choices: str | list[str] | None = None
    encoding: str | None = None
    truncate: bool = False
    in_parts: bool = False
    no_stdin: bool = False
    extract: bool = False
    json: bool = False
    show_thinking: bool = False
    stats: bool = False
    save: bool | None = None


class ToolOptions(Struct, frozen=True):
    """The tools of a chat, and the rules for running them."""

    # Commands, URLs, or the names of `[mcp.NAME]` tables.
    mcp: list[str] = []
    functions: list[str] = []
    approve: list[str] = []
    max_steps: Positive | None = None
    tool_timeout: Annotated[float, Meta(gt=0, le=10**6)] | None = None

    @property
    def offered(self) -> bool:
        return bool(self.mcp or self.functions)


class McpServer(Struct, frozen=True, forbid_unknown_fields=True):
    """A command to start, or a URL. The keys are those of other clients' `mcp.json`."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}


class Preset(Struct, frozen=True):
    model: str = ""
    system: str | None = None
    think: bool | None = None
    effort: Effort | None = None
    # The path of a chat template.
    template: str | None = None
    sampling: Sampling = Sampling()
    load: LoadOptions = LoadOptions()
    limits: ReplyLimits = ReplyLimits()
    command: CommandOptions = CommandOptions()
    tools: ToolOptions = ToolOptions()

    def flat(self) -> dict[str, Any]:
        """Every key with its value, as in the file."""
        flat = {key: getattr(self, key) for key in OWN_KEYS}
        for group in GROUPS:
            flat |= structs.asdict(getattr(self, group))
        return flat

    def settings(self) -> dict[str, Any]:
        """What it sets, to be shown. That leaves out the workers' key."""
        unset = structs.asdict(CommandOptions())
        flat = self.flat() | {"worker_key": None}
        return {k: v for k, v in flat.items() if v is not None and v != unset.get(k, [])}

    def think_in(self, conversation: Conversation) -> Conversation:
        """`conversation`, thinking as this preset says where it does not say itself."""
        if conversation.effort or conversation.variables:
            return conversation
        think = self.think if conversation.think is None else conversation.think
        effort = None if think and self.effort == "none" else self.effort
        return structs.replace(conversation, think=think, effort=effort)

    def limit(self, request: ChatRequest) -> ChatRequest:
        """`request`, with this preset's limits where it sets none."""
        stop = request.stop or None
        own = ReplyLimits(request.max_tokens, request.think_budget, request.think_seconds, stop)
        both = merged(own, self.limits)
        return structs.replace(
            request,
            max_tokens=both.max_tokens,
            think_budget=both.think_budget,
            think_seconds=both.think_for,
            stop=both.stop or [],
        )


class Config(Struct, frozen=True):
    defaults: Preset = Preset()
    presets: dict[str, Preset] = {}
    mcp: dict[str, McpServer] = {}
    serving: Serving = Serving()
    # The keys in each preset's own table, as against those that it has from the defaults.
    own_keys: dict[str, frozenset[str]] = {}

    def preset(self, name: str, model_settings: dict[str, Any] | None = None) -> Preset:
        """The named preset over the defaults; for any other name, the defaults for that model.

        The name may end in `+ADAPTER`. The model's own settings lie between preset and defaults.
        """
        base, plus, adapter = name.partition("+")
        if base in self.presets:
            preset = self.presets[base]
            preset = structs.replace(preset, model=preset.model + plus + adapter)
        else:
            preset = structs.replace(self.defaults, model=name)
        if not model_settings:
            return preset
        flat = preset.flat()
        return _preset(flat | model_settings | _picked(flat, self.own_keys.get(base, ())))


# The file is flat: users need not know which of a preset's groups a key belongs to.
GROUPS = {
    "sampling": Sampling.__struct_fields__,
    "load": LoadOptions.__struct_fields__,
    "limits": ReplyLimits.__struct_fields__,
    "command": CommandOptions.__struct_fields__,
    "tools": ToolOptions.__struct_fields__,
}
OWN_KEYS = ("model", "system", "think", "effort", "template")
SERVING_KEYS = Serving.__struct_fields__
KEYS = (*OWN_KEYS, *(key for group in GROUPS.values() for key in group), *SERVING_KEYS)
# As defaults, these would turn every chat into one job.
PRESET_KEYS = {"prompt", "file", "image", "schema", "choices", "in_parts", "extract", "json"}
PRESET_KEYS |= {"mcp", "functions", "encoding"}
# These repeat as flags, so one text stands for a list of one.
LIST_KEYS = ("stop", "file", "image", "mcp", "functions", "approve")
OLLAMA_NAMES = {
    "num_ctx": "ctx",
    "num_predict": "max_tokens",
    "num_gpu": "gpu_layers",
    "num_thread": "threads",
}


def preset(name: str) -> Preset:
    return read().preset(name)


def preset_names() -> list[str]:
    return list(read().presets)


def default_model() -> str:
    """The model or preset to use when none is named, or "" if the file names none."""
    return read().defaults.model


def is_valid(key: str, value: object) -> bool:
    """Whether a preset's key may have this value."""
    try:
        _preset({key: value})
    except ValidationError:
        return False
    return True


def think_seconds(text: str, subject: str) -> float:
    """A time to think for, as the flag, `/set` and the file all take it."""
    seconds = duration_seconds(text.lower().replace(" ", ""))
    if seconds is None or not 0 <= seconds <= MAX_SECONDS:
        raise InvalidRequest(f"{subject} is not a time to think for", "write it as 10s or 1m30s")
    return seconds


def absolute(path: Path | str, folder: Path) -> str:
    """A path that a user wrote in `folder`, in the form that the server needs."""
    return str(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's raises for ~nobody)


def read() -> Config:
    """The file as it is now, so that a running server follows edits."""
    path = config_file()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return Config()
    except OSError as error:
        raise FiresideError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise FiresideError(f"{path} is larger than 1 MB", "pass long texts with --file")
    if (text := decode(data, name=str(path))) is None:
        raise FiresideError(f"{path} is not text", "save it as UTF-8")
    return _parse(text, path)


@lru_cache(maxsize=1)
def _parse(text: str, path: Path) -> Config:
    import tomllib

    if DEEP_KEY.search(text):
        raise FiresideError(f"{path} has a key of more than 100 dotted parts")
    try:
        top = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FiresideError(f"{path} is not valid TOML: {error}") from None
    except ValueError:
        # Python refuses to convert thousands of digits.
        raise FiresideError(f"{path} holds a number that is far too long") from None
    tables, servers = _tables(top, "presets", path), _tables(top, "mcp", path)
    defaults = _settings(top, path.parent, str(path), in_preset=False)
    presets, own_keys = {}, {}
    for name, table in tables.items():
        where = f"{path}, [presets.{name}]"
        if "+" in name:
            raise FiresideError(f"{where}: `+` in a name picks an adapter", "rename the preset")
        # A preset with no model holds the settings of the model whose name it bears.
        own = _settings(table, path.parent, where, in_preset=True)
        # A preset's effort says whether to think, too.
        settings = defaults | {"model": name} | ({"think": None} if "effort" in own else {}) | own
        if "schema" in settings and "choices" in settings:
            raise FiresideError(
                f"{where}: `schema` and `choices` both shape the answer", "keep one of them"
            )
        presets[name], own_keys[name] = _preset(settings), frozenset(own)
    mcp = {
        name: _mcp_server(table, path.parent, f"{path}, [mcp.{name}]")
        for name, table in servers.items()
    }
    return Config(_preset(defaults), presets, mcp, _serving(defaults), own_keys)


def _tables(top: dict[str, Any], key: str, path: Path) -> dict[str, dict[str, Any]]:
    """Take the `[key.NAME]` tables out of `top`."""
    tables = top.pop(key, {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise FiresideError(f"{path}: `{key}` must hold tables", f"begin each with [{key}.NAME]")
    return tables


def _settings(table: dict[str, Any], folder: Path, where: str, in_preset: bool) -> dict[str, Any]:
    """One table's checked keys. They may be spelled as the flags are (`top-p`)."""
    settings: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in KEYS:
            raise FiresideError(f"{where}: unknown key `{written}`", _nearest(key, value))
        if key in settings:
            raise FiresideError(f"{where}: `{key}` is set twice", "remove one of them")
        if in_preset and key in SERVING_KEYS:
            raise FiresideError(
                f"{where}: `{written}` is an option of `fireside serve`, not of a preset",
                "move it to the top of the file, above every [heading]",
            )
        if not in_preset and key in PRESET_KEYS:
            raise FiresideError(
                f"{where}: `{written}` cannot be a default", "put it under [presets.NAME]"
            )
        if key in LIST_KEYS and isinstance(value, str):
            value = [value]
        if key == "think_for" and isinstance(value, str):
            value = think_seconds(value, f"{where}: `{written}`")
        try:
            (_serving if key in SERVING_KEYS else _preset)({key: value})
        except ValidationError as error:
            problem = str(error).partition(" - at ")[0].replace(" | null", "").lower()
            raise FiresideError(f"{where}: `{written}` is wrong: {problem}") from None
        if key not in ("system", "prompt") and _has_nul(value):
            raise FiresideError(f"{where}: `{written}` holds a NUL character", "remove it")
        settings[key] = _with_absolute_paths(key, value, folder)
    return settings


def _has_nul(value: object) -> bool:
    """The system refuses a NUL in a path or an address, and native code would cut a name there."""
    if isinstance(value, dict):
        return _has_nul([*value, *value.values()])
    if isinstance(value, list):
        return any(map(_has_nul, value))
    return isinstance(value, str) and "\0" in value


def _picked(settings: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}


def _preset(settings: dict[str, Any]) -> Preset:
    groups = {name: _picked(settings, keys) for name, keys in GROUPS.items()}
    return convert(_picked(settings, OWN_KEYS) | groups, Preset)


def _serving(settings: dict[str, Any]) -> Serving:
    return convert(_picked(settings, SERVING_KEYS), Serving)


def _mcp_server(table: dict[str, Any], folder: Path, where: str) -> McpServer:
    hint = "give `command`, perhaps with `args`, `env` and `cwd`; or `url`, perhaps with `headers`"
    try:
        server = convert(table, McpServer)
    except ValidationError as error:
        raise FiresideError(f"{where} is wrong: {error}", hint) from None
    if bool(server.command.strip()) == bool(server.url):
        raise FiresideError(f"{where} must be either a command or a URL", hint)
    command = server.command
    # Left relative, it would start whatever has that name in the user's working folder.
    if command.startswith(("./", "../")) and not server.cwd:
        command = f"{shlex.quote(str(folder))}/{command}"
    return structs.replace(server, command=command, cwd=server.cwd and absolute(server.cwd, folder))


def _with_absolute_paths(key: str, value: Any, folder: Path) -> Any:
    if key == "lora":
        return {name: absolute(path, folder) for name, path in value.items()}
    if key in ("file", "image", "functions"):
        return [absolute(path, folder) for path in value]
    # A model is a file only if it looks like one: `owner/repo/file.gguf` names one on the hub.
    is_model_file = key in ("model", "draft") and value.startswith(("/", "./", "../", "~"))
    return absolute(value, folder) if is_model_file or key in ("mmproj", "template") else value


def _nearest(key: str, value: object) -> str:
    from difflib import get_close_matches

    if key in OLLAMA_NAMES:
        return f"here it is called `{OLLAMA_NAMES[key]}`"
    if not isinstance(value, dict):
        if matches := get_close_matches(key, KEYS, n=1, cutoff=0.7):
            return f"did you mean `{matches[0]}`?"
        return f"the keys are {', '.join(KEYS)}"
    if key in ("serve", "server", "defaults"):
        return "its keys go at the top of the file, with no heading"
    if key.startswith("mcp") or key == "servers":
        return "an MCP server begins with [mcp.NAME]"
    if matches := get_close_matches(key, ["presets", "lora", "schema"], n=1, cutoff=0.7):
        return f"did you mean `{matches[0]}`?"
    return 'a preset begins with [presets.NAME], or [presets."NAME"] if NAME holds a dot'
