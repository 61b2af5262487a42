"""Presets, the clipboard, the list of chats, and images across models."""

import base64
import json
import random
import re
import shlex
import subprocess

import PIL.Image
import pytest

from fireside.cli.attachments.dropped import image_paths_in
from fireside.cli.history import chats
from fireside.runtime.core import system
from fireside.templates.conversation import Image, Message
from tests.conftest import FIRESIDE, fireside
from tests.support.models import install, real_model, real_projector
from tests.support.shell import shared_home
from tests.support.terminal import Terminal

CODE = ["One:\n```\nfirst\n```\n", "**Two**:\n```py\n", "\tx = '東京'  \n", "```"]
CUES = {"@code": CODE, "@seen": ["Seen"], "@loop": ["a", " b", " c", " c"]}
CONFIG = """
threads = 1
model = "t/plain"
[presets.commit]
model = "t/plain"
prompt = "Describe it. @seen"
file = "style.txt"
save = true
[presets.short]
model = "t/plain"
temperature = 0.25
max_tokens = 2
[presets.stopper]
model = "t/plain"
stop = " c"
[presets.judge]
model = "t/plain"
choices = ["no, never", "yes, always"]
[presets.shaped]
model = "t/plain"
schema = "n int"
json = true
"""
NO_DESKTOP = {"SSH_TTY": "/dev/pts/0", "TMUX": ""}


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    models = {"plain": {"script": ["Hello"], "cues": CUES}, "other": {"script": ["Other"]}}
    with shared_home(tmp_path_factory, **models, mute={"script": ["\n"]}) as folder:
        (folder / "config.toml").write_text(CONFIG)
        (folder / "style.txt").write_text("be brief")
        yield folder


def ask(*args, **options):
    return fireside("chat", *args, input=None, stdin=subprocess.DEVNULL, **options)


def chat(*args, **options):
    return Terminal([FIRESIDE, "chat", *args], **options)


def questions():
    return [message.text for message in chats.last().messages if message.role == "user"]


def test_a_presets_prompt_follows_the_input_once():
    assert fireside("chat", "commit", input="a diff\n").stdout == "Seen\n"
    assert questions()[0].endswith("be brief\n```\n\na diff\n\nDescribe it. @seen")
    ask("-c", "shorter")
    assert questions()[1] == "shorter"
    ask("commit", "some", "words")
    assert questions()[0].endswith("some words\n\nDescribe it. @seen")
    assert ask("commit", "-p", "instead").stdout == "Hello\n"


def test_a_preset_shapes_and_limits_the_answer_and_flags_beat_it():
    done = ask("short", "@loop")
    assert done.stdout == "a b\n" and "limit of 2 tokens" in done.stderr
    assert ask("short", "@loop", "-n", 3).stdout == "a b c\n"
    assert ask("stopper", "@loop").stdout == "a b\n"
    assert ask("judge", "?").stdout in ("no, never\n", "yes, always\n")
    assert ask("judge", "?", "--choices", "Hello,Bye").stdout == "Hello\n"
    assert list(json.loads(json.loads(ask("shaped", "?").stdout)["answer"])) == ["n"]


def test_list_and_show_cover_presets():
    listed = fireside("list")
    assert "commit" not in listed.stdout and "presets: commit, short" in listed.stderr
    with Terminal([FIRESIDE, "list"]) as terminal:
        terminal.wait()
        assert re.search(r"\nshort +t/plain +temperature, max_tokens\n", terminal.text)
    short = {"model": "t/plain", "temperature": 0.25, "threads": 1, "max_tokens": 2}
    assert (
        json.loads(fireside("list", "--presets", "--json").stdout)[1] == {"name": "short"} | short
    )
    assert json.loads(fireside("show", "short", "--json").stdout)["preset"] == short
    assert re.search(r'prompt +"Describe it', fireside("show", "commit").stdout)


def test_set_shows_the_values_in_effect_and_model_switches_the_preset():
    with chat("short", "--seed", 5) as terminal:
        listed = terminal.say("/set").splitlines()
        for row in ["temperature = 0.25 (config.toml)", "seed = 5", "ctx = 4096 (default)"]:
            assert row in listed
        assert "a b\nwarning" in terminal.say("@loop")
        terminal.say("/model stopper")
        assert "max_tokens = no limit" in terminal.say("/set max_tokens")
        assert terminal.say("/retry").endswith("a b")


def test_a_sentence_in_the_models_place_is_the_prompt_but_a_mistyped_name_is_not():
    for sentence in ["Name a river", "Why?", "川の名前は", "Is 1/2 odd?"]:
        assert ask(sentence).stdout == "Hello\n"
    for name in ["plian", "./my model.gguf"]:
        done = ask(name)
        assert (done.returncode, done.stdout) == (1, "") and "with -p" in done.stderr


def test_an_empty_answer_is_a_failure():
    done = ask("t/mute", "hi")
    assert done.returncode == 1 and "without an answer" in done.stderr


