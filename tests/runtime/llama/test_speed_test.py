"""Timing devices, and what a load makes of it. No test depends on a time that it measures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import structs

from bench import shapes
from fireside.runtime.core import hardware
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import DeviceShare
from fireside.runtime.engine.expected_speed import build_monitor
from fireside.runtime.engine.fitting import fit
from fireside.runtime.ipc.messages import Load
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.kernels import build
from fireside.runtime.llama import devices, kernels, speed_test
from fireside.runtime.llama.library import capture_log
from fireside.runtime.models import loader
from fireside.runtime.placement import speed_cache
from fireside.runtime.placement.contention import ContentionMeter
from fireside.runtime.placement.diagnosis import SlowRun
from fireside.runtime.placement.sizes import Device
from fireside.runtime.placement.speed import DeviceSpeed
from fireside.runtime.store.header import read_header
from tests.support.random_models import random_model
from tests.support.shapes import SHAPES
from tests.support.workers import Worker

GB = 10**9
IGPU = Device("Vulkan0", "Intel UHD", "integrated", 8 * GB, 8 * GB)
CARD = Device("CUDA0", "A card", "discrete", 24 * GB, 24 * GB)
CPU_SPEED = DeviceSpeed(10 * GB, 0, 50 * GB)


@pytest.fixture
def quiet(home, monkeypatch):
    monkeypatch.setattr(ContentionMeter, "contended_cpus", lambda _: 0)
    monkeypatch.setattr(speed_test, "IDLE_CHECK_S", 0)


@pytest.fixture
def in_process(quiet, monkeypatch):
    monkeypatch.setattr(speed_test, "_time_in_child", speed_test._measure)


@pytest.fixture
def simulate(in_process, monkeypatch):
    """Give the machine one GPU of some speed. Returns the list of devices that get timed."""
    monkeypatch.setattr(hardware, "free_memory", lambda *_: 64 * GB)
    timed = []

    def machine(gpu, speed):
        def time_device(name, with_prefill):
            timed.append(name or "CPU")
            found = speed if name else CPU_SPEED
            return found if with_prefill else structs.replace(found, prefill_bytes_per_s=0)

        monkeypatch.setattr(devices, "gpus", lambda others=(): [gpu] if gpu else [])
        monkeypatch.setattr(speed_test, "time_device", time_device)
        return timed

    return machine


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(random_model(tmp_path_factory.mktemp("speed") / "m.gguf", "llama"))


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_device_is_timed_on_its_own_memory_and_only_once(in_process, monkeypatch, on_gpu):
    gpu = devices.gpus()[0] if on_gpu else None
    monkeypatch.setattr(speed_test, "WIDE", speed_test.Shape(2, 1024, 1024, 8, 2))
    monkeypatch.setattr(speed_test, "NARROW", speed_test.Shape(8, 256, 256, 8, 2))
    with capture_log() as log:
        speed = speed_test.device_speed(gpu, with_prefill=True)
    assert speed.bytes_per_s > 0 and speed.prefill_bytes_per_s > 0 and speed.layer_s >= 0
    assert f"layer   0 assigned to device {gpu.name if gpu else 'CPU'}" in "".join(log)
    monkeypatch.delattr(speed_test, "time_device")
    assert speed_test.device_speed(gpu) == speed


def start_children_with(code, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


# Keeps the made-up models from running, and the machine's load from counting.
QUICK_CHILD = """
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.model import Model
from fireside.runtime.placement.contention import ContentionMeter
import time
Model.__init__ = Model.close = Context.__init__ = Context.close = lambda *_: None
Context.truncate = ContentionMeter.contended_cpus = lambda *_: 0
Context.decode = lambda *_: time.sleep(0.1)
"""


def test_a_child_does_the_timing(quiet, tmp_path, monkeypatch):
    start_children_with(QUICK_CHILD, tmp_path, monkeypatch)
    monkeypatch.delattr(speed_test, "time_device")
    speed = speed_test.device_speed(with_prefill=True)
    assert speed.prefill_bytes_per_s > 0 and speed_test.cached(None).speed == speed


@pytest.mark.parametrize("fault", ["os._exit(134)", "time.sleep(60)"])
def test_a_timing_that_dies_or_hangs_is_remembered_and_leaves_no_file(
    quiet, tiny, tmp_path, monkeypatch, fault
):
    calls = tmp_path / "calls"
    note = f"print(tempfile.mkdtemp(), file=open({str(calls)!r}, 'a'), flush=True)"
    start_children_with(f"import os, tempfile, time; {note}; {fault}", tmp_path, monkeypatch)
    monkeypatch.setattr(speed_test, "TIMEOUT_S", 3)
    monkeypatch.setattr(devices, "gpus", lambda others=(): [IGPU])
    speed_cache.store("CPU", speed_cache.Measurement(CPU_SPEED, False, speed_test._subject(None)))
    for _ in range(2):
        assert fit(Load("m", tiny, LoadOptions()))[0].devices == ()
    [folder] = calls.read_text().splitlines()
    assert not Path(folder).exists()


def test_set_up_times_even_a_device_that_has_failed(simulate):
    timed = simulate(CARD, DeviceSpeed(GB))
    speed_cache.postpone("CUDA0", 600)
    speed_test.main([])
    assert timed == ["CPU", "CUDA0"]


def test_the_two_models_give_the_bandwidth_and_the_cost_of_a_layer(monkeypatch, tmp_path):
    both = [speed_test.Shape(8, 256, 256, 8, 2), speed_test.Shape(2, 1024, 1024, 8, 2)]
    monkeypatch.setattr(speed_test, "NARROW", both[0])
    monkeypatch.setattr(speed_test, "WIDE", both[1])
    seconds = [
        speed_test._write_model(tmp_path / "m", shape) / GB + (shape.num_layers + 1) * 1e-4
        for shape in both
    ]
    monkeypatch.setattr(speed_test, "_step_seconds", lambda *_: seconds)
    speed = speed_test.time_device("", with_prefill=False)
    assert structs.astuple(speed) == pytest.approx((GB, 1e-4, 0))


def test_a_slower_integrated_gpu_is_left_out(simulate, tiny):
    timed = simulate(IGPU, DeviceSpeed(6 * GB, 0, 40 * GB))
    for _ in range(2):
        plan, [notice] = fit(Load("m", tiny, LoadOptions()))
        assert plan.devices == () and "--device Vulkan0 overrides" in notice.text
    assert timed == ["CPU", "Vulkan0"]


# A worker's device stands in for an integrated GPU. It is timed for real, and then made to lose.
ON_A_WORKER = """
import pathlib, sys
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.engine.fitting import fit
from fireside.runtime.ipc.messages import Load
from fireside.runtime.llama import devices, library, model, speed_test
from fireside.runtime.placement.sizes import Device
from fireside.runtime.placement.speed import DeviceSpeed
from fireside.runtime.workers import rpc_client
path, worker = sys.argv[1:]
[name] = devices.connect_worker(worker, rpc_client.fetch_offers([worker], None)[worker], None)
devices.gpus = lambda others=(): [Device(name, "", "integrated", 10**10, 10**10)]
speed_test.NARROW = speed_test.Shape(8, 256, 256, 8, 2)
speed_test.WIDE = speed_test.Shape(2, 1024, 1024, 8, 2)
time_device = speed_test.time_device
def lose(device, with_prefill):
    with library.capture_log() as log:
        speed = time_device(device, with_prefill)
    print([line for line in log if "model buffer size" in line])
    return DeviceSpeed(1, 0, 1) if device else speed
