"""The memory that a machine has and that a model needs, as the fit is told them."""

from typing import Literal, NamedTuple

from msgspec import Struct

Kind = Literal["discrete", "integrated", "worker"]
# A tenth of a GPU is left free, up to this.
MARGIN = 2**30


class Device(Struct, frozen=True):
    name: str
    description: str
    # An integrated GPU draws on the same memory as the CPU.
    kind: Kind
    # The bytes that a model may take.
    room: int
    total: int = 0


class Ram(NamedTuple):
    free: int
    total: int

    @property
    def spare(self) -> int:
        """What may go to a longer context or more slots, leaving a quarter of all memory free."""
        return self.free - self.total // 4


class Weights(NamedTuple):
    """Bytes of weights. The output layer is the last of `layers`, which include `experts`.

    llama.cpp counts a draft head's block as a layer, loaded or not. Here that layer is empty.
    """

    layers: list[int]
    experts: list[int]
    # The embeddings stay on the CPU. An output layer that is tied to them shares these bytes there.
    embeddings: int
    tied: int = 0
    # But our kernels pack such a layer, into a copy of the same size.
    packed: bool = False


class Cost(NamedTuple):
    """Bytes for a context: its cache over all layers, and work space on a device and the CPU."""

    cache: int
    device: int
    host: int
    # A draft head's weights, cache and work space. They lie with the output layer, if that is here.
    head: int = 0


class SlotCost(NamedTuple):
    """The bytes that a slot takes even while it is empty."""

    # A sliding window, or a recurrent state.
    state: int = 0
    # The copy of a recurrent state that undoes one draft token, if the model can keep such copies.
    undo: int = 0


class Shape(NamedTuple):
    """What a model gets, in `Plan`'s terms."""

    ctx: int
    pool: int
    parallel: int
    gpu_layers: int
    cpu_experts: int = 0
    head: bool = False
    undo: int = 0


def room_of(free: int, total: int) -> int:
    """What a model may take of a GPU. Its driver takes more as it runs, and so does a desktop."""
    return max(0, free - min(MARGIN, total // 10))
