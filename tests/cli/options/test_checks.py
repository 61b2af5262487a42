"""A bad value for any argument or option of any command gets a short error."""

import asyncio
import socket
import sys

import pytest
from typer.core import TyperGroup

from fireside.cli import root
from fireside.cli.history import chats
from fireside.runtime.install import setup
from fireside.templates.conversation import Message
from tests.conftest import FIRESIDE, fireside
from tests.support.shell import shared_home
from tests.support.terminal import Terminal

NOT_UTF8 = "caf\udce9"
BAD = {
    "str": [NOT_UTF8, f"./{NOT_UTF8}.gguf", f"a={NOT_UTF8}"],
    "path": [NOT_UTF8, "x" * 5000],
    "int": ["9" * 30, "-" + "9" * 30, "9" * 5000, NOT_UTF8],
    "float": ["nan", "inf", "9" * 5000, NOT_UTF8],
    "choice": [NOT_UTF8],
}


def every_command(context):
    """The context of this command, and of each subcommand that `--help` lists."""
    yield context
    group = context.command
    for name in group.list_commands(context) if isinstance(group, TyperGroup) else []:
        if not (command := group.commands[name]).hidden:
            yield from every_command(command.context_class(command, info_name=name, parent=context))


TOP = root.build_command()
COMMANDS = list(every_command(TOP.context_class(TOP, info_name="fireside")))


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    with shared_home(tmp_path_factory, m={"script": "Hi"}) as folder:
        chats.Chat("t/m", messages=[Message("user", ["a"]), Message("assistant", ["b"])]).save()
        yield folder


def command_lines(context):
    """Command lines that are good but for one value."""
    words = context.command_path.split()[1:]
    arguments = [p for p in context.command.params if p.param_type_name == "argument"]
    good = {"model": "t/m", "file": __file__}
    before = [good.get(argument.name, "hi") for argument in arguments]
    for parameter in context.command.params:
        if getattr(parameter, "is_flag", False) or parameter.name == "output":
            continue
        for bad in BAD[parameter.type.name.split()[0].removesuffix("eger")]:
            if parameter in arguments:
                yield [*words, *before[: arguments.index(parameter)], bad]
            else:
                yield [*words, *before, f"{max(parameter.opts, key=len)}={bad}"]


@pytest.mark.parametrize("context", COMMANDS, ids=lambda context: context.command_path)
def test_a_bad_value_anywhere_is_refused_in_a_line(context, monkeypatch):
    errors = []
    monkeypatch.setattr(root, "report", errors.append)
    monkeypatch.setattr(root, "_redirect_stdout_to_null", lambda: None)
    # No bad value may get as far as serving, listening or building.
    for owner, name in [(asyncio, "run"), (socket, "create_server"), (setup.Installer, "install")]:
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{sys.argv!a} was accepted"))
    for line in command_lines(context):
        monkeypatch.setattr(sys, "argv", ["fireside", *line])
        assert root.run() in (1, 2), ascii(line)
        assert "\n" not in str(errors.pop())


def test_the_error_names_the_option_and_never_quotes_a_key():
    done = fireside("serve", "--api-key", "secret" + NOT_UTF8)
    assert (done.returncode, done.stderr.splitlines()[0]) == (
        2,
        "error: --api-key is not UTF-8 text",
    )


def test_a_home_folder_of_nobody_is_a_missing_file():
    assert "error: there is no model file at" in fireside("show", "~nobody-here/m.gguf").stderr


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")
def test_a_file_may_have_any_name_unless_the_server_must_open_it(tmp_path):
    folder = tmp_path / NOT_UTF8
    folder.mkdir()
    (text := folder / "m.gguf").write_text("hello")
    assert fireside("chat", "t/m", "-f", text, "--no-stdin").stdout == "Hi\n"
    assert fireside("batch", "t/m", text, "-o", folder / "out").returncode == 0
    for words in [("show", "m.gguf"), ("chat", "t/m", "hi", "--mmproj", "m.gguf")]:
        done = fireside(*words, cwd=folder)
        assert done.returncode == 2 and "is not UTF-8 text" in done.stderr


def test_bad_bytes_typed_in_a_chat_spoil_only_that_line():
    with Terminal([FIRESIDE, "chat", "t/m"]) as terminal:
        terminal.say("first")
        terminal.type("/system caf")
        terminal.master.write(b"\xe9 ")
        terminal.type("\r")
        terminal.expect("is not UTF-8 text")
        assert terminal.say("second").endswith("Hi")
