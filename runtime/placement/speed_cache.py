"""The measured speeds of this machine's devices, kept in the cache folder."""

import os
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


class Measurement(Struct, frozen=True):
    speed: DeviceSpeed
    # Whether other programs took the processor meanwhile.
    was_busy: bool = False
    # What ran: a GPU's description, or the instruction set of our CPU kernels.
    subject: str = ""
    gpu: Device | None = None
    expires_at: float = 0.0

    @property
    def is_stale(self) -> bool:
        # The upper bound is for a clock that has been set back.
        return not 0 < self.expires_at - time.time() <= LIFETIME_S


class _File(Struct):
    version: Literal[1]
    measurements: dict[str, Measurement]


def read() -> dict[str, Measurement]:
    """All measurements by device, stale ones too. A missing or damaged file has none."""
    try:
        found = msgspec.json.decode(_path().read_bytes(), type=_File).measurements
    except (OSError, msgspec.DecodeError):
        return {}
    return {name: each for name, each in found.items() if each.speed.bytes_per_s > 0}


def store(name: str, new: Measurement, busy_lifetime_s: float) -> Measurement:
    """Keep a measurement, and return the one that now counts.

    One from a busy machine soon goes stale, and never replaces a faster one of the same subject.
    """
    measurements = read()
    old = measurements.get(name)
    lifetime_s = busy_lifetime_s if new.was_busy else LIFETIME_S
    if new.was_busy and old and old.subject == new.subject:
        is_complete = old.speed.prefill_bytes_per_s or not new.speed.prefill_bytes_per_s
        if is_complete and old.speed.bytes_per_s > new.speed.bytes_per_s:
            new = old
    measurements[name] = structs.replace(new, expires_at=time.time() + lifetime_s)
    # Stored models still run from a read-only home.
    with suppress(OSError):
        path = _path()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, fsync=False) as file:
            file.write(msgspec.json.encode(_File(1, measurements)))
    return measurements[name]


def _path() -> Path:
    """Machines that share a home have a file each, and so has each engine and choice of kernels."""
    identity = [
        hardware.processor_features(),
        hardware.num_cores(),
        round(hardware.total_memory() / 2**30),
        str(bindings.find()),
        os.environ.get("FIRESIDE_KERNELS", ""),
    ]
    digest = blake2s(ascii(identity).encode(), digest_size=6).hexdigest()
    return cache_dir() / "speed" / f"{digest}.json"
