"""A short name whose GGUF repository the hub refuses, and whose safetensors it serves."""

import json

import pytest

from fireside.runtime.store import catalogue, library, manifest
from tests.conftest import fireside
from tests.runtime.store.convert.repositories import tiny_repository

ENTRY = catalogue.entries()["smollm3"]
PUBLISHED = {"m-Q4_K_M.gguf": b"published"}


@pytest.fixture
def hub(hub):
    hub.repos[ENTRY.original] = tiny_repository({"model_type": "smollm3"})
    return hub


def was_requested(hub, repo):
    return any(f"/{repo}/" in target or f"/{repo}?" in target for _, target, _ in hub.requests)


def test_the_published_file_is_taken_where_the_hub_serves_it(hub):
    hub.repos[ENTRY.repo] = PUBLISHED
    assert fireside("pull", "smollm3").returncode == 0
    assert library.find("smollm3").path.read_bytes() == b"published"
    assert not was_requested(hub, ENTRY.original)


@pytest.mark.parametrize(
    ("stage", "status"), [("listing", 401), ("listing", 403), ("listing", 404), ("HEAD", 403)]
)
def test_a_refusal_is_reported_and_the_safetensors_are_converted(hub, stage, status):
    hub.repos[ENTRY.repo] = PUBLISHED
    hub.faults[stage] = [(status, {})]
    output = fireside("pull", "smollm3").stderr.splitlines()[0]
    assert ENTRY.repo in output and f"makers' weights instead, from {ENTRY.original}" in output
    assert library.find("smollm3").is_from(ENTRY.original)


def test_a_transient_failure_does_not_start_a_conversion(hub):
    hub.faults["listing"] = [(429, {"Retry-After": 3600})]
    assert "limiting your requests" in fireside("pull", "smollm3").stderr
    assert not was_requested(hub, ENTRY.original)


@pytest.mark.parametrize("name", [f"{ENTRY.repo}/m-Q4_K_M.gguf", f"{ENTRY.repo}/tree/old"])
def test_a_named_file_or_revision_has_no_fallback(hub, name):
    assert fireside("pull", name).returncode == 1
    assert not was_requested(hub, ENTRY.original)


@pytest.mark.parametrize("pulled", ["smollm3", "smollm3:Q8_0", ENTRY.original])
def test_the_short_name_finds_updates_and_removes_the_converted_model(hub, pulled):
    assert fireside("pull", pulled).returncode == 0
    assert [model.name for model in library.models()] == [pulled]
    assert json.loads(fireside("show", "smollm3:3b", "--json").stdout)["stored"]
    hub.repos[ENTRY.repo] = PUBLISHED
    for name in ("smollm3", "--all"):
        assert fireside("pull", name).stderr == f"{pulled} is up to date\n"
    assert fireside("rm", "smollm3").returncode == 0
    assert library.models() == []


def test_a_downloaded_model_is_not_converted_when_its_update_is_refused(hub):
    hub.repos[ENTRY.repo] = PUBLISHED
    assert fireside("pull", "smollm3").returncode == 0
    del hub.repos[ENTRY.repo]
    assert fireside("pull", "smollm3").returncode == 1
    assert not was_requested(hub, ENTRY.original)


def test_a_dry_run_reports_the_conversion(hub):
    done = fireside("pull", "smollm3:Q4_K_M", "--dry-run")
    assert ENTRY.original in done.stderr
    assert "would convert" in done.stdout and "smollm3:Q4_K_M would need" in done.stdout
    assert not manifest.root().exists()


def test_the_short_name_removes_an_unfinished_conversion(hub):
    hub.checksums["model.safetensors"] = "0" * 64
    assert fireside("pull", "smollm3").returncode == 1
    folder = manifest.folder_for(ENTRY.original, "Q8_0")
    assert folder.exists()
    assert fireside("rm", "smollm3").returncode == 0
    assert not folder.exists()


def test_chat_converts_a_missing_model_and_runs_it(hub):
    tokens = {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "Ċ": 2}, "merges": ["a b"]}}
    files = tiny_repository({"model_type": "smollm3", "max_position_embeddings": 512}, tokens)
    hub.repos[ENTRY.original] = files | {"chat_template.jinja": b"{{ messages[-1].content }}"}
    done = fireside("chat", "smollm3:Q4_K_M", "aa", "--max-tokens", 2)
    assert done.returncode == 0 and "pulled smollm3:Q4_K_M" in done.stderr, done.stderr
