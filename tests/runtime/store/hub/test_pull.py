"""`fireside pull` against a loopback hub, with the faults that real pulls meet."""

import hashlib
import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import download, library
from tests.conftest import FIRESIDE, fireside
from tests.support.hub import COMMIT, Hub
from tests.support.processes import SIGNALLABLE, limit_file_size
from tests.support.scripted import scripted_model

DATA = random.Random(1).randbytes(1_000_000)
FILE = "m-Q4_K_M.gguf"


@pytest.fixture
def hub(hub):
    hub.repos["a/m"] = {FILE: DATA}
    return hub


def pull(name="a/m", **options):
    done = fireside("pull", name, **options)
    assert "Traceback" not in done.stderr
    return done


def start_pull():
    return subprocess.Popen(
        [FIRESIDE, "pull", "a/m"], stderr=subprocess.PIPE, text=True, **SIGNALLABLE
    )


def stored():
    return library.find("a/m").path.read_bytes()


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_dropped_download_resumes_in_a_new_process(hub, ignores_range):
    hub.stop_at, hub.ignores_range = 600_000, ignores_range
    with start_pull() as first:
        assert any("connection to the hub failed" in line for line in first.stderr)
        first.kill()
    assert library.models() == []
    hub.stop_at, hub.requests = None, []
    assert pull().returncode == 0
    assert hub.downloads() == [(FILE, "bytes=600000-")]
    assert stored() == DATA


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_file_too_large_for_one_response_comes_in_ranges(
    hub, pull_here, monkeypatch, ignores_range
):
    monkeypatch.setattr(download, "MAX_RANGE_BYTES", 400_000)
    hub.ignores_range = ignores_range
    pull_here()
    ranges = ["bytes=0-399999", "bytes=400000-799999", "bytes=800000-"]
    assert [byte_range for _, byte_range in hub.downloads()] == ranges[: 1 if ignores_range else 3]
    assert stored() == DATA


def test_a_name_that_changes_only_in_case_survives_a_case_insensitive_disk(
    hub, pull_here, monkeypatch
):
    def unlink_in_any_case(path, missing_ok=False):
        for each in [
            each for each in path.parent.iterdir() if each.name.lower() == path.name.lower()
        ]:
            os.remove(each)  # noqa: PTH107

    pull_here()
    hub.repos["a/m"] = {FILE.lower(): b"new"}
    monkeypatch.setattr(Path, "unlink", unlink_in_any_case)
    assert pull_here().path.read_bytes() == b"new"


def test_a_file_that_fails_its_checksum_is_never_listed(hub):
    hub.checksums[FILE] = "0" * 64
    assert "checksum" in pull().stderr
    assert library.models() == []


def test_shards_and_a_projector_make_one_model(hub):
    parts = {f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf": bytes([n]) * 10 for n in (1, 2)}
    hub.repos["a/m"] = parts | {"mmproj-F32.gguf": b"32", "mmproj-F16.gguf": b"16"}
    assert "chose Q4_K_M" in pull().stderr
    (row,) = json.loads(fireside("list", "--json").stdout)
    assert (row["name"], row["size"], row["quant"]) == ("a/m", 22, "Q4_K_M")
    assert library.find("A/M:q4_k_m").projector.read_bytes() == b"16"


def test_pulling_again_fetches_only_what_changed(hub):
    hub.repos["a/m"]["mmproj-F16.gguf"] = b"old"
    pull()
    assert "up to date" in pull().stderr
    hub.repos["a/m"]["mmproj-F16.gguf"], hub.requests = b"new", []
    pull()
    assert hub.downloads() == [("mmproj-F16.gguf", None)]
    assert library.find("a/m").projector.read_bytes() == b"new"


def test_a_file_larger_than_the_disk_is_refused_at_the_start(hub):
    hub.sizes[FILE] = 10**15
    assert "needs 1,000,000.0 GB of disk space, and" in pull("a/m:Q4_K_M").stderr
    assert hub.downloads() == []


def test_a_write_that_fails_halfway_leaves_a_part_that_rm_removes(hub, home):
    assert "fireside rm a/m" in pull(preexec_fn=limit_file_size(500_000)).stderr
    assert "500 kB" in fireside("rm", "a/m").stderr
    assert list(home.rglob("*.part")) == []


def test_a_home_that_cannot_be_written_is_named(hub, home):
    (home / "models").write_text("in the way")
    assert f"cannot write to {home}" in pull().stderr


@pytest.mark.parametrize(
    ("status", "headers", "token", "words"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "", "set HF_TOKEN"),
        (403, {"X-Error-Code": "GatedRepo"}, "hf_secret", "accept its terms"),
        (403, {"X-Error-Message": "It is awaiting a review."}, "hf_secret", "awaiting a review"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "", "another repo"),
        (402, {"X-Error-Code": "EgressLimitReached"}, "hf_secret", "allowance"),
        (429, {"RateLimit": '"api";r=0;t=955'}, "hf_secret", "in 955 s"),
    ],
)
def test_each_refusal_has_its_own_next_step(hub, monkeypatch, status, headers, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.refusal = (status, headers)
    done = pull()
    assert done.returncode == 1
    assert words in done.stderr
    assert "hf_secret" not in done.stderr


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("all_proxy", "socks5://127.0.0.1:{port}", "pip install socksio"),
        ("all_proxy", "http://me:secret@127.0.0.1:port", "address that cannot be read"),
        ("HF_TOKEN", "hf_secret\fx", "character that no token has"),
        ("HF_ENDPOINT", "127.0.0.1:{port}", "HF_ENDPOINT is not a URL"),
    ],
)
def test_a_wrong_setting_is_named(hub, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value.format(port=hub.server_port))
    failure = pull().stderr
    assert words in failure and "secret" not in failure


