"""The requests that an engine sends to a worker, and the worker's answer."""

from msgspec import Struct, field

from fireside.runtime.placement.sizes import Device

# A connection's first frame asks either for an `Offer` or for a relay to ggml's RPC server.
OFFER, RELAY = b"offer", b"relay"
# How long either end waits for the other to connect or answer.
TIMEOUT_S = 10.0


class Offer(Struct, frozen=True):
    """A worker's devices and status, which it reports even while it computes."""

    version: str
    # Differs each time that the worker starts. A restart loses the layers.
    run_id: str = field(name="run")
    devices: list[Device]
    # Whether an engine is using the worker.
    busy: bool
    # The time since data last passed between the worker and that engine.
    idle_s: float = field(name="quiet")
