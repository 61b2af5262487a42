"""`scripts/test --windows`: the tests on Windows' own CPython, under Wine."""
