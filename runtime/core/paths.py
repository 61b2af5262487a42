"""Where fireside keeps things: under `FIRESIDE_HOME`, or in the platform's usual folders."""

import os
from pathlib import Path

from fireside.runtime.core import system


def data_dir() -> Path:
    """Models and saved chats."""
    return _folder("", "user_data_path")


def cache_dir() -> Path:
    """Files that can be rebuilt: the bindings, cached prompts and the log."""
    return _folder("cache", "user_cache_path")


def config_file() -> Path:
    return _folder("", "user_config_path") / "config.toml"


def _folder(subfolder: str, platformdirs_name: str) -> Path:
    if home := os.environ.get("FIRESIDE_HOME") or system.default_home():
        return Path(home).expanduser().resolve() / subfolder
    import platformdirs

    folders = platformdirs.PlatformDirs("fireside", appauthor=False)
    folder: Path = getattr(folders, platformdirs_name)
    return folder