def test_copy_is_exact_through_the_terminal_or_the_desktop(tmp_path):
    def copied():
        return base64.b64decode(re.findall(rb"\x1b]52;c;(.*?)\x07", terminal.received)[-1]).decode()

    with chat(env=NO_DESKTOP) as terminal:
        assert "no answer yet" in terminal.say("/copy")
        terminal.say("hi")
        assert "no code block" in terminal.say("/copy code")
        terminal.say("@code")
        terminal.say("/copy")
        assert copied() == "".join(CODE)
        terminal.say("/copy code")
        assert copied() == "\tx = '東京'  "
    if system.IS_WINDOWS:
        # Its clipboard is tested in e2e/test_windows.py.
        return
    for name in ["wl-copy", "pbcopy"]:
        (tmp_path / name).write_text(f"#!/bin/sh\n/bin/cat > {tmp_path}/board")
        (tmp_path / name).chmod(0o755)
    desktop = {"PATH": str(tmp_path), "WAYLAND_DISPLAY": "w", "SSH_TTY": "", "SSH_CONNECTION": ""}
    with chat("-c", env=desktop) as terminal:
        terminal.say("/copy")
    assert (tmp_path / "board").read_text() == "".join(CODE)


def test_chats_are_found_in_a_list_and_renamed():
    def saved(model, question):
        each = chats.Chat(
            model, messages=[Message("user", [question]), Message("assistant", ["a"])]
        )
        each.save()
        return each.id

    gone, rivers = saved("t/gone", "old lakes"), saved("t/other", "long RIVERS\x1b[2J")
    for number in range(20):
        saved("t/plain", f"filler {number}")
    assert "needs a chat's id" in ask("--resume").stderr
    assert fireside("history", "rename", gone, "Still", "waters").returncode == 0
    assert "Still waters · old lakes" in fireside("history").stdout
    with chat("--resume", "--stats") as terminal:
        terminal.expect("filler 19")
        terminal.type("nothing holds this\r")
        terminal.expect("no chat holds")
        terminal.type("\x15rivers\r")
        assert "Other" in terminal.say("more")
        terminal.say("/rename  The   Nile ")
        assert (chats.last().id, chats.last().title) == (rivers, "The Nile")
        terminal.type("/chats filler\r")
        terminal.expect("1 of 20")
        terminal.type("\x1b[B\x1b[B\r")
        terminal.expect("> filler 17")
        assert "Hello" in terminal.say("more")
        terminal.type("/chats WATERS\r\r")
        terminal.expect("t/gone is no longer stored")
        terminal.ready()
        terminal.type("/chats\r")
        terminal.expect("The Nile")
        terminal.type("\x03")
        terminal.say("last")
        assert questions() == ["old lakes", "last"] and chats.last().title == "Still waters"
        assert b"\x1b[2J" not in terminal.received


def test_images_are_attached_and_a_model_that_cannot_see_gets_a_note(tmp_path):
    red = tmp_path / "a photo.png"
    PIL.Image.new("RGB", (512, 64), "red").save(red)
    eyes = install(real_model("smolvlm"), "t/eyes", real_projector("smolvlm"))
    embedder = install(real_model("minilm"), "t/embedder")
    with chat(eyes, "-n", 2, "--ctx", 2048, cwd=tmp_path) as terminal:
        assert "attached the picture a photo.png" in terminal.say(f"What is '{red}'?")
        assert chats.last().messages[0].content[0] == Image(red.read_bytes())
        terminal.say("/file a photo.png")
        assert "1 attached" in terminal.bar
        terminal.say("/undo")
        assert "cannot chat" in terminal.say(f"/model {embedder}")
        assert terminal.bar.startswith("eyes")
        terminal.say("/model t/plain")
        first, second = terminal.say("@seen"), terminal.say("again")
        assert "a note stands in" in first and first.endswith("Seen")
        assert second == "> again\n\nSeen"
        assert "cannot see images" in terminal.say("/file a photo.png")
    assert chats.last().dropped == 0
    done = ask(f"Rename '{red}' for me")
    assert done.stdout == "Hello\n" and "only the path" in done.stderr


def test_a_dropped_path_is_found_however_the_terminal_quotes_it(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        name = "".join(rng.choices("ab '()&é東\u202f.,", k=6)) + rng.choice([".png", ".JPG"])
        (path := tmp_path / name).touch()
        quoted = "'" + str(path).replace("'", "'\\''") + "'"
        escaped = re.sub(r"([ '()&])", r"\\\1", str(path))
        spellings = [f'"{path}"', path.as_uri()]
        if not system.IS_WINDOWS:
            spellings += [quoted, escaped]
        elif " " not in name and "\u202f" not in name:
            spellings.append(str(path))
        for typed in spellings:
            assert image_paths_in(f"What's this: {typed}? It's odd") == [path], typed
    assert image_paths_in("at f (file:///C:/app/a.png:10:5) file:///C:/app/index.js:10:5") == []
    assert image_paths_in(f"{shlex.quote(name)} {tmp_path}/absent.png {tmp_path}") == []


def test_several_files_are_attached_and_a_long_input_is_read_in_parts(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.md").write_text(f"note {name}")
    ask("t/plain", "--save", "-f", "a.md", "b.md", "c.md", "What is it?", cwd=tmp_path)
    assert re.findall("note .", questions()[0]) == ["note a", "note b", "note c"]
    with chat(cwd=tmp_path) as terminal:
        assert "3 files go" in terminal.say("/file a.md [bc]*.md")
    long = "Some words.\n" * 1000 + "@seen"
    assert "--in-parts" in fireside("chat", "What is it?", input=long).stderr
    done = fireside("chat", "What is it?", "--in-parts", input=long)
    assert (done.returncode, done.stdout) == (0, "Hello\n"), done.stderr
