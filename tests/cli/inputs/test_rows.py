"""Rows from plain lines and from JSON."""

import json
import random
import tracemalloc

import pytest

from fireside.cli.inputs import json_rows, row, source
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.cli.terminal.output import to_json
from fireside.runtime.core.errors import InvalidRequest


def read(tmp_path, data, name="rows", **dialect):
    (tmp_path / name).write_bytes(data)
    return list(Rows(tmp_path / name, Dialect(**dialect), "prompt", []))


@pytest.mark.parametrize("lines", [["één", "  {two} ", "3\u2028"], ['{"prompt": "a"}', "b", "{}"]])
def test_rows_are_the_same_however_the_file_is_saved(tmp_path, lines):
    clean = read(tmp_path, "\n".join(lines).encode())
    assert len(clean) == 3
    rng = random.Random(1)
    for _ in range(50):
        end = rng.choice(["\n", "\r\n", "\r"])
        gaps = ["", end, f" \t{end}", "\ufeff"]
        text = "".join(rng.choice(gaps) + line + end for line in lines)
        assert read(tmp_path, text.encode(rng.choice(["utf-8", "utf-16"]))) == clean


def test_a_plain_line_keeps_its_spaces(tmp_path):
    assert read(tmp_path, b"    return x \r\n") == [Row(1, {"prompt": "    return x "})]


def test_a_code_page_is_found_though_the_first_accent_comes_late(tmp_path):
    found = read(tmp_path, b"plain\n" * 30_000 + "El niño comió".encode("cp1252"))
    assert found[-1].fields == {"prompt": "El niño comió"}


def test_an_explicit_encoding_wins_and_invalid_bytes_fail_their_row(tmp_path):
    [found] = read(tmp_path, "Děkuji".encode("cp1250"), encoding="latin1")
    assert found.fields == {"prompt": "Dìkuji"}
    good, bad = read(tmp_path, "déjà vu\n".encode() + b"caf\xe9\n")
    assert good.fields == {"prompt": "déjà vu"} and "--encoding" in bad.problem


def test_utf_16_with_no_byte_order_mark_must_be_named_with_its_order(tmp_path):
    data = "Hi".encode("utf-16-le")
    with pytest.raises(InvalidRequest, match="no byte-order mark"):
        read(tmp_path, data, encoding="utf-16")
    assert read(tmp_path, data, encoding="utf-16-le") == [Row(1, {"prompt": "Hi"})]


def test_json_numbers_and_keys_round_trip(tmp_path):
    line = '{"n":19.90,"N":[1e999,0.12345678901234567890,123456789012345678901234567890],"x":1.5}'
    (tmp_path / "a").write_text(line)
    rows = Rows(tmp_path / "a", Dialect("jsonl"), "prompt", [])
    assert rows.columns == ["n", "N", "x"]
    assert [to_json(each.fields) for each in rows] == [line]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"a": 1, "a": 2}', "the key 'a' twice"),
        (b'{"a": [{"b": 1, "b": 2}]}', "the key 'b' twice"),
        (b'{"a": NaN}', "JSON has no NaN"),
        (rb'{"a": "\ud83d"}', "half of a character"),
    ],
)
def test_json_that_cannot_round_trip_fails_its_row(tmp_path, line, problem):
    for first in b"{}", b'{"a": 0}':
        good, bad = read(tmp_path, first + b"\n" + line)
        assert not good.problem and problem in bad.problem


def test_an_array_of_strings_needs_no_suffix(tmp_path):
    assert [each.fields["prompt"] for each in read(tmp_path, b'["a", "b"]')] == ["a", "b"]


def test_only_a_file_of_json_refuses_plain_lines(tmp_path):
    assert read(tmp_path, b"{name} is\n[1]") == [
        Row(1, {"prompt": "{name} is"}),
        Row(2, {"prompt": "[1]"}),
    ]
    assert "not a whole JSON object" in read(tmp_path, b"hi", "rows.JSONL")[0].problem
    assert "not a whole JSON object" in read(tmp_path, b'{ "prompt": "a" }\nhi')[1].problem
    assert "not a whole JSON object" in read(tmp_path, b'{"a":' + b"[" * 10**5)[0].problem


def test_any_file_can_be_read_as_lines(tmp_path):
    found = read(tmp_path, b'a,b\n{"prompt": "c"}', "t.csv", format="lines")
    assert [each.fields["prompt"] for each in found] == ["a,b", '{"prompt": "c"}']


