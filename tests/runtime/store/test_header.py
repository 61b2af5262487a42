"""The GGUF header reader, on whole, split and damaged files."""

import random

import gguf
import numpy as np
import pytest

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import quants
from fireside.runtime.store.header import read_header


def write(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_context_length(512)
    writer.add_token_list(["a", "bc"])
    writer.add_file_type(15)
    for name in "xy":
        writer.add_tensor(name, np.zeros((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_shards_are_read_as_one_and_a_missing_part_is_named(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    header = read_header(first)
    assert (header.context_length, header.quant, header.tensor_bytes) == (
        512,
        "Q4_K_M",
        {"x": 256, "y": 256},
    )
    second.unlink()
    with pytest.raises(FiresideError, match=second.name):
        read_header(first)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = write(tmp_path / "m.gguf")
    data = path.read_bytes()
    for length in range(4, len(data), 3):
        path.write_bytes(data[:length])
        with pytest.raises(FiresideError, match="is truncated"):
            read_header(path)


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"\xef\xbb\xbf\n<!DOCTYPE html>", "web page"), (b"", "is empty"), (b"PK", "not a GGUF")],
)
def test_a_file_of_another_kind_is_identified(tmp_path, data, words):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(FiresideError, match=words) as failure:
        read_header(tmp_path / "m.gguf")
    assert str(tmp_path) in failure.value.private
    assert str(tmp_path) not in failure.value.cause + failure.value.hint


def test_random_damage_gives_a_header_or_our_error(tmp_path):
    path, rng, refused = write(tmp_path / "m.gguf"), random.Random(0), 0
    whole = path.read_bytes()
    for _ in range(2000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(300)] = rng.choice([0, 1, 8, 9, 127, 255])
        path.write_bytes(data)
        try:
            read_header(path, arrays=rng.choice([[], ["tokenizer.ggml.tokens"]]))
        except FiresideError:
            refused += 1
    assert 0 < refused < 2000


def test_block_sizes_agree_with_the_gguf_package():
    # Q8_1 only ever holds activations, and the package's size for it is out of date.
    theirs = {k: v for k, v in gguf.GGML_QUANT_SIZES.items() if k.name != "Q8_1"}
    assert theirs.items() <= quants.BLOCK_SIZES.items()
