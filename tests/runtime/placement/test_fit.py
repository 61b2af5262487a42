"""Where a model goes, on simulated devices."""

import random

import pytest

from fireside.runtime.llama.explain import explain, no_room, unused_workers
from fireside.runtime.llama.placement import Cost, Device, Placement, Ram, Weights
from fireside.runtime.settings import LoadOptions

MB, GB = 10**6, 10**9
# About an 8B model at four bits, and a 30B mixture of experts.
DENSE = Weights([130 * MB] * 32 + [400 * MB], [0] * 33, 300 * MB)
EXPERTS = Weights([380 * MB] * 48 + [250 * MB], [360 * MB] * 48 + [0], 200 * MB)


def gpu(room, name="CUDA0", kind="discrete"):
    return Device(name, "simulated", kind, int(room * GB))


def worker(room, name):
    return gpu(room, name, "worker")


def placement(*devices, weights=DENSE, ram=(60, 64), slot=0, trained=131072, reserved=0, **options):
    def cost(pool, parallel):
        return Cost(pool * 131_000 + parallel * slot, 200 * MB, 20 * MB)

    ram = Ram(*(int(amount * GB) for amount in ram))
    options = LoadOptions(**options)
    return Placement(weights, trained, cost, list(devices), ram, options, 4, reserved).narrowed()


def decide(*devices, **more):
    return placement(*devices, **more).decide()


def layers(plan):
    return {share.device: share.layers for share in plan.shares if share.layers}


def told(*devices, **more):
    case = placement(*devices, **more)
    return explain(case.decide(), case)


def test_a_cpu_gets_32k_in_a_pool_of_the_same_size_and_no_notice():
    plan = decide()
    assert (plan.ctx, plan.pool, plan.parallel, plan.devices) == (32768, 32768, 16, ())
    assert decide(trained=4096).ctx == 4096
    assert told() == []


def test_a_model_that_fits_takes_one_trial():
    case, trials = placement(), set()
    cost, case.cost = case.cost, lambda *shape: trials.add(shape) or cost(*shape)
    case.decide()
    assert trials == {(32768, 16)}


def test_the_context_leaves_a_quarter_of_memory_free():
    plan = decide(ram=(12, 16))
    assert (plan.ctx, plan.parallel) == (16384, 16)
    assert plan.shares[0].memory <= 8 * GB
    assert "16,384" in told(ram=(12, 16))[0].text


def test_the_last_quarter_is_taken_rather_than_refuse_a_model():
    assert decide(ram=(7, 16)).ctx == 8192
    assert decide(ram=(7, 16), slot=150 * MB).parallel == 2
    assert decide(ram=(5.7, 16)).ctx == 4096


def test_weights_that_outgrow_free_memory_are_paged_with_a_warning():
    case = placement(ram=(4, 16))
    plan = case.decide()
    assert (plan.paged, plan.ctx, case.is_ideal(plan)) == (True, 8192, False)
    assert "from disk" in explain(plan, case)[-1].text
    assert decide(gpu(7), weights=EXPERTS, ram=(10, 16)).gpu_layers == 49
    # An integrated GPU's memory cannot be paged.
    assert decide(gpu(11, "MTL0", "integrated"), ram=(4, 16)).devices == ()


def test_weights_that_outgrow_all_memory_are_refused_unless_the_user_insists():
    case = placement(weights=EXPERTS, ram=(12, 16))
    assert case.decide() is None and "--gpu-layers 0" in no_room(case).hint
    assert decide(weights=EXPERTS, ram=(12, 16), gpu_layers=0).paged
    assert "--gpu-layers 49" in no_room(placement(gpu(4), weights=EXPERTS, ram=(6, 8))).hint
    assert decide(ram=(12, 16), ctx=131072, gpu_layers=0) is None


def test_a_gpu_is_used_with_no_flag_and_named():
    plan = decide(gpu(10))
    assert (layers(plan), plan.ctx, plan.pool, plan.parallel) == ({"CUDA0": 33}, 32768, 32768, 32)
    [notice] = told(gpu(10))
    assert "33 layers on CUDA0" in notice.text and not notice.warning


def test_spare_gpu_memory_enlarges_the_pool_but_takes_no_second_gpu():
    plan = decide(gpu(23), gpu(22, "CUDA1"))
    assert (plan.ctx, plan.pool, plan.devices) == (32768, 4 * 32768, ("CUDA0",))


def test_a_gpu_is_not_held_back_by_little_ram():
    assert decide(gpu(10), ram=(2, 16)).ctx == 32768


def test_slots_go_first_then_context_then_layers():
    plans = [decide(gpu(room), slot=60 * MB) for room in (11, 9.7, 7.1, 5)]
    assert [(plan.ctx, plan.parallel, plan.gpu_layers) for plan in plans] == [
        (32768, 32, 33),
        (32768, 8, 33),
        (16384, 2, 33),
        (8192, 2, 27),
    ]


