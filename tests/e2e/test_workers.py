"""A model spread over real workers on loopback."""

import json
import os
import signal
import socket
from unittest import mock

import pytest

from fireside.cli.commands import worker as worker_command
from fireside.runtime.core.errors import EngineError
from fireside.runtime.kernels import build
from tests.conftest import fireside
from tests.support.models import install, real_model
from tests.support.scripted import scripted_model
from tests.support.servers import serving
from tests.support.workers import RecordingProxy, Worker

pytestmark = pytest.mark.posix("Windows has no workers")

ASK = ["What is the capital of France?", "-n", 12, "-t", 0, "--ctx", 256, "--no-disk-cache"]
# Without this, a model that fits on this machine stays here.
ALL_LAYERS = ["--gpu-layers", 99]


def layers():
    [model] = json.loads(fireside("ps", "--json").stdout)
    return {share["device"]: share["layers"] for share in model["shares"]}


@pytest.fixture
def endless(home, tmp_path):
    return install(
        scripted_model(tmp_path / "m.gguf", ["on", " and", " and"], context=2**15), "t/m"
    )


def test_two_workers_hold_layers_and_give_one_machines_text(home):
    model = real_model("smollm2:135m")
    # The one machine is a worker too: ggml repacks only local weights, which then round otherwise.
    with Worker() as worker:
        alone = fireside("chat", model, *ASK, "--workers", worker.address, *ALL_LAYERS)
        assert alone.stdout.startswith("The capital of France is Paris."), alone.stderr
        fireside("stop")
    with Worker("--memory", 0.11) as one, Worker("--memory", 0.11) as two:
        both = f"{one.address},{two.address}"
        split = fireside("chat", model, *ASK, "--workers", both, *ALL_LAYERS)
        assert split.stdout == alone.stdout, split.stderr
        held = layers()
        assert held[one.address] > 5 and held[two.address] > 5 and held["CPU"] == 0
        assert one.address in fireside("ps").stdout


@pytest.mark.skipif(not build.supported_instruction_sets(), reason="the kernels are for x86-64")
def test_a_worker_and_the_layers_beside_it_run_our_kernels_if_they_can(home):
    def logprobs(*flags):
        options = ["--ctx", 256, "--threads", 1, "--kv-type", "q8_0", "--no-disk-cache"]
        with serving(real_model("smollm2:135m"), *options, *flags) as server:
            reply = server.chat(ASK[0], max_tokens=1, temperature=0, logprobs=True, top_logprobs=5)
        [token] = reply.json()["choices"][0]["logprobs"]["content"]
        assert token["token"] == "The"
        return token["top_logprobs"]

    # Our kernels give the same bits wherever they run, and ggml's round otherwise.
    local = logprobs("--device", "cpu")
    with Worker() as worker:
        assert "fireside's CPU kernels run" in worker.stderr_text
        # The second time, the output layer comes from the worker's cache.
        for gpu_layers in (99, 15):
            assert logprobs("--workers", worker.address, "--gpu-layers", gpu_layers) == local
    with Worker(env=os.environ | {"FIRESIDE_KERNELS": "off"}) as worker:
        assert "ggml's CPU kernels run: FIRESIDE_KERNELS is off" in worker.stderr_text
        assert logprobs("--workers", worker.address, *ALL_LAYERS) != local


def test_a_second_load_does_not_send_cached_weights(home):
    # ggml caches tensors over 10 MiB. This model has one, the 30 MB output layer.
    model, sent = real_model("smollm2:135m"), []
    with Worker() as worker, RecordingProxy(worker) as meter:
        for _ in range(2):
            meter.sent.clear()
            reply = fireside("chat", model, *ASK, "--workers", meter.address, "--gpu-layers", 1)
            assert "Paris" in reply.stdout, reply.stderr
            fireside("stop")
            sent.append(sum(map(len, meter.sent)))
    assert sent[0] > 30e6 and sent[1] < 3e6


def test_a_worker_that_is_not_needed_is_left_out_unless_named(endless):
    with Worker() as one, Worker() as two:
        both = f"{one.address},{two.address}"
        reply = fireside("chat", endless, "hi", "-n", 2, "--workers", both)
        assert reply.stdout.strip() == "on and" and "no layers went to" in reply.stderr
        assert layers() == {"CPU": 2}
        fireside("chat", endless, "hi", "-n", 2, "--workers", both, *ALL_LAYERS)
        assert sorted(layers().values()) == [0, 2]
        fireside("chat", endless, "hi", "-n", 2, "--workers", both, "--device", both)
        assert layers() == {one.address: 1, two.address: 1, "CPU": 0}


def test_an_unreachable_worker_is_named_at_load(endless):
    with Worker() as worker, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{closed.getsockname()[1]}"
        reply = fireside("chat", endless, "hi", "--workers", f"{worker.address},{absent}")
    assert reply.returncode == 1 and f"worker {absent} does not answer" in reply.stderr


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"], ids=["dies", "hangs"])
def test_a_worker_lost_mid_reply_fails_the_request_and_may_return(endless, fault):
    with Worker() as worker, serving(endless, "--workers", worker.address, *ALL_LAYERS) as server:
        body = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            next(line for line in lines if " and" in line)
            worker.process.send_signal(signal.Signals[fault])
            error = next(line for line in lines if '"error"' in line)
        assert f"worker {worker.address} does not answer" in error
        worker.kill()
        assert worker.address in server.chat().json()["error"]["message"]
        with Worker(port=worker.port):
            assert server.say(max_tokens=2) == "on and"


def test_a_port_in_use_is_a_clear_error(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = fireside("worker", "--port", taken.getsockname()[1])
    assert result.returncode == 1 and "another --port" in result.stderr


def test_a_worker_listens_on_loopback_quietly_and_ends_on_ctrl_c(home):
    with Worker() as worker:
        assert (
            "listening on 127.0.0.1:" in worker.stderr_text and "warning" not in worker.stderr_text
        )
        worker.process.send_signal(signal.SIGINT)
        assert (worker.process.wait(), worker.process.stderr.read()) == (130, "")


def test_a_worker_on_any_other_address_warns(home, capsys):
    # Nothing really listens, and the worker gets no further than its warning.
    listener = mock.Mock(getsockname=lambda: ("0.0.0.0", 50052))
    with (
        mock.patch("socket.create_server", return_value=listener),
        mock.patch("fireside.runtime.install.probe.probe", side_effect=EngineError("stop here")),
        pytest.raises(EngineError),
    ):
        worker_command.worker(host="0.0.0.0")
    assert "not encrypted" in capsys.readouterr().err