def test_the_hub_is_asked_about_the_model_alone(hub):
    pull()
    assert all("/a/m" in target for _, target, _ in hub.requests)


def test_the_token_does_not_follow_a_redirect_to_another_host(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with Hub() as hub.storage:
        hub.storage.repos = hub.repos
        pull()
    assert stored() == DATA
    assert hub.requests[-1][2]["Authorization"] == "Bearer hf_secret"
    assert [headers["Authorization"] for _, _, headers in hub.storage.requests] == [None]


def test_proxy_variables_are_obeyed_and_a_dead_proxy_is_named(hub, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    with Hub() as proxy:
        proxy.repos = hub.repos
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:secret@"))
        assert pull().returncode == 0
    assert (hub.requests, proxy.downloads()) == ([], [(FILE, None)])
    failure = pull().stderr
    assert "through the proxy" in failure
    assert "secret" not in failure
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert "up to date" in pull().stderr


def test_chat_pulls_a_missing_model_and_then_needs_no_hub(hub, tmp_path, monkeypatch):
    hub.repos["a/m"] = {FILE: scripted_model(tmp_path / "m.gguf", "Seven").read_bytes()}
    assert fireside("chat", "a/m", "hi").stdout.strip() == "Seven"
    hub.requests = []
    assert fireside("chat", "a/m", "hi").stdout.strip() == "Seven"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in fireside("chat", "a/other", "hi").stderr
    assert hub.requests == []


def test_names_that_leave_the_store_are_refused(hub, tmp_path):
    hub.repos["a/m"] = {"../x.gguf": DATA}
    assert pull().returncode == 1 and hub.downloads() == []
    assert [fireside(command, "../x").returncode for command in ("pull", "rm")] == [2, 2]
    assert list(tmp_path.rglob("x*")) == []


def test_a_second_pull_waits_and_takes_over_when_the_first_is_killed(hub, home):
    hub.stop_at, hub.drops = 600_000, False
    with start_pull() as first:
        hub.stopped.wait()
        while not any(part.stat().st_size for part in home.rglob("*.part")):
            time.sleep(0.01)
        with start_pull() as second:
            assert any("waiting for another pull" in line for line in second.stderr)
            assert library.models() == []
            hub.stop_at = None
            first.kill()
            assert "resuming" in second.stderr.read()
    assert stored() == DATA


def test_after_a_failed_checksum_the_next_pull_starts_afresh(hub, pull_here):
    hub.checksums[FILE] = hashlib.sha256(DATA).hexdigest()
    hub.repos["a/m"][FILE] = DATA[::-1]
    with pytest.raises(FiresideError, match="checksum"):
        pull_here()
    hub.repos["a/m"][FILE] = DATA
    assert pull_here().path.read_bytes() == DATA


def test_a_mirror_that_has_checksums_only_by_branch_is_still_checked(hub, pull_here):
    hub.opaque = [COMMIT, "main"]
    with pytest.raises(FiresideError, match="no size and checksum"):
        pull_here()
    hub.opaque, hub.checksums[FILE] = [COMMIT], "0" * 64
    with pytest.raises(FiresideError, match="checksum"):
        pull_here()
    hub.checksums = {}
    assert pull_here().path.read_bytes() == DATA
    assert not [path for method, path, _ in hub.requests if method == "GET" and "/main/" in path]


def test_a_mirror_that_lists_no_sizes_is_asked_once_about_a_file(hub, pull_here):
    hub.lists_sizes, hub.opaque = False, [COMMIT]
    assert pull_here().path.read_bytes() == DATA
    head_requests = [path for method, path, _ in hub.requests if method == "HEAD"]
    assert head_requests == [f"/a/m/resolve/{revision}/{FILE}" for revision in (COMMIT, "main")]


def test_pulling_again_repairs_a_file_that_was_cut_short(pull_here):
    pull_here().path.write_bytes(DATA[:10])
    assert pull_here().path.read_bytes() == DATA


def test_an_update_that_is_cut_short_lists_no_mix_of_old_and_new(hub, pull_here, monkeypatch):
    def keep_one(made, target):
        made.replace(target)
        raise KeyboardInterrupt

    parts = [f"m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.repos["a/m"] = {part: b"old" + part.encode() for part in parts}
    pull_here()
    hub.repos["a/m"] = {part: b"new" + part.encode() for part in parts}
    monkeypatch.setattr("fireside.runtime.store.hub.pull._move_into_place", keep_one)
    with pytest.raises(KeyboardInterrupt):
        pull_here()
    assert library.models() == []


def test_an_update_deletes_the_files_that_the_repository_has_dropped(hub, pull_here):
    hub.repos["a/m"]["mmproj-F16.gguf"] = b"old"
    projector = pull_here().projector
    del hub.repos["a/m"]["mmproj-F16.gguf"]
    hub.repos["a/m"][FILE] = b"new"
    assert pull_here().projector is None and not projector.exists()


def test_pulling_again_keeps_the_quant_though_a_better_one_was_published(hub, pull_here):
    pull_here()
    hub.repos["a/m"]["m-Q8_0.gguf"] = b"better"
    assert pull_here().quant == "Q4_K_M" and len(library.models()) == 1