speed_test.time_device = lose
speed_test._time_in_child = speed_test._measure
speed_test.ContentionMeter.contended_cpus = lambda _: 0
plan, _ = fit(Load("m", path, LoadOptions(ctx=256)))
with library.capture_log() as log:
    model.Model(pathlib.Path(path), plan)
print([line for line in log if "model buffer size" in line])
"""


@pytest.mark.skipif(not devices.has_rpc(), reason="the engine was built without workers")
def test_our_kernels_are_timed_and_run_beside_a_real_device_that_lost(home, tmp_path):
    path = shapes.hybrid(4, 1003).write(tmp_path / "m.gguf")
    with Worker() as worker:
        command = [sys.executable, "-c", ON_A_WORKER, path, worker.address]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cpu_timing, device_timing, load = done.stdout.splitlines()
    assert "RPC0" in device_timing and "RPC0" not in cpu_timing + load
    if kernels.plug_in().instructions:
        assert "CPU_FIRESIDE" in cpu_timing and "CPU_FIRESIDE" in load


def test_a_faster_integrated_gpu_is_used_until_another_takes_its_place(simulate, tiny):
    simulate(IGPU, DeviceSpeed(10 * GB, 0, 200 * GB))
    assert fit(Load("m", tiny, LoadOptions()))[0].devices == ("Vulkan0",)
    simulate(structs.replace(IGPU, description="Another"), DeviceSpeed(GB, 0, GB))
    assert fit(Load("m", tiny, LoadOptions()))[0].devices == ()


@pytest.mark.parametrize(
    ("gpu", "options"),
    [
        (IGPU, LoadOptions(device="vulkan0")),
        (IGPU, LoadOptions(gpu_layers=1)),
        (structs.replace(IGPU, name="MTL0"), LoadOptions()),
        (CARD, LoadOptions()),
    ],
)
def test_a_named_or_apple_or_discrete_gpu_is_used_without_a_timing(simulate, tiny, gpu, options):
    timed = simulate(gpu, DeviceSpeed(1, 0, 1))
    assert fit(Load("m", tiny, options))[0].devices == (gpu.name,) and timed == []


@pytest.mark.parametrize("cause", ["busy before", "busy meanwhile", "zig"])
def test_an_integrated_gpu_wins_only_a_fair_timing(simulate, tiny, monkeypatch, cause):
    timed = simulate(IGPU, DeviceSpeed(10 * GB, 0, 200 * GB))
    contended = {"busy before": lambda _: 1, "busy meanwhile": lambda _: len(timed)}
    monkeypatch.setattr(ContentionMeter, "contended_cpus", contended.get(cause, lambda _: 0))
    monkeypatch.setattr(build, "is_zig_running", lambda: cause == "zig")
    assert fit(Load("m", tiny, LoadOptions()))[0].devices == ()
    assert timed == (["CPU"] if cause == "busy meanwhile" else []) and not speed_cache.read()


@pytest.mark.parametrize("gpu", [IGPU, CARD])
def test_new_kernels_are_worth_a_reload_on_a_gpu_that_competes(simulate, tiny, gpu):
    simulate(gpu, DeviceSpeed(10 * GB, 0, 200 * GB))
    speed_test.device_speed(gpu)
    plan, _ = fit(Load("m", tiny, LoadOptions()))
    assert plan.devices and loader._gains_from_kernels(plan) == (gpu == IGPU)


def test_nothing_is_timed_beside_a_model_that_is_in_use(simulate, header):
    timed, shares = simulate(CARD, DeviceSpeed(200 * GB)), (DeviceShare("CPU", 1, 1),)
    assert monitor(header, "CUDA0", others=shares) is None and timed == []
    assert monitor(header, "CUDA0", others=shares, idle=shares)


@pytest.mark.parametrize("usable_bytes", [0, 8 * GB])
def test_a_gpu_that_others_have_filled_is_not_timed(simulate, usable_bytes):
    timed = simulate(CARD, DeviceSpeed(1))
    assert speed_test.device_speed(structs.replace(CARD, usable_bytes=usable_bytes)) is None
    assert timed == []


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    """A token reads 2 GB of it, which takes the simulated CPU 0.2 s."""
    return read_header(SHAPES["llama3.2:3b"](tmp_path_factory.mktemp("shape"))[0])


def monitor(header, place="CPU", paged=False, others=(), idle=(), **options):
    shares = (DeviceShare("CPU", header.num_layers + 1, 0),)
    if place != "CPU":
        shares = (DeviceShare(place, header.num_layers + 1, 0), DeviceShare("CPU", 0, 0))
    plan = Plan(1, 1, 1, hardware.num_cores(), shares=shares, paged=paged)
    plan = structs.replace(plan, devices=tuple(share.device for share in shares[:-1]))
    load = Load("m", "m.gguf", LoadOptions(**options), others=others, idle=idle)
    return build_monitor(load, header, plan)


def advice(monitor, step_s):
    slowdown = monitor._diagnose(SlowRun(step_s))
    return slowdown and slowdown.text


def test_tiny_models_workers_and_paged_models_are_not_watched(simulate, header, tiny):
    timed = simulate(None, None)
    assert monitor(read_header(Path(tiny))) is None
    assert monitor(header, "127.0.0.1:1") is None
    assert monitor(header, paged=True) is None and timed == []
    assert monitor(header)


def test_flags_that_leave_out_a_free_gpu_are_named_once_its_speed_is_known(simulate, header):
    timed = simulate(CARD, DeviceSpeed(200 * GB))
    speed_cache.store("RAM", speed_cache.Measurement(CPU_SPEED))
    assert advice(monitor(header, gpu_layers=0), 0.2) is None and timed == []
    assert advice(monitor(header, "CUDA0"), 0.2) is None and timed == ["CUDA0"]
    text = advice(monitor(header, gpu_layers=0), 0.2)
    assert "allows about 100" in text and "leave out --gpu-layers," in text
    assert "leave out --device," in advice(monitor(header, device="cpu"), 0.2)
    simulate(structs.replace(CARD, usable_bytes=0), DeviceSpeed(200 * GB))
    assert advice(monitor(header, gpu_layers=0), 0.2) is None
    assert "CUDA0 is full" in advice(monitor(header, "CUDA0"), 0.2)


@pytest.mark.parametrize(
    ("setting", "status", "lacks_avx2", "words"),
    [
        ("off", build.KernelStatus(""), False, "FIRESIDE_KERNELS is off"),
        ("", build.KernelStatus(""), False, "Run `fireside setup`"),
        ("", build.KernelStatus("", hint="the load said this"), False, None),
        ("", build.KernelStatus("", hint="the load said this"), True, "setup --compile"),
        ("", build.KernelStatus("avx2"), True, None),
    ],
)
def test_slow_kernels_are_named_unless_the_load_did_so(
    simulate, header, monkeypatch, setting, status, lacks_avx2, words
):
    simulate(None, None)
    monkeypatch.setenv("FIRESIDE_KERNELS", setting)
    monkeypatch.setattr(build, "supported_instruction_sets", lambda: ["avx2"])
    monkeypatch.setattr(kernels, "plug_in", lambda: status)
    monkeypatch.setattr(speed_test, "lacks_avx2", lambda: lacks_avx2)
    speed_cache.store("RAM", speed_cache.Measurement(DeviceSpeed(40 * GB)))
    text = advice(monitor(header), 0.2)
    assert words in text if words else text is None
    assert advice(monitor(header), 0.07) is None
