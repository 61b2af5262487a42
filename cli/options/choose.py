"""Which model a chat uses when the command line names none."""

from contextlib import suppress
from pathlib import Path

from fireside.runtime import config
from fireside.runtime.errors import FiresideError
from fireside.runtime.paths import cache_dir
from fireside.runtime.store import library


def usual_model() -> str:
    """The one in config.toml, else the last one used, else a stored one, else one on offer."""
    from fireside.cli.models import offer
    from fireside.runtime.store.header import read_header

    if name := config.default_model():
        return name
    # A model that was removed since must not be pulled again unasked.
    if (name := _last()) and is_at_hand(name):
        return name
    for model in library.models():
        with suppress(FiresideError):
            if not read_header(model.path).embeds:
                return model.name
    return offer()


def is_at_hand(name: str) -> bool:
    """Whether `name` is a preset, a stored model or a model's file."""
    if name.lower().endswith(".gguf") and " " not in name:
        with suppress(OSError):
            if Path(name).is_file():
                return True
    for base in (name, name.rpartition("+")[0]):
        with suppress(FiresideError, OSError):
            return base in config.preset_names() or bool(library.find(base))
    return False


def remember(name: str) -> None:
    # Stored models still run from a read-only home.
    with suppress(OSError):
        if name != _last():
            cache_dir().mkdir(parents=True, exist_ok=True)
            _file().write_text(name, encoding="utf-8")


def _last() -> str:
    try:
        return _file().read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _file() -> Path:
    return cache_dir() / "last-model"
