"""What the catalogue's real shapes get on common machines, as llama.cpp's dry runs measure them."""

import contextlib
import functools
import os
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.engine.fitting import measure_problem
from fireside.runtime.ipc.messages import Load
from fireside.runtime.placement.sizes import Device, Ram, usable_gpu_bytes
from tests.support.shapes import SHAPES

ROOT = Path(__file__).parents[3]
SNAPSHOT = Path(__file__).with_name("catalogue_plans.md")
GIB, GB = 2**30, 10**9


def gpu(name, kind, free, total):
    return Device(name, "simulated", kind, usable_gpu_bytes(free, total), total)


def card(size):
    """The desktop and the driver hold half a gigabyte of it, and 4 of the machine's 32."""
    total = size * GIB
    return [gpu("CUDA0", "discrete", total - GIB // 2, total)], Ram(28 * GIB, 32 * GIB)


def mac(size):
    """Metal offers two thirds of the memory, and the system has wired a tenth."""
    total = size * GIB
    return [gpu("MTL0", "integrated", *[total * 2 // 3] * 2)], Ram(total * 9 // 10, total)


def laptop(size):
    return [], Ram((size - 2) * GIB, size * GIB)


CARDS = {f"{size} GB card": card(size) for size in (8, 12, 16, 24)}
MACS = {f"{size} GB Mac": mac(size) for size in (8, 16, 32)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return functools.cache(lambda name: SHAPES[name](tmp_path_factory.mktemp("shape")))


@pytest.fixture(scope="module")
def problem_for(files):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def measure(name):
            model, head = files(name)
            # llama.cpp knows no such GPU, and so does its dry runs on the CPU.
            unknown = [Device("simulated", "", "discrete", 0)]
            problem = measure_problem(
                Load(name, str(model), LoadOptions()), head, unknown, Ram(0, 0)
            )
            placement, warnings = stack.enter_context(problem)
            assert not warnings
            # Whether weights are packed depends on the processor that runs the test.
            return replace(placement, weights=placement.weights._replace(packed=False))

        def place(name, machine):
            devices, ram = machine
            return replace(measure(name), devices=devices, ram=ram).select_devices()

        yield place


def is_all_on_gpu(plan):
    return not (plan.shares[-1].layers or plan.cpu_expert_layers or plan.paged)


def kv_bytes_of(problem, plan):
    return problem.context_cost(
        plan.kv_cells, plan.num_slots, plan.max_rollback, plan.use_draft_head
    ).kv_bytes


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_is_as_large_as_the_catalogue_says(files, name):
    stated = tomllib.loads((ROOT / "runtime/store/catalogue.toml").read_text())[name]["gigabytes"]
    size = sum(file.stat().st_size for file in set(files(name)) if file) / GB
    # The catalogue's figure is rounded, and includes a projector of up to 1.2 GB.
    projector = 1.2 if name.startswith(("qwen", "gemma")) else 0
    assert 0.85 * stated - projector < size < 1.1 * stated


@pytest.mark.parametrize(("name", "size"), [("qwen3.5:9b", 8), ("qwen3.6:35b", 24)])
def test_a_model_that_just_fits_a_card_is_all_on_it_with_32k(problem_for, name, size):
    plan = problem_for(name, card(size)).solve()
    assert is_all_on_gpu(plan) and plan.ctx == 32768


def test_the_context_stays_32k_once_experts_are_offloaded(problem_for):
    plan = problem_for("gpt-oss:20b", card(12)).solve()
    assert (plan.ctx, plan.use_draft_head, plan.shares[-1].layers) == (32768, False, 0)
    assert 0 < plan.cpu_expert_layers < 6


@pytest.mark.parametrize("name", ["gemma4:12b", "qwen3.5:4b", "qwen3.5:9b"])
@pytest.mark.parametrize("machine", [card(16), card(24), mac(32), laptop(16), laptop(32)])
def test_slots_that_cost_memory_are_several_and_take_a_twentieth_of_it(problem_for, name, machine):
    problem = problem_for(name, machine)
    plan = problem.solve()
    memory = next(
        (d.total_bytes for d in problem.devices if d.kind == "discrete"), problem.ram.total_bytes
    )
    assert (
        kv_bytes_of(problem, plan)
        - problem.context_cost(plan.kv_cells, 1, plan.max_rollback, False).kv_bytes
        <= memory / 20
    )
    assert plan.num_slots >= (4 if name.startswith("qwen") else 2)


def test_a_small_hybrid_on_a_cpu_has_eight_slots_and_its_head(problem_for):
    problem = problem_for("qwen3.5:0.8b", laptop(8))
    plan = problem.solve()
    assert (plan.ctx, plan.num_slots, plan.use_draft_head, plan.max_rollback) == (32768, 8, True, 2)
    assert (
        problem.slot_cost.state_bytes
        == problem.slot_cost.rollback_bytes
        == pytest.approx(19.27 * 2**20, rel=0.001)
    )


def test_a_windows_cost_for_each_slot_is_what_another_slot_adds(problem_for):
    problem = problem_for("gemma4:12b", mac(32))
    one, two = (problem.context_cost(32768, slots, 0, False).kv_bytes for slots in (1, 2))
    assert problem.slot_cost == (pytest.approx(two - one, rel=0.001), 0)


@pytest.mark.parametrize("machine", [card(16), card(24), mac(32)])
def test_spare_memory_goes_to_a_longer_context(problem_for, machine):
    plan = problem_for("qwen3.5:9b", machine).solve()
    assert plan.ctx >= 98304 and plan.use_draft_head


@pytest.mark.parametrize("name", SHAPES)
def test_a_head_never_shortens_the_context_or_offloads_weights(problem_for, name):
    for machine in [*CARDS.values(), *MACS.values()]:
        problem = problem_for(name, machine)
        plans = [each.solve() for each in (problem, replace(problem, has_head=False))]
        kept = [
            p and (min(p.ctx, 32768), p.gpu_layers, p.cpu_expert_layers, p.paged) for p in plans
        ]
        assert kept[0] == kept[1]


@pytest.mark.parametrize("name", SHAPES)
def test_a_fit_takes_few_dry_runs(problem_for, name):
    for machine in [*CARDS.values(), *MACS.values()]:
        problem = problem_for(name, machine)
        problem.context_cost = functools.cache(problem.context_cost)
        problem.solve()
        assert problem.context_cost.cache_info().currsize <= 12


def summary(plan):
    """The context and slots, and the layers (L) or layers' experts (E) that are on the CPU."""
    if plan is None:
        return "refused"
    parts = [f"{plan.ctx // 1024}k × {plan.num_slots}"]
    if plan.use_draft_head:
        parts.append("head")
    if plan.paged:
        return ", ".join([*parts, "**paged**"])
    if layers := plan.shares[-1].layers:
        parts.append(f"**{layers} L**")
    elif plan.cpu_expert_layers:
        parts.append(
            "**cached E**" if plan.expert_cache_bytes else f"**{plan.cpu_expert_layers} E**"
        )
    return ", ".join(parts)


def test_each_models_plan_matches_the_snapshot(problem_for):
    """Run with UPDATE_SNAPSHOT=1 to write it."""
    lines = []
    for machines in (CARDS, MACS):
        rows = [["Model", *machines], ["---"] * (len(machines) + 1)]
        for name in SHAPES:
            rows.append([name, *(summary(problem_for(name, m).solve()) for m in machines.values())])
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    tables = "\n".join(lines).lstrip() + "\n"
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT.write_text(tables, encoding="utf-8")
    assert SNAPSHOT.read_text(encoding="utf-8") == tables
