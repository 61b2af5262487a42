"""What a loaded model reports about itself."""

from msgspec import Struct


class Share(Struct, frozen=True):
    """The part of a model that one device holds."""

    device: str
    layers: int
    memory: int


class Activity(Struct, frozen=True):
    """The engine's load now, and its totals since it started."""

    queued: int = 0
    running: int = 0
    kv_used: int = 0
    kv_size: int = 0
    drafted: int = 0
    accepted: int = 0


class ModelStatus(Struct, frozen=True, tag=True):
    name: str
    # "CPU", "CUDA0", "CUDA0+CPU" and the like.
    device: str
    shares: list[Share]
    ctx: int
    parallel: int
    thinks: bool
    vision: bool
    adapters: list[str]
    activity: Activity
    idle_seconds: float

    @property
    def memory(self) -> int:
        return sum(share.memory for share in self.shares)
