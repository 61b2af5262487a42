"""How a command's flags are layered over a preset."""

from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core.presets import CommandOptions, Preset


def test_a_flag_beats_the_preset_unless_it_was_left_out_and_files_add_up():
    preset = CommandOptions(prompt="theirs", file=["a"], encoding="cp1252", json=True, save=True)
    flags = CommandOptions(prompt="", file=["b"], stats=True, save=False)
    assert ChatSettings("p", preset=Preset(command=preset)).command_options(flags) == (
        CommandOptions("", ["a", "b"], encoding="cp1252", json=True, stats=True, save=False)
    )
