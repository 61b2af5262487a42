"""The places where a test can put a model's layers. Those on a GPU run by `scripts/test --gpu`."""

import pytest

from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import devices
from tests.support.random_models import LAYERS

# As `Plan`'s fields. The output layer counts as one more.
ON_GPU = {
    "whole": {"gpu_layers": 999},
    "partial": {"gpu_layers": LAYERS // 2 + 1},
    "experts": {"gpu_layers": 999, "cpu_expert_layers": LAYERS},
}


def with_placements(architectures, on_gpu=("whole", "partial")):
    """Parameters that pair each architecture with the CPU, and with each of `on_gpu`."""
    return [
        pytest.param(
            (kind, place), id=f"{kind}-{place}", marks=[] if place == "cpu" else [pytest.mark.gpu]
        )
        for kind in architectures
        for place in ["cpu", *on_gpu]
    ]


def plan(place="cpu", slots=1, kv_cells=2048, **fields):
    if place != "cpu":
        fields |= ON_GPU[place] | {"devices": (devices.gpus()[0].name,)}
    return Plan(
        ctx=kv_cells, kv_cells=kv_cells, num_slots=slots, threads=1, max_batch_tokens=128, **fields
    )
