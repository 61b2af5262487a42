"""Models on a GPU backend, from the fit to the reply."""

import re

import numpy as np
import pytest

from fireside.runtime.engine.projector import LazyProjector
from fireside.runtime.llama import devices
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.dry_run import weights_of
from fireside.runtime.llama.library import capture_log
from fireside.runtime.llama.model import Model
from fireside.runtime.placement.sizes import Device
from fireside.runtime.store.header import read_header
from tests.runtime.llama.test_vision import circle
from tests.support.placements import plan
from tests.support.random_models import LAYERS, random_model, random_projector
from tests.support.scripted import scripted_model

pytestmark = pytest.mark.gpu


def logits_and_gpu_mib(path, place):
    """The logits after a prompt and one more token, and the MiB of weights on the GPU."""
    with capture_log() as log:
        model = Model(path, plan(place))
    context = Context(model, plan(place))
    context.decode([Feed(0, 0, list(range(10, 110)), 0)])
    logits = context.decode([Feed(0, 100, [7], 1)]).copy()
    name = devices.gpus()[0].name
    return logits, sum(float(line.split()[-2]) for line in log if f"{name} model buffer" in line)


@pytest.mark.parametrize(
    ("architecture", "place"),
    [("llama", "partial"), ("gemma3", "partial"), ("qwen35", "partial"), ("mixtral", "experts")],
)
def test_logits_do_not_depend_on_where_the_layers_are(tmp_path, architecture, place):
    path = random_model(tmp_path / "m.gguf", architecture)
    (cpu, none), (split, some), (gpu, whole) = (
        logits_and_gpu_mib(path, p) for p in ("cpu", place, "whole")
    )
    assert 0 == none < some < whole
    assert max(np.abs(cpu - split).max(), np.abs(cpu - gpu).max()) < 0.05 * cpu.std()


@pytest.mark.parametrize("layers", [None, 3])
def test_a_model_goes_to_the_gpu_by_default_and_resumes_from_disk(session, tmp_path, layers):
    model = random_model(tmp_path / "m.gguf", "qwen35", context=2048)
    request = {"max_tokens": 4, "load": {"gpu_layers": layers}}
    cold = session.ask(model, "a" * 700, **request)
    [status] = session.registry.status()
    assert status.shares[0].device == devices.gpus()[0].name
    assert status.shares[0].layers == (layers or LAYERS + 1)
    session.run(session.registry.unload_and_reset())
    warm = session.ask(model, "a" * 700, **request)
    assert warm.done.usage.cached_tokens > 650
    assert warm.message == cold.message


def test_a_scripted_reply_is_the_same_on_the_gpu(session, tmp_path):
    assert session.ask(scripted_model(tmp_path / "m.gguf", "Seven up")).message.text == "Seven up"
    assert session.registry.status()[0].device == devices.gpus()[0].name


def test_an_image_means_the_same_on_the_gpu_and_is_cached(session, tmp_path):
    model = random_model(tmp_path / "m.gguf", "llama", context=2048)
    projector = str(random_projector(tmp_path / "mmproj.gguf"))

    def look(colour, device):
        load = {"mmproj": projector, "device": device}
        reply = session.ask(model, circle(colour), "?", max_tokens=1, logprobs=20, load=load)
        return np.array([logprob for _, logprob in reply.logprobs[0].top]), reply.done.usage

    on_cpu, _ = look("red", "cpu")
    (red, _), (again, usage), (blue, _) = (
        look(colour, devices.gpus()[0].name) for colour in ("red", "red", "blue")
    )
    assert usage.cached_tokens == usage.prompt_tokens - 1
    assert 3 * max(np.abs(red - on_cpu).max(), np.abs(red - again).max()) < np.abs(red - blue).max()


def test_logits_do_not_depend_on_the_cache_of_experts(tmp_path):
    path = random_model(tmp_path / "m.gguf", "mixtral")
    experts = sum(weights_of(read_header(path)).expert_bytes)

    def decode_steps(plan):
        model = Model(path, plan)
        with capture_log() as log:
            context = Context(model, plan)
            context.decode([Feed(0, 0, list(range(10, 110)), 0)])
            rows = [context.decode([Feed(0, at, [at], 1)]).copy() for at in range(100, 130)]
            context.close()
        return np.array(rows), "".join(log)

    plain, _ = decode_steps(plan("experts"))
    cached, log = decode_steps(plan("experts", expert_cache_bytes=3 * experts // 4))
    counts = re.search(r"hits = (\d+), misses = (\d+) \((\d+) on the CPU", log)
    hits, misses, on_cpu = map(int, counts.groups())
    assert hits and 0 < on_cpu < misses
    assert np.abs(plain - cached).max() < 0.05 * plain.std()


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_projector_goes_on_the_gpu_if_there_is_memory_when_it_is_needed(
    tmp_path, monkeypatch, has_memory
):
    load_plan = plan("whole")
    model, reports = Model(random_model(tmp_path / "m.gguf", "llama"), load_plan), []
    projector = LazyProjector(
        str(random_projector(tmp_path / "v.gguf")), model, load_plan, (), reports.append
    )
    if not has_memory:
        monkeypatch.setattr(
            devices, "gpus", lambda _: [Device(load_plan.devices[0], "", "discrete", 9)]
        )
    assert projector.get().tokenize(circle("red").data)
    assert reports[0].share.device == (load_plan.devices[0] if has_memory else "CPU")
    assert ["read on the CPU" in notice.text for notice in projector.take_notices()] == (
        [] if has_memory else [True]
    )
    assert not projector.take_notices()
