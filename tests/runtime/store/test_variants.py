"""Sorting a repository's GGUF files into models, projectors and draft heads."""

import pytest

from fireside.runtime.store.variants import RepoContents


def classify(sizes):
    return RepoContents(sizes, sizes.get)


def models(sizes):
    return [each.paths[0] for each in classify(sizes).variants]


def test_auxiliary_files_are_not_variants():
    others = ["imatrix.gguf", "m-f16.imatrix.gguf", "m.mmproj-Q8_0.gguf", "mtp-m-Q8_0.gguf"]
    model = "m-Q4_K_M-imatrix.gguf"
    assert models(dict.fromkeys([*others, model], 1)) == [model]


@pytest.mark.parametrize(
    ("path", "is_used"),
    [
        ("MTP/m-Q8_0-MTP.gguf", True),
        ("MTP/mtp-m-Q4_0.gguf", True),
        ("mtp-m.gguf", True),
        ("m-Q8_0-MTP.gguf", True),
        ("m-MTP-only-BF16.gguf", True),
        ("m-assistant-Q8_0.gguf", True),
        ("eagle3-m-Q8_0.gguf", True),
        ("dflash-m-Q8_0.gguf", False),
        ("m-DFlash2-Q8_0.gguf", False),
        ("dspark/dspark-m-Q8_0.gguf", False),
        ("m-DSpark-Q8_0.gguf", False),
        ("m-draft-Q8_0.gguf", False),
    ],
)
def test_a_head_is_never_a_model(path, is_used):
    sizes = {"m-Q4_K_M.gguf": 550, path: 290}
    assert models(sizes) == ["m-Q4_K_M.gguf"]
    assert classify(sizes).head("m-Q4_K_M.gguf") == (path if is_used else None)


def test_a_model_with_mtp_in_its_name_is_not_a_head():
    alone = {"m-MTP-Q4_K_M.gguf": 550, "m-Q8_0-MTP.gguf": 830}
    assert models(alone) == list(alone)
    beside = {"m-BF16-MTP.gguf": 1560, "m-Q2_K-MTP.gguf": 430, "m-Q4_K_M.gguf": 530}
    assert models(beside) == list(beside)
    assert classify(beside).head("m-Q4_K_M.gguf") is None


def test_each_model_gets_its_own_head_in_the_nearest_quant():
    heads = [f"mtp-{name}-{quant}.gguf" for name in "ab" for quant in ("BF16", "Q4_0", "Q8_0")]
    contents = classify(dict.fromkeys([*heads, "eagle3-b-Q4_0.gguf", "other/mtp-c-Q4_0.gguf"], 1))
    assert contents.head("Q4_K_M/b-UD-Q4_K_M-00001-of-00002.gguf") == "mtp-b-Q4_0.gguf"
    assert contents.head("a-Q8_0.gguf") == "mtp-a-Q8_0.gguf"
    assert not contents.head("c-Q4_0.gguf").startswith("other/")


@pytest.mark.parametrize("name", ["eagle-3b-Q8_0.gguf", "Beagle-3-Q8_0.gguf", "RedFlash-Q8_0.gguf"])
def test_a_name_that_merely_resembles_a_heads_is_a_model(name):
    assert models({name: 550}) == [name]
