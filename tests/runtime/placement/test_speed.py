"""The speed that is forecast from a model's bytes and the devices' measured speeds."""

import pytest
from msgspec import structs

from fireside.runtime.core.status import DeviceShare
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.placement.forecast import footprint_of, forecast, guess_footprint
from fireside.runtime.placement.machine import Machine
from fireside.runtime.placement.sizes import Device, Ram, Weights
from fireside.runtime.placement.speed import DeviceSpeed, slower_than_cpu, step_seconds
from fireside.runtime.store import catalogue
from fireside.runtime.store.catalogue import Footprint
from fireside.runtime.store.header import read_header
from tests.support.shapes import SHAPES

GB = 10**9
RAM = Ram(200 * GB, 200 * GB)
SPEEDS = {"CPU": DeviceSpeed(10 * GB), "CUDA0": DeviceSpeed(100 * GB)}
DENSE = Footprint(blocks=10, weights=9000, embeddings=1000, output=0, token=1)


def gpu(gigabytes, name="CUDA0", kind="discrete"):
    return Device(name, "", kind, gigabytes * GB, gigabytes * GB)


def speed(model, *gpus, speeds=SPEEDS):
    return forecast(model, Machine(list(gpus), RAM, speeds=speeds)).tokens_per_s


def test_a_token_reads_the_output_layer_but_not_the_input_embeddings():
    assert speed(DENSE) == pytest.approx(1)
    assert speed(structs.replace(DENSE, embeddings=5000, output=1000, tables=9000)) == speed(DENSE)
    assert speed(structs.replace(DENSE, output=11000)) == pytest.approx(0.5)


def test_a_token_reads_only_its_own_experts():
    assert speed(structs.replace(DENSE, experts=8000, active=1 / 16)) == pytest.approx(4)
    assert speed(guess_footprint(30 * GB, 0.1)) == pytest.approx(speed(guess_footprint(3 * GB, 1)))


def test_each_layer_and_its_experts_are_read_at_the_speed_of_their_device():
    weights = Weights([10, 10, 10, 5], [8, 8, 8, 0], 99, active_fraction=0.5)
    shares = (DeviceShare("A", 1, 0), DeviceShare("B", 2, 0), DeviceShare("CPU", 1, 0))
    plan = Plan(1, 1, 1, 1, cpu_expert_layers=2, shares=shares)
    speeds = {"CPU": DeviceSpeed(1), "A": DeviceSpeed(10), "B": DeviceSpeed(100, layer_s=7)}
    by_layer = [2 + 4, 0.2 + 4, 0.06 + 2 * 7, 0.05 + 7]
    assert step_seconds(weights, plan, speeds) == pytest.approx(sum(by_layer))
    assert step_seconds(weights, structs.replace(plan, paged=True), speeds) is None


def test_a_gpu_has_a_speed_only_once_it_has_been_timed():
    assert speed(DENSE, gpu(24)) == pytest.approx(10)
    assert 1.5 < speed(DENSE, gpu(6)) < 2.5
    for gigabytes in (24, 6):
        untimed = Machine([gpu(gigabytes)], RAM, speeds={"CPU": SPEEDS["CPU"]})
        assert forecast(DENSE, untimed)[1:] == (None, speed(DENSE))


# The smallest has its shape in four bits, and its entry in the eight that a pull takes.
@pytest.mark.parametrize("name", sorted(SHAPES.keys() - {"qwen3.5:0.8b"}))
def test_the_catalogue_gives_the_speed_of_the_file(tmp_path, name):
    measured = footprint_of(read_header(SHAPES[name](tmp_path)[0]))
    assert speed(catalogue.entries()[name].footprint) == pytest.approx(speed(measured), rel=0.02)


def test_the_catalogue_knows_which_models_have_experts_or_write_no_text():
    for entry in catalogue.entries().values():
        assert (entry.footprint.active < 1) == (entry.footprint.experts > 0)
        writes_text = not entry.about.startswith(("embeddings", "reranking"))
        assert (speed(entry.footprint) is not None) == writes_text


@pytest.mark.parametrize(
    ("decode", "prefill", "generates", "loses"),
    [(6, 50, True, True), (9, 200, True, False), (3, 100, True, True), (3, 100, False, False)],
)
def test_an_integrated_gpu_is_judged_on_prefill_and_decode(decode, prefill, generates, loses):
    igpu = gpu(64, "Vulkan0", "integrated")
    speeds = {"CPU": DeviceSpeed(10, 0, 50), "Vulkan0": DeviceSpeed(decode, 0, prefill)}
    model = structs.replace(DENSE, generates=generates)
    assert forecast(model, Machine([igpu], RAM, speeds=speeds)).fit == ("cpu" if loses else "gpu")


def test_only_a_timed_integrated_gpu_that_is_not_apples_can_lose():
    slow = DeviceSpeed(1, 0, 1)
    speeds = {"CPU": DeviceSpeed(10, 0, 50), "MTL0": slow, "CUDA0": slow, "Vulkan0": slow}
    for device in [gpu(8, "MTL0", "integrated"), gpu(8), gpu(8, "Vulkan1", "integrated")]:
        assert slower_than_cpu([device], speeds, generates=True) == []
