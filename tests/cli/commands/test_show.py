"""`fireside show`."""

import json

from fireside.runtime.placement import speed_cache
from fireside.runtime.placement.speed import DeviceSpeed
from fireside.runtime.store import library
from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.sources import real_template


def test_show_describes_a_stored_model_and_rm_deletes_it(home, tmp_path):
    template = real_template("Qwen-Qwen3-0.6B")
    install(scripted_model(tmp_path / "m.gguf", ["<think>", "a", "</think>"], template), "a/m")
    facts = json.loads(fireside("show", "a/m", "--json").stdout)
    assert (facts["thinks"], facts["tools"], facts["context"]) == (True, "native", 4096)
    assert fireside("show", "a/m", "--print-template").stdout == template
    assert fireside("rm", "a/m").returncode == 0
    assert library.models() == []


def test_show_gives_the_same_details_before_and_after_a_pull(hub, tmp_path):
    template = real_template("Qwen-Qwen3-0.6B")
    data = scripted_model(tmp_path / "m.gguf", ["<think>", "a", "</think>"], template).read_bytes()
    hub.repos["a/m"] = {"m-Q8_0.gguf": data, "m-BF16.gguf": data, "mmproj-F16.gguf": b"eyes"}
    hub.sizes["m-BF16.gguf"] = 10**14
    speed_cache.store("CPU", speed_cache.Measurement(DeviceSpeed(10**9)))
    before = json.loads(fireside("show", "a/m", "--json").stdout)
    assert [row["tokens_per_s"] for row in before["quants"]] == [before["tokens_per_s"], None]
    quants = [(row["name"], row["chosen"], row["fit"] == "no") for row in before.pop("quants")]
    assert quants == [("a/m:Q8_0", True, False), ("a/m:BF16", False, True)]
    assert fireside("show", "a/m", "--print-template").stdout == template
    assert "a/m:BF16" in fireside("show", "a/m").stdout
    assert fireside("show", "a/m:Q2_K").returncode == 1
    assert library.models() == [] and all(byte_range for _, byte_range in hub.downloads())
    fireside("pull", "a/m")
    hub.requests = []
    after = json.loads(fireside("show", "a/m", "--json").stdout)
    differing = {key for key in after if after[key] != before[key]}
    assert differing == {"stored", "source", "modified", "path"} and hub.requests == []


def test_a_gated_repositorys_quants_are_listed(hub):
    hub.repos["a/m"] = {"m-Q8_0.gguf": b"secret"}
    hub.faults = {"HEAD": [(401, {"X-Error-Code": "GatedRepo"})]}
    done = fireside("show", "a/m")
    assert "a/m:Q8_0" in done.stdout and "gated" in done.stderr


def test_offline_it_says_that_the_model_is_not_stored(home, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = fireside("show", "gemma4")
    assert done.returncode == 1 and "is not stored, and HF_HUB_OFFLINE" in done.stderr
