"""The generated keys in keys.json, a private file. Each is made on first use."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.paths import data_dir

Purpose = Literal["api", "worker", "callers"]
API_VARIABLE, WORKER_VARIABLE = "FIRESIDE_API_KEY", "FIRESIDE_WORKER_KEY"
# Whoever sees a worker's handshake can try guesses at the key offline.
MIN_WORKER_KEY_CHARS = 16


class KeyFile(msgspec.Struct, frozen=True):
    version: Literal[1]
    keys: dict[str, str]


def path() -> Path:
    return data_dir() / "keys.json"


def get_or_create(purpose: Purpose) -> str:
    """Return the home's key for this purpose, and create it if there is none yet."""
    if key := _read().get(purpose):
        return key
    import secrets

    from filelock import FileLock

    from fireside.runtime.core.files import atomic_write

    data_dir().mkdir(parents=True, exist_ok=True)
    # A worker and its caller may start together, and must end up with the same key.
    with FileLock(path().with_suffix(".lock"), mode=0o600):
        keys = _read()
        keys[purpose] = keys.get(purpose) or f"fireside-{secrets.token_hex(24)}"
        with atomic_write(path()) as file:
            file.write(msgspec.json.format(msgspec.json.encode(KeyFile(1, keys))) + b"\n")
    return keys[purpose]


def from_environment(variable: str) -> str | None:
    """Read a key from a variable. An empty one, usually from an unset `$KEY`, is refused."""
    key = os.environ.get(variable)
    if key is not None and not (key.strip() and key.strip().isprintable()):
        raise InvalidRequest(f"{variable} is empty or is not plain text", "give a key, or unset it")
    return key


def for_workers(user_key: str | None) -> str:
    """The key that a worker and its callers share: the user's, or else the home's own."""
    if user_key is None:
        return get_or_create("worker")
    if len(user_key.strip()) < MIN_WORKER_KEY_CHARS:
        raise InvalidRequest(
            f"the workers' key has fewer than {MIN_WORKER_KEY_CHARS} characters",
            f"set {WORKER_VARIABLE}, or `worker_key` in config.toml, to a longer one; "
            "without either, `fireside worker --print-key` makes one",
        )
    return user_key.strip()


def _read() -> dict[str, str]:
    try:
        content = path().read_bytes()
    except FileNotFoundError:
        return {}
    if not system.is_private(path()):
        raise FiresideError(
            "other users have access to the file of keys",
            f"{system.PRIVACY_HINT}, or delete it to have new keys made",
            private=str(path()),
        )
    try:
        return msgspec.json.decode(content, type=KeyFile).keys
    except (msgspec.DecodeError, UnicodeError):
        raise FiresideError(
            "the file of keys is damaged, or was written by a later fireside",
            "upgrade fireside, or delete the file to have new keys made",
            private=str(path()),
        ) from None
