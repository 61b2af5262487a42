"""Decoding a body: slices, surrogates and limits."""

import base64
import json
import random

import pytest

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.server.http.body import MAX_STRINGS, SLICE_BYTES, image_from_base64, parse


def test_an_image_of_several_slices_arrives_whole_with_or_without_line_breaks():
    data = random.Random(0).randbytes(2 * SLICE_BYTES + 2)
    for encode in (base64.b64encode, base64.encodebytes):
        assert image_from_base64(encode(data).decode()).data == data


def test_padding_at_the_end_of_a_slice_is_not_taken_for_the_images_end():
    with pytest.raises(InvalidRequest, match="base64"):
        image_from_base64("A" * (SLICE_BYTES - 1) + "=AAAA")


def test_a_lone_surrogate_becomes_a_replacement_character():
    rng = random.Random(0)
    pieces = ["\ud83d", "\ude00", "\\", "ud83d", "\\ude00", '"', "é", "a", "\ud7ff", "\ue000"]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randrange(8)))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse(json.dumps({text: [text]}).encode(), "it") == {expected: [expected]}
    assert parse(rb'"\uD83D\uD83D\uDE00"', "it") == "\ufffd😀"


def test_keys_and_strings_are_limited_but_quotes_in_a_text_are_not():
    at_limit = dict.fromkeys(map(str, range(MAX_STRINGS)))
    assert parse(json.dumps(at_limit).encode(), "it") == at_limit
    with pytest.raises(InvalidRequest, match="300,000 keys and strings"):
        parse(json.dumps([at_limit, "one more"]).encode(), "it")
    quotes = '"' * 3 * MAX_STRINGS
    assert parse(json.dumps(quotes).encode(), "it") == quotes
