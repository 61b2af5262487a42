"""The user's `config.toml`: defaults at the top, and named presets under `[presets.NAME]`."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert, structs

from fireside.runtime.errors import FiresideError
from fireside.runtime.paths import config_file
from fireside.runtime.settings import LoadOptions, Sampling

MAX_BYTES = 10**6


class Preset(Struct, frozen=True):
    model: str = ""
    system: str | None = None
    think: bool | None = None
    sampling: Sampling = Sampling()
    load: LoadOptions = LoadOptions()


class Config(Struct, frozen=True):
    defaults: Preset = Preset()
    presets: dict[str, Preset] = {}


# The file is flat: users need not know which of these three a key belongs to.
GROUPS = {"sampling": Sampling.__struct_fields__, "load": LoadOptions.__struct_fields__}
OWN_KEYS = ("model", "system", "think")
KEYS = (*OWN_KEYS, *GROUPS["sampling"], *GROUPS["load"])


def preset(name: str) -> Preset:
    """The named preset over the defaults; for any other name, the defaults for that model."""
    config = _config()
    return config.presets.get(name) or structs.replace(config.defaults, model=name)


def preset_names() -> list[str]:
    return list(_config().presets)


def default_model() -> str:
    """The model or preset to use when none is named, or "" if the file names none."""
    return _config().defaults.model


def absolute(path: Path | str, folder: Path) -> str:
    """A path that a user wrote in `folder`, in the form that the server needs."""
    return str(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's raises for ~nobody)


def _config() -> Config:
    # Read on every call, so that a running server follows edits.
    path = config_file()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return Config()
    except UnicodeDecodeError:
        raise FiresideError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except OSError as error:
        raise FiresideError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise FiresideError(f"{path} is larger than 1 MB", "pass long texts with --file")
    return _parse(text, path)


@lru_cache(maxsize=1)
def _parse(text: str, path: Path) -> Config:
    import tomllib

    try:
        top = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FiresideError(f"{path} is not valid TOML: {error}") from None
    tables = top.pop("presets", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise FiresideError(f"{path}: `presets` must hold tables", "begin each with [presets.NAME]")
    defaults = _settings(top, path.parent, str(path))
    presets = {}
    for name, table in tables.items():
        where = f"{path}, [presets.{name}]"
        if "+" in name:
            raise FiresideError(f"{where}: `+` in a name picks an adapter", "rename the preset")
        # A preset with no model holds the settings of the model whose name it bears.
        settings = defaults | {"model": name} | _settings(table, path.parent, where)
        presets[name] = _preset(settings)
    return Config(_preset(defaults), presets)


def _settings(table: dict[str, Any], folder: Path, where: str) -> dict[str, Any]:
    """One table's checked keys. They may be spelled as the flags are (`top-p`)."""
    settings: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in KEYS:
            raise FiresideError(f"{where}: unknown key `{written}`", _nearest(key, value))
        if key in settings:
            raise FiresideError(f"{where}: `{key}` is set twice", "remove one of them")
        try:
            _preset({key: value})
        except ValidationError as error:
            problem = str(error).partition(" - at ")[0].replace(" | null", "").lower()
            raise FiresideError(f"{where}: `{written}` is wrong: {problem}") from None
        settings[key] = _with_absolute_paths(key, value, folder)
    return settings


def _preset(settings: dict[str, Any]) -> Preset:
    def pick(keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: settings[key] for key in keys if key in settings}

    return convert(pick(OWN_KEYS) | {name: pick(keys) for name, keys in GROUPS.items()}, Preset)


def _with_absolute_paths(key: str, value: Any, folder: Path) -> Any:
    if key == "lora":
        return {name: absolute(path, folder) for name, path in value.items()}
    # A model is a file only if it looks like one: `owner/repo/file.gguf` names one on the hub.
    if key == "mmproj" or (key in ("model", "draft") and value.startswith(("/", "./", "../", "~"))):
        return absolute(value, folder)
    return value


def _nearest(key: str, value: object) -> str:
    from difflib import get_close_matches

    if matches := get_close_matches(key, [*KEYS, "presets"], n=1, cutoff=0.5):
        return f"did you mean `{matches[0]}`?"
    if isinstance(value, dict):
        return 'a preset begins with [presets.NAME], or [presets."NAME"] if NAME holds a dot'
    return f"the keys are {', '.join(KEYS)}"
