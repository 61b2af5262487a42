"""What a Python function returns reaches the model whole."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import numpy as np

from fireside.cli.tools.functions import _to_jsonable


def test_database_rows_and_arrays_are_converted_whole():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert _to_jsonable(database.execute("select 1 as n").fetchone()) == {"n": 1}
    assert _to_jsonable(np.arange(2000)) == list(range(2000))
    assert _to_jsonable(Decimal("1.10")) == "1.10"
