"""The inputs of a placement: the memory that a machine has, and that a model needs."""

from typing import Literal, NamedTuple

from msgspec import Struct, field

DeviceKind = Literal["discrete", "integrated", "worker"]
# A tenth of a GPU is left free, up to this.
MAX_GPU_MARGIN_BYTES = 2**30


class Device(Struct, frozen=True):
    """A GPU, or a remote worker's device. Workers send these as JSON, under fixed keys."""

    name: str
    description: str
    # An integrated GPU draws on the same memory as the CPU.
    kind: DeviceKind
    # What a model may take: the free memory, less a margin.
    usable_bytes: int = field(name="room")
    total_bytes: int = field(name="total", default=0)


class Ram(NamedTuple):
    free_bytes: int
    total_bytes: int

    @property
    def spare_bytes(self) -> int:
        """What may go to a longer context or more slots, leaving a quarter of all RAM free."""
        return self.free_bytes - self.total_bytes // 4


class Weights(NamedTuple):
    """The sizes of a model's weights."""

    # For each layer, with the output layer last. llama.cpp counts a draft head's block as a layer,
    # loaded or not, and here that layer is empty.
    layer_bytes: list[int]
    # The part of each layer that is experts.
    expert_bytes: list[int]
    # The input embeddings, which always stay on the CPU.
    embedding_bytes: int
    # What a tied output layer shares with the embeddings, and so saves if both are in RAM.
    tied_bytes: int = 0
    # Whether our CPU kernels repack a tied output layer. That makes a copy, so nothing is saved.
    packed: bool = False
    # The part of the experts that one token uses.
    active_fraction: float = 1.0

    @property
    def bytes_per_token(self) -> float:
        """What a decode step reads. Of the input embeddings, that is a negligible single row."""
        return sum(self.layer_bytes) - (1 - self.active_fraction) * sum(self.expert_bytes)

    @property
    def num_layers(self) -> int:
        return len(self.layer_bytes)

    @property
    def expert_layers(self) -> list[int]:
        """The indexes of the layers that have experts."""
        return [layer for layer, size in enumerate(self.expert_bytes) if size]


class ContextCost(NamedTuple):
    """The memory of a llama.cpp context."""

    # The KV cache and any recurrent state, over all layers.
    kv_bytes: int
    # The compute buffer, which each device that runs layers needs.
    compute_bytes: int
    # The buffers for inputs and outputs, in RAM.
    host_bytes: int
    # A draft head's weights, KV cache and compute buffer. They go on a local GPU, or else in RAM.
    head_bytes: int = 0


class SlotCost(NamedTuple):
    """The memory that a slot takes even while it is empty."""

    # A sliding window, or a recurrent state.
    state_bytes: int = 0
    # The copy of a recurrent state that lets one draft token be rolled back, if the model has them.
    rollback_bytes: int = 0


def usable_gpu_bytes(free_bytes: int, total_bytes: int) -> int:
    """What a model may take of a GPU. Its driver takes more as it runs, and so does a desktop."""
    return max(0, free_bytes - min(MAX_GPU_MARGIN_BYTES, total_bytes // 10))
