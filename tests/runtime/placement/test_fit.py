"""Where a model goes, on simulated devices."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import Share
from fireside.runtime.placement.explain import crowded_out, explain, no_room, unused_workers
from fireside.runtime.placement.fit import Placement
from fireside.runtime.placement.sizes import Cost, Device, Ram, SlotCost, Weights

MB, GB = 10**6, 10**9
# About an 8B model at four bits, and a 30B mixture of experts.
DENSE = Weights([130 * MB] * 32 + [400 * MB], [0] * 33, 300 * MB)
EXPERTS = Weights([380 * MB] * 48 + [250 * MB], [360 * MB] * 48 + [0], 200 * MB)


def gpu(room, name="CUDA0", kind="discrete"):
    return Device(name, "simulated", kind, int(room * GB))


def worker(room, name):
    return gpu(room, name, "worker")


def placement(
    *devices,
    weights=DENSE,
    ram=(60, 64),
    token=131_000,
    slot=0,
    head=0,
    trained=131072,
    reserved=0,
    **options,
):
    """`slot` is the size of a recurrent state, and `head` that of a draft head."""

    def cost(pool, parallel, undo, with_head):
        cache = pool * token + parallel * slot * (1 + undo)
        return Cost(cache, 200 * MB, 20 * MB, head * with_head)

    ram = Ram(*(int(amount * GB) for amount in ram))
    case = Placement(weights, trained, cost, list(devices), ram, LoadOptions(**options), 4)
    return replace(case, reserved=reserved, slot=SlotCost(slot, slot), head=head > 0).narrowed()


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
    assert trials == {(32768, 16, 0, False)}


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


def test_spare_gpu_memory_lengthens_the_context_but_takes_no_second_gpu():
    plan = decide(gpu(23), gpu(22, "CUDA1"))
    assert (plan.ctx, plan.pool, plan.devices) == (98304, 98304, ("CUDA0",))


def test_a_gpu_is_not_held_back_by_little_ram():
    assert decide(gpu(10), ram=(2, 16)).ctx == 32768


def test_slots_go_first_then_context_then_layers():
    plans = [decide(gpu(room), slot=60 * MB) for room in (11, 9.3, 7.1, 5)]
    assert [(plan.ctx, plan.parallel, plan.gpu_layers) for plan in plans] == [
        (32768, 8, 33),
        (32768, 4, 33),
        (16384, 3, 33),
        (8192, 3, 27),
    ]


def test_layers_on_the_cpu_bring_a_warning():
    assert "6 of 33 layers run on the CPU" in told(gpu(5))[-1].text
    [warning] = [notice for notice in told(gpu(0.1)) if notice.warning]
    assert "33 of 33 layers run on the CPU" in warning.text


def test_experts_leave_before_layers_and_no_more_than_must():
    plan = decide(gpu(12, "Vulkan0"), weights=EXPERTS)
    assert (plan.ctx, plan.gpu_layers, plan.cpu_experts) == (32768, 49, 32)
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


def test_room_is_kept_for_adapters():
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
    slot, head = chance.choice([0, 50 * MB]), chance.choice([0, 400 * MB])
    plan = decide(*devices, weights=weights, ram=(free, 48), slot=slot, head=head)
    rooms = {device.name: device.room for device in devices} | {"CPU": free * GB}
    assert all(share.memory <= rooms[share.device] for share in plan.shares)
    assert sum(share.layers for share in plan.shares) == len(weights.layers)
    assert sum(plan.split) == plan.gpu_layers
    cache = plan.pool * 131_000 + plan.parallel * slot * (1 + plan.undo)
    placed = sum(share.memory for share in plan.shares)
    assert placed >= sum(weights.layers) + weights.embeddings + cache + plan.head * head


def test_a_callers_small_context_is_taken_only_where_the_usual_one_costs_speed():
    def held(ctx, *devices, **more):
        plan = placement(*devices, **more).holding(ctx).decide()
        return plan.ctx, plan.gpu_layers

    assert held(512) == (32768, 0)
    assert held(65536) == (65536, 0)
    assert held(512, gpu(7.5)) == (16384, 33)
    assert held(20000, gpu(7.5)) == (20000, 33)
    # With 8,192 tokens, some layers would leave this GPU.
    assert held(512, gpu(5.2)) == (512, 33)


def test_the_pool_is_no_larger_than_requests_can_use():
    assert decide(gpu(80)).pool == 8 * 32768
    assert decide(gpu(80), parallel=2, ctx=32768).pool == 2 * 32768
    assert replace(placement(gpu(80)), embeds=True).decide().pool == 32768


def test_paging_leaves_half_of_free_memory_to_the_weights():
    # The cache of 8,192 tokens takes 1.1 GB.
    assert decide(ram=(2.4, 16)).paged
    assert decide(ram=(2, 16)) is None


def test_tied_embeddings_are_held_twice_only_with_the_output_layer_in_other_memory():
    def saved(*devices):
        both = [DENSE._replace(tied=tied) for tied in (0, 300 * MB)]
        apart, tied = (decide(*devices, weights=each).shares[-1].memory for each in both)
        return apart - tied

    assert (saved(), saved(gpu(20))) == (300 * MB, 0)


@pytest.mark.parametrize("devices", [[gpu(6), gpu(6, "CUDA1")], [worker(20, "a:1")]])
def test_an_adapter_is_counted_once_and_never_on_a_worker(devices):
    named = ",".join(device.name for device in devices)
    plain, adapted = (decide(*devices, device=named, reserved=size) for size in (0, 500 * MB))
    totals = [sum(share.memory for share in plan.shares) for plan in (plain, adapted)]
    assert totals[1] - totals[0] == 500 * MB


def test_the_plan_keeps_the_type_of_cache_that_was_asked_for():
    assert (decide().kv_type, decide(kv_type="q8_0").kv_type) == ("f16", "q8_0")


def drafting(*devices, **more):
    plan = decide(*devices, **{"slot": 50 * MB, "head": 400 * MB} | more)
    return plan.ctx, plan.parallel, plan.head, plan.undo


def test_slots_go_before_a_head_and_a_head_before_context():
    rooms = (10_300, 9_900, 9_700, 9_500, 8_900)
    assert [drafting(Device("CUDA0", "", "discrete", room * MB, 16 * GB)) for room in rooms] == [
        (32768, 4, True, 3),
        (32768, 2, True, 3),
        (32768, 2, True, 1),
        (32768, 8, False, 0),
        (24576, 2, True, 3),
    ]
    assert "the draft head is not loaded" in told(gpu(9.3), slot=50 * MB, head=400 * MB)[-1].text


def test_a_head_moves_no_weights_and_pages_none_unless_it_was_named():
    for devices, more in [
        ([gpu(5.9)], {}),
        ([gpu(12, "Vulkan0")], {"weights": EXPERTS}),
        ([], {"ram": (5.4, 16)}),
    ]:
        plain, offered, named = (
            decide(*devices, **more, **head)
            for head in ({}, {"head": GB}, {"head": GB, "draft": "head.gguf"})
        )
        assert offered == plain and named.head and named.shares != plain.shares


def test_undo_is_for_drafts_on_a_recurrent_model_and_shrinks_to_leave_a_few_slots():
    assert drafting() == (32768, 8, True, 2)
    assert drafting(head=0) == (32768, 8, False, 0)
    assert drafting(head=0, draft="small.gguf") == (32768, 8, False, 2)
    assert drafting(slot=0) == (32768, 16, True, 0)
    assert drafting(slot=400 * MB) == (32768, 4, True, 1)
    assert drafting(parallel=32) == (32768, 32, True, 1)


def test_a_longer_context_comes_before_idle_slots():
    card = Device("CUDA0", "", "discrete", 13_450 * MB, 80 * GB)
    plan = decide(card, slot=100 * MB)
    assert (plan.ctx, plan.parallel) == (32768, 32)
    plan = decide(structs.replace(card, room=13_650 * MB), slot=100 * MB)
    assert (plan.ctx, plan.parallel) == (49152, 24)


def test_a_macs_longer_context_takes_a_tenth_of_memory_and_leaves_half():
    def context(free):
        return decide(gpu(48, "MTL0", "integrated"), ram=(free, 64)).ctx

    assert [context(free) for free in (60, 44.5, 42)] == [65536, 49152, 32768]


def test_a_callers_context_is_met_by_the_longer_one_that_all_get():
    assert placement(gpu(23)).holding(40000).decide().ctx == 98304


def test_experts_are_cached_on_cuda_where_it_holds_a_fair_part_and_ram_holds_all():
    plan = decide(gpu(12), weights=EXPERTS)
    assert (plan.ctx, plan.cpu_experts, plan.shares[0].memory) == (32768, 48, 12 * GB)
    assert plan.expert_cache > 5 * GB and plan.shares[1].memory > sum(EXPERTS.experts)
    for devices, ram in [
        ([gpu(7.5)], 60),
        ([gpu(19.4)], 60),
        ([gpu(12)], 30),
        ([gpu(12, "Vulkan0")], 60),
        ([gpu(12, "CUDA0", "integrated")], 60),
        ([gpu(6), gpu(6, "CUDA1")], 60),
    ]:
        plan = decide(*devices, weights=EXPERTS, ram=(ram, 64))
        assert plan.cpu_experts and not plan.expert_cache


def test_a_small_model_takes_the_cpu_rather_than_unload_another():
    small = {"weights": Weights([4 * MB] * 7, [0] * 7, 12 * MB), "trained": 512}
    assert layers(decide(gpu(1), **small)) == {"CUDA0": 7}
    offered = replace(placement(**small), devices=[gpu(0.1)])
    case = offered.narrowed()
    assert layers(case.decide()) == {"CPU": 7}
    assert "runs on the CPU" in crowded_out(offered, case)[0].text
    assert not offered.gains_by((Share("CUDA0", 33, 7 * GB),))


def test_idle_models_are_unloaded_only_for_a_gain():
    case = placement(gpu(7.5))
    assert case.decide().ctx == 16384
    assert case.gains_by((Share("CUDA0", 33, 2 * GB),))
    assert not case.gains_by((Share("CUDA0", 7, 100 * MB),))
    assert not case.gains_by((Share("CPU", 33, 9 * GB),))
    # What only spare memory gives is no reason.
    assert not placement(gpu(10)).gains_by((Share("CUDA0", 33, 12 * GB),))