def test_layers_on_the_cpu_bring_a_warning():
    assert "6 of 33 layers run on the CPU" in told(gpu(5))[-1].text
    [warning] = [notice for notice in told(gpu(0.1)) if notice.warning]
    assert "33 of 33 layers run on the CPU" in warning.text


def test_experts_leave_before_layers_and_no_more_than_must():
    plan = decide(gpu(12), weights=EXPERTS)
    assert (plan.ctx, plan.gpu_layers, plan.cpu_experts) == (8192, 49, 23)
    assert 12 * GB - plan.shares[0].memory < 360 * MB
    plan = decide(gpu(1.5), weights=EXPERTS)
    assert plan.cpu_experts == 48 and 0 < plan.gpu_layers < 49


def test_several_gpus_share_by_free_memory_and_the_largest_has_the_output():
    plan = decide(gpu(4, "CUDA0"), gpu(8, "CUDA1"))
    assert (plan.devices, plan.split, plan.ctx) == (("CUDA0", "CUDA1"), (11, 22), 32768)


def test_a_discrete_gpu_comes_before_a_larger_integrated_one():
    for room in (10, 4):
        plan = decide(gpu(30, "Vulkan0", "integrated"), gpu(room, "Vulkan1"))
        assert plan.devices == ("Vulkan1",)


def test_a_mac_holds_tied_embeddings_once():
    tied = DENSE._replace(embeddings=400 * MB, tied=400 * MB)
    plan = decide(gpu(11, "MTL0", "integrated"), weights=tied, ram=(6, 8))
    assert (plan.ctx, plan.gpu_layers) == (8192, 33)


def test_an_integrated_gpu_shares_the_cpus_memory():
    plan = decide(gpu(11, "MTL0", "integrated"), ram=(12, 16))
    assert (plan.ctx, plan.gpu_layers) == (16384, 33)


def test_as_few_workers_as_the_model_needs():
    small = {"ram": (2, 8)}
    assert layers(decide(worker(12, "a:1"), worker(20, "b:1"), **small)) == {"b:1": 33}
    plan = decide(worker(6, "a:1"), worker(2, "b:1"), worker(6, "c:1"), **small)
    assert set(layers(plan)) == {"a:1", "c:1"}


def test_no_worker_is_used_for_a_model_that_this_machine_holds():
    far = worker(80, "a:1")
    assert layers(decide(far)) == {"CPU": 33} and told(far) == []
    assert layers(decide(gpu(7), far)) == {"CUDA0": 33}
    assert "no layers went to a:1" in unused_workers(decide(far), [far])[0].text
    assert layers(decide(far, gpu_layers=99)) == {"a:1": 33}


def test_named_devices_are_all_used():
    assert len(decide(worker(50, "a:1"), worker(50, "b:1"), device="a:1,b:1").devices) == 2


def test_what_the_user_asks_for_is_never_given_up():
    assert decide(gpu(10), ctx=65536).ctx == 65536
    assert decide(gpu(7), slot=60 * MB, parallel=12).parallel == 12
    assert layers(decide(gpu(10), gpu_layers=5)) == {"CUDA0": 5, "CPU": 28}
    assert decide(gpu(3), gpu_layers=99) is None


def test_room_is_kept_for_a_projector():
    assert decide(gpu(10), reserved=2 * GB).ctx == 24576
    assert decide(reserved=GB).shares[0].memory == decide().shares[0].memory + GB


def test_a_context_too_large_is_refused_with_both_sizes_and_one_that_fits():
    case = placement(ram=(12, 16), ctx=131072)
    assert case.decide() is None
    error = no_room(case)
    assert "22.3 GB" in error.message and "12.0 GB" in error.message
    assert error.hint == "pass a smaller --ctx: 16,384 fits"


@pytest.mark.parametrize("seed", range(40))
def test_no_device_is_overfilled_and_every_byte_is_placed(seed):
    chance = random.Random(seed)
    kinds = chance.choices(["discrete", "integrated", "worker"], k=chance.randint(0, 4))
    devices = [gpu(chance.uniform(0, 12), f"D{n}", kind) for n, kind in enumerate(kinds)]
    weights = chance.choice([DENSE, EXPERTS])
    free = chance.uniform(24, 40)
    plan = decide(*devices, weights=weights, ram=(free, 48), slot=chance.choice([0, 50 * MB]))
    rooms = {device.name: device.room for device in devices} | {"CPU": free * GB}
    assert all(share.memory <= rooms[share.device] for share in plan.shares)
    assert sum(share.layers for share in plan.shares) == len(weights.layers)
    assert sum(plan.split) == plan.gpu_layers
    placed = sum(share.memory for share in plan.shares)
    assert placed >= sum(weights.layers) + weights.embeddings + plan.pool * 131_000
