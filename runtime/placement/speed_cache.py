"""The measured speeds of this machine's devices, kept in the cache folder."""

import time
from contextlib import suppress
from hashlib import blake2s
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, structs

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.files import atomic_write
from fireside.runtime.core.paths import cache_dir
from fireside.runtime.placement.sizes import Device
from fireside.runtime.placement.speed import DeviceSpeed

# The name under which RAM's own bandwidth is kept. Devices go by ggml's names.
RAM = "RAM"
# Even a quiet machine may have been saving power, or have a new driver since.
LIFETIME_S = 7 * 24 * 3600
# How soon a measurement is repeated that other programs have spoiled.
BUSY_LIFETIME_S = 600


class Measurement(Struct, frozen=True):
    speed: DeviceSpeed
    # Whether other programs took the processor, or most of the memory, meanwhile.
    was_busy: bool = False
    # What ran: a GPU's description, or the instruction set of our CPU kernels.
    subject: str = ""
    gpu: Device | None = None
    expires_at: float = 0.0

    @property
    def is_stale(self) -> bool:
        return not _is_ahead(self.expires_at)


class _File(Struct):
    version: Literal[1]
    measurements: dict[str, Measurement]
    # When a device may be timed again, after a timing that gave no result.
    retry_at: dict[str, float] = {}


def read() -> dict[str, Measurement]:
    """All measurements by device, stale ones too. A missing or damaged file has none."""
    return {name: each for name, each in _load().measurements.items() if each.speed.bytes_per_s > 0}


def store(name: str, new: Measurement) -> Measurement:
    """Keep a measurement, and return the one that now counts.

    One from a busy machine soon goes stale, and never replaces a faster one of the same subject.
    Nor does a GPU's, since nothing shows whether another program was using it.
    """
    contents = _load()
    old = contents.measurements.get(name)
    lifetime_s = BUSY_LIFETIME_S if new.was_busy else LIFETIME_S
    if (new.was_busy or new.gpu) and old and old.subject == new.subject:
        prefill = max(old.speed.prefill_bytes_per_s, new.speed.prefill_bytes_per_s)
        new = max(new, old, key=lambda each: each.speed.bytes_per_s)
        new = structs.replace(new, speed=structs.replace(new.speed, prefill_bytes_per_s=prefill))
    contents.measurements[name] = structs.replace(new, expires_at=time.time() + lifetime_s)
    _save(contents)
    return contents.measurements[name]


def postpone(name: str, delay_s: float) -> None:
    contents = _load()
    contents.retry_at[name] = time.time() + delay_s
    _save(contents)


def is_postponed(name: str) -> bool:
    return _is_ahead(_load().retry_at.get(name, 0))


def _is_ahead(moment: float) -> bool:
    # The upper bound is for a clock that has been set back.
    return 0 < moment - time.time() <= LIFETIME_S


def _load() -> _File:
    try:
        return msgspec.json.decode(_path().read_bytes(), type=_File)
    except (OSError, msgspec.DecodeError):
        return _File(1, {})


def _save(contents: _File) -> None:
    # Stored models still run from a read-only home.
    with suppress(OSError):
        path = _path()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, fsync=False) as file:
            file.write(msgspec.json.encode(contents))


def _path() -> Path:
    """Machines that share a home have a file each, and so has each engine and choice of kernels."""
    identity = [
        hardware.processor_features(),
        hardware.num_cores(),
        round(hardware.total_memory() / 2**30),
        str(bindings.find()),
        bindings.kernels_setting(),
    ]
    digest = blake2s(ascii(identity).encode(), digest_size=6).hexdigest()
    return cache_dir() / "speed" / f"{digest}.json"
