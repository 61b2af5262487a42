"""Where a model goes, on simulated devices."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import DeviceShare
from fireside.runtime.placement.explain import (
    explain_full_gpu,
    explain_plan,
    explain_unused_workers,
    out_of_memory_error,
)
from fireside.runtime.placement.fit import PlacementProblem
from fireside.runtime.placement.sizes import ContextCost, Device, Ram, SlotCost, Weights

MB, GB = 10**6, 10**9
# About an 8B model at four bits, and a 30B mixture of experts.
DENSE = Weights([130 * MB] * 32 + [400 * MB], [0] * 33, 300 * MB)
EXPERTS = Weights([380 * MB] * 48 + [250 * MB], [360 * MB] * 48 + [0], 200 * MB)


def gpu(free_gb, name="CUDA0", kind="discrete"):
    return Device(name, "simulated", kind, int(free_gb * GB))


def worker(free_gb, name):
    return gpu(free_gb, name, "worker")


def make_problem(
    *devices,
    weights=DENSE,
    ram=(60, 64),
    token_bytes=131_000,
    slot=0,
    head=0,
    trained=131072,
    reserved=0,
    **options,
):
    """`slot` is the size of a recurrent state, and `head` that of a draft head."""

    def cost(kv_cells, parallel, rollback, with_head):
        cache = kv_cells * token_bytes + parallel * slot * (1 + rollback)
        return ContextCost(cache, 200 * MB, 20 * MB, head if with_head else 0)

    ram = Ram(*(int(amount * GB) for amount in ram))
    problem = PlacementProblem(
        weights, trained, cost, list(devices), ram, LoadOptions(**options), 4
    )
    return replace(
        problem, reserved_bytes=reserved, slot_cost=SlotCost(slot, slot), has_head=head > 0
    ).select_devices()


def solve(*devices, **arguments):
    return make_problem(*devices, **arguments).solve()


def layers(plan):
    return {share.device: share.layers for share in plan.shares if share.layers}


def notices_for(*devices, **arguments):
    problem = make_problem(*devices, **arguments)
    return explain_plan(problem.solve(), problem)


def test_a_cpu_gets_32k_with_a_kv_cache_of_the_same_size_and_no_notice():
    plan = solve()
    assert (plan.ctx, plan.kv_cells, plan.num_slots, plan.devices) == (32768, 32768, 16, ())
    assert solve(trained=4096).ctx == 4096
    assert notices_for() == []


def test_a_model_that_fits_takes_one_dry_run():
    problem, dry_runs = make_problem(), set()
    cost, problem.context_cost = problem.context_cost, lambda *key: dry_runs.add(key) or cost(*key)
    problem.solve()
    assert dry_runs == {(32768, 16, 0, False)}


def test_the_context_leaves_a_quarter_of_memory_free():
    plan = solve(ram=(12, 16))
    assert (plan.ctx, plan.num_slots) == (16384, 16)
    assert plan.shares[0].memory <= 8 * GB
    assert "16,384" in notices_for(ram=(12, 16))[0].text


def test_the_last_quarter_of_ram_is_taken_rather_than_refuse_a_model():
    assert solve(ram=(7, 16)).ctx == 8192
    assert solve(ram=(7, 16), slot=150 * MB).num_slots == 2
    assert solve(ram=(5.7, 16)).ctx == 4096


def test_weights_that_outgrow_free_memory_are_paged_with_a_warning():
    problem = make_problem(ram=(4, 16))
    plan = problem.solve()
    assert (plan.paged, plan.ctx, problem.is_ideal(plan)) == (True, 8192, False)
    assert "from disk" in explain_plan(plan, problem)[-1].text
    assert solve(gpu(7), weights=EXPERTS, ram=(10, 16)).gpu_layers == 49
    # An integrated GPU's memory cannot be paged.
    assert solve(gpu(11, "MTL0", "integrated"), ram=(4, 16)).devices == ()


def test_weights_that_outgrow_all_memory_are_refused_unless_the_user_insists():
    problem = make_problem(weights=EXPERTS, ram=(12, 16))
    assert problem.solve() is None and "--gpu-layers 0" in out_of_memory_error(problem).hint
    assert solve(weights=EXPERTS, ram=(12, 16), gpu_layers=0).paged
    assert (
        "--gpu-layers 49"
        in out_of_memory_error(make_problem(gpu(4), weights=EXPERTS, ram=(6, 8))).hint
    )
    assert solve(ram=(12, 16), ctx=131072, gpu_layers=0) is None


def test_a_gpu_is_used_with_no_flag_and_named():
    plan = solve(gpu(10))
    assert (layers(plan), plan.ctx, plan.kv_cells, plan.num_slots) == (
        {"CUDA0": 33},
        32768,
        32768,
        32,
    )
    [notice] = notices_for(gpu(10))
    assert "33 layers on CUDA0" in notice.text and not notice.warning


def test_spare_gpu_memory_lengthens_the_context_but_takes_no_second_gpu():
    plan = solve(gpu(23), gpu(22, "CUDA1"))
    assert (plan.ctx, plan.kv_cells, plan.devices) == (98304, 98304, ("CUDA0",))


def test_a_gpu_is_not_held_back_by_little_ram():
    assert solve(gpu(10), ram=(2, 16)).ctx == 32768


def test_slots_are_given_up_first_then_context_then_layers():
    plans = [solve(gpu(free_gb), slot=60 * MB) for free_gb in (11, 9.3, 7.1, 5)]
    assert [(plan.ctx, plan.num_slots, plan.gpu_layers) for plan in plans] == [
        (32768, 8, 33),
        (32768, 4, 33),
        (16384, 3, 33),
        (8192, 3, 27),
    ]


def test_layers_on_the_cpu_bring_a_warning():
    assert "6 of 33 layers run on the CPU" in notices_for(gpu(5))[-1].text
    [warning] = [notice for notice in notices_for(gpu(0.1)) if notice.warning]
    assert "33 of 33 layers run on the CPU" in warning.text


def test_experts_are_offloaded_before_layers_and_only_as_needed():
    plan = solve(gpu(12, "Vulkan0"), weights=EXPERTS)
    assert (plan.ctx, plan.gpu_layers, plan.cpu_expert_layers) == (32768, 49, 32)
    assert 12 * GB - plan.shares[0].memory < 360 * MB
    plan = solve(gpu(1.5), weights=EXPERTS)
    assert plan.cpu_expert_layers == 48 and 0 < plan.gpu_layers < 49


def test_several_gpus_share_by_free_memory_and_the_largest_has_the_output():
    plan = solve(gpu(4, "CUDA0"), gpu(8, "CUDA1"))
    assert (plan.devices, plan.ctx) == (("CUDA0", "CUDA1"), 32768)
    assert layers(plan) == {"CUDA0": 11, "CUDA1": 22}


def test_a_discrete_gpu_comes_before_a_larger_integrated_one():
    for free_gb in (10, 4):
        plan = solve(gpu(30, "Vulkan0", "integrated"), gpu(free_gb, "Vulkan1"))
        assert plan.devices == ("Vulkan1",)


def test_a_mac_holds_tied_embeddings_once():
    tied = DENSE._replace(embedding_bytes=400 * MB, tied_bytes=400 * MB)
    plan = solve(gpu(11, "MTL0", "integrated"), weights=tied, ram=(6, 8))
    assert (plan.ctx, plan.gpu_layers) == (8192, 33)


def test_an_integrated_gpu_shares_the_cpus_memory():
    plan = solve(gpu(11, "MTL0", "integrated"), ram=(12, 16))
    assert (plan.ctx, plan.gpu_layers) == (16384, 33)


def test_a_model_uses_as_few_workers_as_hold_it():
    small = {"ram": (2, 8)}
    assert layers(solve(worker(12, "a:1"), worker(20, "b:1"), **small)) == {"b:1": 33}
    plan = solve(worker(6, "a:1"), worker(2, "b:1"), worker(6, "c:1"), **small)
    assert set(layers(plan)) == {"a:1", "c:1"}


def test_no_worker_is_used_for_a_model_that_this_machine_holds():
    remote = worker(80, "a:1")
    assert layers(solve(remote)) == {"CPU": 33} and notices_for(remote) == []
    assert layers(solve(gpu(7), remote)) == {"CUDA0": 33}
    assert "no layers went to a:1" in explain_unused_workers(solve(remote), [remote])[0].text
    assert layers(solve(remote, gpu_layers=99)) == {"a:1": 33}


def test_named_devices_are_all_used():
    assert len(solve(worker(50, "a:1"), worker(50, "b:1"), device="a:1,b:1").devices) == 2


def test_what_the_user_asks_for_is_never_given_up():
    assert solve(gpu(10), ctx=65536).ctx == 65536
    assert solve(gpu(7), slot=60 * MB, parallel=12).num_slots == 12
    assert layers(solve(gpu(10), gpu_layers=5)) == {"CUDA0": 5, "CPU": 28}
    assert solve(gpu(3), gpu_layers=99) is None


def test_memory_is_reserved_for_adapters():
    assert solve(gpu(10), reserved=2 * GB).ctx == 24576
    assert solve(reserved=GB).shares[0].memory == solve().shares[0].memory + GB


def test_a_context_too_large_is_refused_with_both_sizes_and_one_that_fits():
    problem = make_problem(ram=(12, 16), ctx=131072)
    assert problem.solve() is None
    error = out_of_memory_error(problem)
    assert "22.3 GB" in error.message and "12.0 GB" in error.message
    assert error.hint == "pass a smaller --ctx: 16,384 fits"


@pytest.mark.parametrize("seed", range(40))
def test_no_device_is_overfilled_and_every_byte_is_placed(seed):
    rng = random.Random(seed)
    kinds = rng.choices(["discrete", "integrated", "worker"], k=rng.randint(0, 4))
    devices = [gpu(rng.uniform(0, 12), f"D{n}", kind) for n, kind in enumerate(kinds)]
    weights = rng.choice([DENSE, EXPERTS])
    free = rng.uniform(24, 40)
    slot, head = rng.choice([0, 50 * MB]), rng.choice([0, 400 * MB])
    plan = solve(*devices, weights=weights, ram=(free, 48), slot=slot, head=head)
    limits = {device.name: device.usable_bytes for device in devices} | {"CPU": free * GB}
    assert all(share.memory <= limits[share.device] for share in plan.shares)
    assert sum(share.layers for share in plan.shares) == len(weights.layer_bytes)
    assert sum(share.layers for share in plan.shares[:-1]) == plan.gpu_layers
    cache = plan.kv_cells * 131_000 + plan.num_slots * slot * (1 + plan.max_rollback)
    placed = sum(share.memory for share in plan.shares)
    assert placed >= sum(weights.layer_bytes) + weights.embedding_bytes + cache + (
        head if plan.use_draft_head else 0
    )


def test_a_callers_small_context_is_taken_only_where_the_usual_one_costs_speed():
    def ctx_and_gpu_layers(ctx, *devices, **arguments):
        plan = make_problem(*devices, **arguments).with_min_ctx(ctx).solve()
        return plan.ctx, plan.gpu_layers

    assert ctx_and_gpu_layers(512) == (32768, 0)
    assert ctx_and_gpu_layers(65536) == (65536, 0)
    assert ctx_and_gpu_layers(512, gpu(7.5)) == (16384, 33)
    assert ctx_and_gpu_layers(20000, gpu(7.5)) == (20000, 33)
    # With 8,192 tokens, some layers would leave this GPU.
    assert ctx_and_gpu_layers(512, gpu(5.2)) == (512, 33)


def test_the_kv_cache_is_no_larger_than_requests_can_use():
    assert solve(gpu(80)).kv_cells == 8 * 32768
    assert solve(gpu(80), parallel=2, ctx=32768).kv_cells == 2 * 32768
    assert replace(make_problem(gpu(80)), is_embedding_model=True).solve().kv_cells == 32768


def test_paging_leaves_half_of_free_memory_to_the_weights():
    # The cache of 8,192 tokens takes 1.1 GB.
    assert solve(ram=(2.4, 16)).paged
    assert solve(ram=(2, 16)) is None


def test_tied_embeddings_are_held_twice_only_with_the_output_layer_in_other_memory():
    def saved(*devices):
        both = [DENSE._replace(tied_bytes=tied) for tied in (0, 300 * MB)]
        apart, tied = (solve(*devices, weights=each).shares[-1].memory for each in both)
        return apart - tied

    assert (saved(), saved(gpu(20))) == (300 * MB, 0)


@pytest.mark.parametrize("devices", [[gpu(6), gpu(6, "CUDA1")], [worker(20, "a:1")]])
def test_an_adapter_is_counted_once_and_never_on_a_worker(devices):
    named = ",".join(device.name for device in devices)
    plain, adapted = (solve(*devices, device=named, reserved=size) for size in (0, 500 * MB))
    totals = [sum(share.memory for share in plan.shares) for plan in (plain, adapted)]
    assert totals[1] - totals[0] == 500 * MB


def test_the_plan_keeps_the_type_of_cache_that_was_asked_for():
    assert (solve().kv_type, solve(kv_type="q8_0").kv_type) == ("f16", "q8_0")


def speculation_settings(*devices, **arguments):
    plan = solve(*devices, **{"slot": 50 * MB, "head": 400 * MB} | arguments)
    return plan.ctx, plan.num_slots, plan.use_draft_head, plan.max_rollback


def test_slots_are_given_up_before_a_head_and_a_head_before_context():
    free_mbs = (10_300, 9_900, 9_700, 9_500, 8_900)
    assert [
        speculation_settings(Device("CUDA0", "", "discrete", free_mb * MB, 16 * GB))
        for free_mb in free_mbs
    ] == [
        (32768, 4, True, 3),
        (32768, 2, True, 3),
        (32768, 2, True, 1),
        (32768, 8, False, 0),
        (24576, 2, True, 3),
    ]
    assert (
        "the draft head is not loaded"
        in notices_for(gpu(9.3), slot=50 * MB, head=400 * MB)[-1].text
    )


def test_a_head_moves_no_weights_and_pages_none_unless_it_was_named():
    for devices, arguments in [
        ([gpu(5.9)], {}),
        ([gpu(12, "Vulkan0")], {"weights": EXPERTS}),
        ([], {"ram": (5.4, 16)}),
    ]:
        plain, offered, named = (
            solve(*devices, **arguments, **head)
            for head in ({}, {"head": GB}, {"head": GB, "draft": "head.gguf"})
        )
        assert offered == plain and named.use_draft_head and named.shares != plain.shares


def test_rollback_is_for_drafts_on_a_recurrent_model_and_shrinks_to_leave_a_few_slots():
    assert speculation_settings() == (32768, 8, True, 2)
    assert speculation_settings(head=0) == (32768, 8, False, 0)
    assert speculation_settings(head=0, draft="small.gguf") == (32768, 8, False, 2)
    assert speculation_settings(slot=0) == (32768, 16, True, 0)
    assert speculation_settings(slot=400 * MB) == (32768, 4, True, 1)
    assert speculation_settings(parallel=32) == (32768, 32, True, 1)


def test_a_longer_context_comes_before_idle_slots():
    card = Device("CUDA0", "", "discrete", 13_450 * MB, 80 * GB)
    plan = solve(card, slot=100 * MB)
    assert (plan.ctx, plan.num_slots) == (32768, 32)
    plan = solve(structs.replace(card, usable_bytes=13_650 * MB), slot=100 * MB)
    assert (plan.ctx, plan.num_slots) == (49152, 24)


def test_a_macs_longer_context_takes_a_tenth_of_memory_and_leaves_half():
    def context(free):
        return solve(gpu(48, "MTL0", "integrated"), ram=(free, 64)).ctx

    assert [context(free) for free in (60, 44.5, 42)] == [65536, 49152, 32768]


def test_a_minimum_context_does_not_stop_the_context_from_growing():
    assert make_problem(gpu(23)).with_min_ctx(40000).solve().ctx == 98304


def test_experts_are_cached_on_cuda_where_it_holds_a_fair_part_and_ram_holds_all():
    plan = solve(gpu(12), weights=EXPERTS)
    assert (plan.ctx, plan.cpu_expert_layers, plan.shares[0].memory) == (32768, 48, 12 * GB)
    assert plan.expert_cache_bytes > 5 * GB and plan.shares[1].memory > sum(EXPERTS.expert_bytes)
    for devices, ram in [
        ([gpu(7.5)], 60),
        ([gpu(19.4)], 60),
        ([gpu(12)], 30),
        ([gpu(12, "Vulkan0")], 60),
        ([gpu(12, "CUDA0", "integrated")], 60),
        ([gpu(6), gpu(6, "CUDA1")], 60),
    ]:
        plan = solve(*devices, weights=EXPERTS, ram=(ram, 64))
        assert plan.cpu_expert_layers and not plan.expert_cache_bytes


def test_a_small_model_takes_the_cpu_rather_than_unload_another():
    small = {"weights": Weights([4 * MB] * 7, [0] * 7, 12 * MB), "trained": 512}
    assert layers(solve(gpu(1), **small)) == {"CUDA0": 7}
    offered = replace(make_problem(**small), devices=[gpu(0.1)])
    problem = offered.select_devices()
    assert layers(problem.solve()) == {"CPU": 7}
    assert "runs on the CPU" in explain_full_gpu(offered.devices, problem.devices)[0].text
    assert not offered.gains_from_unloading((DeviceShare("CUDA0", 33, 7 * GB),))


def test_idle_models_are_unloaded_only_for_a_gain():
    problem = make_problem(gpu(7.5))
    assert problem.solve().ctx == 16384
    assert problem.gains_from_unloading((DeviceShare("CUDA0", 33, 2 * GB),))
    assert not problem.gains_from_unloading((DeviceShare("CUDA0", 7, 100 * MB),))
    assert not problem.gains_from_unloading((DeviceShare("CPU", 33, 9 * GB),))
    # A gain that only spare memory would bring is no reason to unload.
    assert not make_problem(gpu(10)).gains_from_unloading((DeviceShare("CUDA0", 33, 12 * GB),))
