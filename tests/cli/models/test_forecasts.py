"""Tables of forecasts."""

import sys

import pytest

from fireside.cli.models import forecasts
from fireside.runtime.placement.machine import Machine
from fireside.runtime.placement.sizes import Device, Ram

ROWS = [
    ["NAME", *forecasts.HEADINGS, "CAN", "FOR"],
    [
        "model",
        *forecasts.cells("cpu", 1234.5, None),
        "think tools",
        "chat and reasoning, small [1]",
    ],
]


@pytest.mark.parametrize(
    ("columns", "lines"),
    [
        (80, ["model  CPU   1,200  think tools  chat and reasoning, small [1]"]),
        (52, ["model  CPU   1,200  think tools  chat and reasoning,", " " * 33 + "small [1]"]),
        (40, ["model  CPU   1,200  think tools"]),
        (5, ["model  CPU   1,200"]),
    ],
)
def test_a_narrow_terminal_keeps_the_speed(monkeypatch, capsys, columns, lines):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    forecasts.print_wrapped(ROWS)
    assert capsys.readouterr().out.splitlines()[1:] == lines


def test_a_gpu_of_unknown_speed_is_explained(monkeypatch, capsys):
    machine = Machine([Device("CUDA0", "", "discrete", 1)], Ram(1, 1))
    monkeypatch.setattr(forecasts, "this_machine", lambda: machine)
    forecasts.note_speed_caveats()
    assert forecasts.cells("gpu", None, 14.2) == ["GPU", ">14"]
    assert "> marks the CPU's speed" in capsys.readouterr().err
