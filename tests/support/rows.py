"""Rows that each pass some limit between the command and the model."""

import json

from fireside.runtime.llama.vocabulary import MAX_RUN_CHARS


def bad_rows(key):
    """Lines of JSON with their text under `key`, each with words that its error must hold."""
    yield json.dumps({key: "x" * (MAX_RUN_CHARS + 1)}), f"{MAX_RUN_CHARS:,} characters"
    yield json.dumps({key: "," * 2_000_001}), "commas"
    yield json.dumps({key: "word " * 3000}), "room for"
    yield f'{{"{key}": "\\ud800"}}', "JSON"
    yield f'{{"{key}": "a", "id": {"9" * 5000}}}', "JSON"
    # Just under Python's limit on recursion, a value can be read and then not be written.
    for depth in range(950, 1000, 10):
        yield f'{{"{key}": "a", "id": {"[" * depth}{"]" * depth}}}', ""
