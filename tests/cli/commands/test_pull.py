"""`fireside pull --dry-run` and `--all`."""

import pytest

from fireside.runtime.store import library, manifest
from tests.conftest import fireside
from tests.support.scripted import scripted_model


@pytest.fixture
def data(tmp_path):
    return scripted_model(tmp_path / "m.gguf", "hi").read_bytes()


def test_a_dry_run_stores_nothing_and_predicts_the_pull(hub, home, data):
    hub.repos["a/m"] = {"m-Q4_K_M.gguf": data, "m-Q8_0.gguf": data, "mmproj-F16.gguf": b"eyes"}
    output = fireside("pull", "a/m", "--dry-run").stdout
    (marked,) = [line for line in output.splitlines() if "<-" in line]
    assert "a/m:Q4_K_M" in output and "would download mmproj-F16.gguf" in output
    written = [path for path in home.rglob("*") if path.is_file() and path.parent.name != "speed"]
    assert written == [home / "config.toml"]
    assert all(byte_range for _, byte_range in hub.downloads())
    fireside("pull", "a/m")
    assert library.find("a/m").quant == marked.split()[0]
    assert "a/m is up to date" in fireside("pull", "a/m", "--dry-run").stdout


@pytest.mark.parametrize(("name", "words"), [("a/m", "too large"), ("a/m:Q2_K", "of disk space")])
def test_a_dry_run_fails_as_the_pull_would_after_listing_the_quants(hub, data, name, words):
    hub.repos["a/m"], hub.sizes["m-Q2_K.gguf"] = {"m-Q2_K.gguf": data}, 10**15
    done = fireside("pull", name, "--dry-run")
    assert done.returncode == 1 and words in done.stderr and "a/m:Q2_K" in done.stdout


def test_all_updates_each_quant_though_another_model_fails(hub):
    def publish(version):
        files = {f"m-{quant}.gguf": version + quant.encode() for quant in ("Q4_0", "Q8_0")}
        hub.repos = dict.fromkeys(["a/gone", "a/m"], files)

    publish(b"old ")
    for name in ("a/gone", "a/m", "a/m:Q4_0"):
        fireside("pull", name)
    publish(b"new ")
    del hub.repos["a/gone"]
    assert fireside("pull", "--all", "--dry-run").stdout.count("would download") == 2
    done = fireside("pull", "--all")
    assert done.returncode == 1 and "1 of 3 were not updated: a/gone" in done.stderr
    stored = {model.name: model.path.read_bytes() for model in library.models()}
    assert stored == {"a/gone": b"old Q8_0", "a/m": b"new Q8_0", "a/m:Q4_0": b"new Q4_0"}


def test_all_reaches_a_model_whose_repository_has_since_got_a_short_name(hub):
    repo = "nomic-ai/nomic-embed-text-v1.5-GGUF"
    hub.repos[repo] = {"m-Q8_0.gguf": b"8", "m-Q4_0.gguf": b"4"}
    for quant, name in {"Q8_0": repo, "Q4_0": f"{repo}:Q4_0"}.items():
        folder = manifest.folder_for(repo, quant)
        folder.mkdir(parents=True)
        files = [manifest.File(f"m-{quant}.gguf", 0, "")]
        manifest.write(folder, manifest.Manifest(name, repo, quant, files))
    assert fireside("pull", "--all").returncode == 0
    assert {model.path.read_bytes() for model in library.models()} == {b"8", b"4"}


def test_a_quant_that_the_repository_dropped_stays_and_is_mentioned(hub):
    hub.repos["a/m"] = {"m-Q4_K_M.gguf": b"old"}
    fireside("pull", "a/m")
    hub.repos["a/m"] = {"m-Q4_0.gguf": b"new"}
    assert "`fireside rm a/m/m-Q4_K_M.gguf`" in fireside("pull", "--all").stderr
    assert fireside("rm", "a/m/m-Q4_K_M.gguf").returncode == 0
    assert [model.quant for model in library.models()] == ["Q4_0"]


def test_pull_needs_exactly_one_of_a_model_and_all(home):
    assert [fireside("pull", *args).returncode for args in ([], ["a/m", "--all"])] == [2, 2]
