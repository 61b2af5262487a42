"""What the catalogue's real shapes get on common machines, as the real engine measures them."""

import contextlib
import functools
import os
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.llama.measure import Extras, measured
from fireside.runtime.placement.sizes import Device, Ram, room_of
from tests.support.shapes import SHAPES

ROOT = Path(__file__).parents[3]
DOCS = ROOT / "docs/memory.md"
GIB, GB = 2**30, 10**9


def gpu(name, kind, free, total):
    return Device(name, "simulated", kind, room_of(free, total), total)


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
def placed(files):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def measure(name):
            model, head = files(name)
            # The engine knows no such GPU, and so tries the model on the CPU.
            unknown = [Device("simulated", "", "discrete", 0)]
            case = measured(model, LoadOptions(), Extras(head=head), unknown, Ram(0, 0))
            placement, warnings = stack.enter_context(case)
            assert not warnings
            # Whether weights are packed depends on the processor that runs the test.
            return replace(placement, weights=placement.weights._replace(packed=False))

        def place(name, machine):
            devices, ram = machine
            return replace(measure(name), devices=devices, ram=ram).narrowed()

        yield place


def is_whole(plan):
    return not (plan.shares[-1].layers or plan.cpu_experts or plan.paged)


def cache(case, plan):
    return case.cost(plan.pool, plan.parallel, plan.undo, plan.head).cache


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_is_as_large_as_the_catalogue_says(files, name):
    stated = tomllib.loads((ROOT / "runtime/store/catalogue.toml").read_text())[name]["gigabytes"]
    size = sum(file.stat().st_size for file in set(files(name)) if file) / GB
    # The catalogue's figure is rounded, and includes a projector of up to 1.2 GB.
    projector = 1.2 if name.startswith(("qwen", "gemma")) else 0
    assert 0.85 * stated - projector < size < 1.1 * stated


@pytest.mark.parametrize(("name", "size"), [("qwen3.5:9b", 8), ("qwen3.6:35b", 24)])
def test_a_model_that_just_fits_a_card_is_whole_with_32k(placed, name, size):
    plan = placed(name, card(size)).decide()
    assert is_whole(plan) and plan.ctx == 32768


def test_once_any_expert_must_move_32k_stays(placed):
    plan = placed("gpt-oss:20b", card(12)).decide()
    assert (plan.ctx, plan.head, plan.shares[-1].layers) == (32768, False, 0)
    assert 0 < plan.cpu_experts < 6


@pytest.mark.parametrize("name", ["gemma4:12b", "qwen3.5:4b", "qwen3.5:9b"])
@pytest.mark.parametrize("machine", [card(16), card(24), mac(32), laptop(16), laptop(32)])
def test_slots_that_cost_memory_are_several_and_take_a_twentieth_of_it(placed, name, machine):
    case = placed(name, machine)
    plan = case.decide()
    memory = next((d.total for d in case.devices if d.kind == "discrete"), case.ram.total)
    assert cache(case, plan) - case.cost(plan.pool, 1, plan.undo, False).cache <= memory / 20
    assert plan.parallel >= (4 if name.startswith("qwen") else 2)


def test_a_small_hybrid_on_a_cpu_has_eight_slots_and_its_head(placed):
    case = placed("qwen3.5:0.8b", laptop(8))
    plan = case.decide()
    assert (plan.ctx, plan.parallel, plan.head, plan.undo) == (32768, 8, True, 2)
    assert case.slot.state == case.slot.undo == pytest.approx(19.27 * 2**20, rel=0.001)


def test_a_windows_cost_for_each_slot_is_what_another_slot_adds(placed):
    case = placed("gemma4:12b", mac(32))
    one, two = (case.cost(32768, slots, 0, False).cache for slots in (1, 2))
    assert case.slot == (pytest.approx(two - one, rel=0.001), 0)


@pytest.mark.parametrize("machine", [card(16), card(24), mac(32)])
def test_spare_memory_goes_to_a_longer_context(placed, machine):
    plan = placed("qwen3.5:9b", machine).decide()
    assert plan.ctx >= 98304 and plan.head


@pytest.mark.parametrize("name", SHAPES)
def test_a_head_never_costs_context_or_a_weights_place(placed, name):
    for machine in [*CARDS.values(), *MACS.values()]:
        case = placed(name, machine)
        plans = [each.decide() for each in (case, replace(case, head=False))]
        kept = [p and (min(p.ctx, 32768), p.gpu_layers, p.cpu_experts, p.paged) for p in plans]
        assert kept[0] == kept[1]


@pytest.mark.parametrize("name", SHAPES)
def test_a_fit_takes_few_trials(placed, name):
    for machine in [*CARDS.values(), *MACS.values()]:
        case = placed(name, machine)
        case.cost = functools.cache(case.cost)
        case.decide()
        assert case.cost.cache_info().currsize <= 12


def summary(plan):
    if plan is None:
        return "refused"
    parts = [f"{plan.ctx // 1024}k × {plan.parallel}", *["head"] * plan.head]
    if plan.paged:
        return ", ".join([*parts, "**paged**"])
    if layers := plan.shares[-1].layers:
        parts.append(f"**{layers} L**")
    elif plan.cpu_experts:
        parts.append("**cached E**" if plan.expert_cache else f"**{plan.cpu_experts} E**")
    return ", ".join(parts)


def test_the_docs_say_what_each_model_gets(placed):
    """Run with UPDATE_DOCS=1 to write the tables."""
    lines = []
    for machines in (CARDS, MACS):
        rows = [["Model", *machines], ["---"] * (len(machines) + 1)]
        for name in SHAPES:
            rows.append([name, *(summary(placed(name, m).decide()) for m in machines.values())])
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    tables = "\n".join(lines) + "\n"
    before, mark, current = DOCS.read_text(encoding="utf-8").partition("<!-- generated -->\n")
    if os.environ.get("UPDATE_DOCS"):
        DOCS.write_text(before + mark + tables, encoding="utf-8")
    else:
        assert current == tables