def test_json_gives_the_same_rows_for_any_indentation_and_chunk_size(tmp_path, monkeypatch):
    rng = random.Random(3)
    for _ in range(100):
        values = [1.5, -7, None, 'a"],\n{', "é\\", [{"x": []}], True]
        items = [{"n": n, "v": rng.choice(values)} for n in range(rng.randint(1, 6))]
        indent = rng.choice([None, 2])
        whole = json.dumps(items, indent=indent)
        apart = "\n".join(json.dumps(item, indent=indent) for item in items)
        monkeypatch.setattr(json_rows, "CHUNK_CHARACTERS", rng.randint(1, 30))
        found = read(tmp_path, rng.choice([whole, apart]).encode(), rng.choice(["a.json", "a"]))
        assert [each.fields for each in found] == items


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_an_array_keeps_its_numbers_digits_in_any_encoding(tmp_path, encoding):
    items = ['{"a":"Zoë","n":19.90}', '{"a":"😀","n":1e999}']
    found = read(tmp_path, f"\r\n[{','.join(items)}]\r\n".encode(encoding), "a.json")
    assert [to_json(each.fields) for each in found] == items


def test_a_stray_byte_in_an_array_fails_only_its_item(tmp_path):
    good, bad = read(tmp_path, '["déjà vu", "caf'.encode() + b'\xe9"]')
    assert good.fields == {"prompt": "déjà vu"} and "--encoding" in bad.problem


@pytest.mark.parametrize("item", [b"12345", b'{"a": NaN}', rb'"\ud83d is half"'])
def test_an_array_item_may_be_a_string_and_a_bad_one_fails_alone(tmp_path, item):
    first, bad, last = read(tmp_path, b'["a", %s, {"prompt": "b"},]' % item, "a.json")
    assert (first.fields, last.fields) == ({"prompt": "a"}, {"prompt": "b"})
    assert "JSON" in bad.problem


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"\r\n \n", "a", "is empty"),
        (b"[]", "a.json", "is empty"),
        (b"a\0b", "a", "is binary"),
        (b"%PDF-1.4\n1 0 obj", "a", "is a PDF"),
        (b"<html><table>", "a.xls", "is a saved web page"),
        (b'[\n{"a": 1},\n{"a": 2}', "a", "line 3: the array is never closed"),
        (b'[\n{"a": 1}\n{"a": 2}]', "a", "line 3.*a comma is missing"),
        (b'[{"a": 1}]\n[{"a": 2}]', "a", "line 2.*more after the array"),
        (b'// mine\n[{"a": 1}]', "a.json", "line 1, '// mine'"),
        (b"[" * 10**5, "a.json", "nesting"),
        (b'{"data": [{"a": 1}, {"a": 2}], "next": null}', "a", "one JSON object"),
        (b'{\n"prompt": {"0": "a cat", "1": "a dog"}}', "a.json", "one JSON object"),
        (b"id,text,Would you recommend us?\n1,Slow,No", "a", "may be a header"),
        (b"Name\t2024\tShare %\nAda\t1\t2", "a.txt", "may be a header"),
        (b"| id | text |\n|---|---|\n| 1 | slow |", "a.md", "Markdown table"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_with_no_rows_to_read_is_refused(tmp_path, data, name, message):
    with pytest.raises(InvalidRequest, match=message):
        read(tmp_path, data, name)


def test_an_overlong_line_fails_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_CHARACTERS", 10)
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 10)
    monkeypatch.setattr(row, "MAX_CHARACTERS", 10)
    for length in range(11, 35):
        long, short = read(tmp_path, b"x" * length + b"\nok\n")
        assert "more than 10" in long.problem and short == Row(2, {"prompt": "ok"})


@pytest.mark.parametrize(
    ("name", "start", "line", "end"),
    [("a.csv", "n,t\n", "{},{}\n", ""), ("a.json", "[", '{{"n":{},"t":"{}"}},', "]")],
)
def test_a_large_file_is_never_held_whole(tmp_path, name, start, line, end):
    text = start + "".join(line.format(n, "x" * 4000) for n in range(2000)).rstrip(",") + end
    (tmp_path / name).write_text(text)
    tracemalloc.start()
    try:
        assert sum(1 for _ in Rows(tmp_path / name, Dialect(), "prompt", [])) == 2000
        assert tracemalloc.get_traced_memory()[1] < len(text) / 3
    finally:
        tracemalloc.stop()


def test_input_keys_that_clash_with_result_keys_get_a_prefix():
    fields = {"ID": 7, "Prompt": "a", "answer": "mine", "input_answer": "also", "Note": 1}
    assert Row(1, fields).result_fields(["prompt"], ["answer"]) == {
        "id": 7,
        "prompt": "a",
        "input_input_answer": "mine",
        "input_answer": "also",
        "Note": 1,
    }
