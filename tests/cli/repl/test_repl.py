"""The interactive chat, driven through a pseudo-terminal against the real engine."""

import io
import re
import time

import PIL.Image
import pytest

from fireside.cli import client
from fireside.cli.history import chats
from fireside.runtime.core import system
from fireside.templates.conversation import Image, Message
from tests.conftest import FIRESIDE, fireside, isolate
from tests.support.models import install, real_model, real_projector
from tests.support.processes import join, write_program
from tests.support.scripted import scripted_model
from tests.support.servers import background_server, engines
from tests.support.sources import real_template
from tests.support.terminal import Terminal

# Each cue, anywhere in the prompt, makes the model say its reply instead of "Seven".
THOUGHT_TOKENS = [f"hm{n} " for n in range(60)]
CUES = {
    "@code": ["Try ", "**this**:\n", "```python\n", "def f():\n", "\treturn '東京'\n", "```"],
    "@tall": [f"{number}. item\n" for number in range(1, 61)],
    "@wide": ["漢字かな交じり文" * 6, " and some words that have to be wrapped somewhere"],
    "@escape": ["a\x1b]0;pwned\x07b\x1b", "[2Jc\x9b1m", "\x1b[?1049h\rd"],
    "@endless": ["Begun", " more", " more"],
    "@fact": ["Noted"],
}
CTRL_C, CTRL_D, CTRL_R, CTRL_U, CTRL_Z = "\x03", "\x04", "\x12", "\x15", "\x1a"
UP = "\x1b[A"


@pytest.fixture(scope="module", autouse=True)
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repl")
    qwen = real_template("Qwen-Qwen3-0.6B")
    with pytest.MonkeyPatch.context() as patch:
        isolate(folder, patch)
        for name, options in {
            "plain": {"script": ["Seven"], "cues": CUES, "context": 32768},
            "small": {"script": ["Eight"], "cues": {"@fact": ["Noted"]}, "context": 512},
            "thinker": {
                "script": ["<think>", "add them", "</think>", "\n\n", "Seven"],
                "cues": {"@endless": ["Begun"]},
                "template": qwen,
            },
            # It picks among so many words that it never loops.
            "endless-thinker": {
                "script": {
                    "": ["<think>", *THOUGHT_TOKENS, THOUGHT_TOKENS[0]],
                    "</think>": ["\n\n", "Seven"],
                },
                "second": dict(
                    zip(THOUGHT_TOKENS, THOUGHT_TOKENS[2:] + THOUGHT_TOKENS[:2], strict=True)
                )
                | {"\n\n": "Seven", "</think>": "\n\n", "": "<think>"},
                "margin": 0.0,
                "template": qwen,
                "context": 2**17,
            },
        }.items():
            install(scripted_model(folder / f"{name}.gguf", **options), f"test/{name}")
        yield
        fireside("stop")


def chat(*arguments, **options):
    return Terminal([FIRESIDE, "chat", *arguments], **options)


def texts():
    return [message.text for message in chats.last().messages]


def test_a_chat_is_saved_turn_by_turn_and_resumes_after_a_crash():
    with chat("test/plain") as terminal:
        assert terminal.say("What is 3 + 4?") == "> What is 3 + 4?\n\nSeven"
        assert re.fullmatch(r"plain · \w+ · \d+/32,768 tokens.*", terminal.bar)
        assert terminal.say("@fact").endswith("Noted")
    with chat("-c") as terminal:
        terminal.ready()
        assert terminal.text.startswith("> What is 3 + 4?\n\nSeven\n\n> @fact\n\nNoted")
        assert terminal.say("still there?").endswith("Noted")
        terminal.type(CTRL_R + "3 + ")
        terminal.expect("What is 3 + 4?\n\n\n")
        terminal.type("\r" + CTRL_C)
        terminal.ready()
        terminal.type(CTRL_D)
        assert terminal.wait() == 0
        assert terminal.text.endswith(f"fireside chat --resume {chats.last().id}")
    assert len(texts()) == 6


def test_code_is_highlighted_and_a_tall_reply_leaves_clean_scrollback():
    with chat("test/plain", lines=12) as terminal:
        rows = terminal.say("@code").splitlines()
        assert rows[2] == "Try this:"
        assert rows[4:6] == ["def f():", "    return '東京'"]
        assert terminal.style("this").bold
        assert terminal.style("def").fg == "magenta"
        terminal.say("/clear")
        rows = terminal.say("@tall").splitlines()
        assert rows[2:] == [f"{number}. item" for number in range(1, 61)]
        assert terminal.text.count("tokens") == 1


def test_wide_characters_wrap_across_a_resize_and_no_color_is_obeyed():
    with chat("test/plain", columns=21, env={"NO_COLOR": "1"}) as terminal:
        narrow = terminal.say("@wide").splitlines()[2:]
        assert narrow[0] == "漢字かな交じり文漢字"
        assert "".join(narrow).replace(" ", "") == "".join(CUES["@wide"]).replace(" ", "")
        assert terminal.bar.startswith("plain · ")
        assert "tokens" not in terminal.bar
        terminal.resize(160)
        terminal.until(lambda: "tokens" in terminal.bar)
        assert terminal.say("/retry").splitlines()[-1] == "".join(CUES["@wide"])
        terminal.say("/clear")
        terminal.say("@code")
        terminal.say("/help")
        terminal.say("/nope")
        assert not re.search(rb"\x1b\[(\d+;)*[349]\d(;\d+)*m", terminal.received)


def test_escape_codes_from_the_model_never_reach_the_terminal():
    with chat("test/plain") as terminal:
        assert terminal.say("@escape").endswith("\nabc1md")
        for code in [b"\x1b]", b"\x1b[2J", b"\xc2\x9b", b"\x1b[?1049"]:
            assert code not in terminal.received


def test_a_paste_is_one_message_unchanged_and_never_a_command():
    lines = ["/clear", "\tindented", "", '"""', "/exit", *(f"line {n}\t." for n in range(195))]
    with chat("test/plain") as terminal:
        terminal.ready()
        terminal.paste("\n".join(lines))
        terminal.type("\r")
        terminal.expect("Seven")
        terminal.say('"""one\r/exit\r"""')
        terminal.say("two\x1b\rlines")
        terminal.say("/etc/hosts is what?")
    assert texts()[::2] == ["\n".join(lines), "one\n/exit", "two\nlines", "/etc/hosts is what?"]


def test_a_thought_folds_and_can_be_shown_or_switched_off():
    with chat("test/thinker") as terminal:
        assert re.fullmatch(r"> hi\n\n▸ Thought for [\d.]+ s\n\nSeven", terminal.say("hi"))
        assert "thinking auto" in terminal.bar
        terminal.say("/think low")
        assert "thinking low" in terminal.bar
        assert "think_for = 90" in terminal.say("/set think_for 1m30s")
        assert "│ add them" in terminal.say("/think show")
        assert "│ add them\n▸ Thought" in terminal.say("again")
        terminal.say("/think off")
        assert "thinking off" in terminal.bar
        assert terminal.say("once more") == "> once more\n\nSeven"
    assert chats.last().messages[1].thinking == "add them"


def test_a_live_thought_is_dim_and_leaves_one_row_when_stopped():
    with chat("test/endless-thinker") as terminal:
        terminal.ready()
        terminal.type("hi\r")
        terminal.until(lambda: "Thinking…" in terminal.text and "tok/s" in terminal.bar)
        assert terminal.style("hm").blink
        terminal.type(CTRL_C)
        terminal.ready()
        assert "hm" not in terminal.text


def test_tab_ends_the_thought_and_other_keys_are_kept():
    with chat("test/endless-thinker") as terminal:
        terminal.ready()
        terminal.type("hi\r")
        terminal.expect("(Tab: answer now)")
        terminal.type("and ")
        terminal.paste("a\tb")
        terminal.until(lambda: "Thinking… 1 s" in terminal.text)
        terminal.type("\t")
        terminal.expect("Seven\nthe thought was ended as you asked")
        terminal.expect("> and a")


def test_ctrl_c_stops_only_the_reply_and_keys_typed_meanwhile_are_kept():
    with chat("test/plain") as terminal:
        terminal.say("first")
        terminal.type("@endless\r")
        terminal.expect("more more")
        terminal.type(CTRL_C)
        terminal.ready()
        assert texts()[:3] == ["first", "Seven", "@endless"]
        assert texts()[3].startswith("Begun more")
        terminal.until(lambda: not any(model.activity.running for model in client.ps()))
        terminal.type("/undo\rsecond\rthird\r")
        terminal.until(lambda: texts()[::2] == ["first", "second", "third"])


def test_slash_commands_retry_undo_edit_and_change_settings(tmp_path):
    write_program(tmp_path / "editor", "import sys; open(sys.argv[2], 'a').write(sys.argv[1])")
    editor = join([tmp_path / "editor", ", edited"])
    with chat("test/plain", env={"EDITOR": editor}) as terminal:
        assert "no message yet" in terminal.say("/undo")
        terminal.say("one")
        terminal.say('/system """Know\rthis @fact"""')
        assert terminal.say("/retry").endswith("Noted")
        assert (texts(), chats.last().system) == (["one", "Noted"], "Know\nthis @fact")
        terminal.say("/system off")
        terminal.say("/edit last")
        terminal.say("/edit")
        assert texts() == ["one, edited", "Seven", ", edited", "Seven"]
        terminal.say("/undo")
        assert texts() == ["one, edited", "Seven"]
        assert "temperature = 0.5" in terminal.say("/set parameter temperature 0.5")
        assert "out of range" in terminal.say("/set temperature 9")
        assert "takes a number" in terminal.say("/set seed x")
        assert "did you mean top_k?" in terminal.say("/set topk 1")
        assert "temperature = 0.5\ntop_p = 0.95 (default)" in terminal.say("/set")
        assert "did you mean /retry?" in terminal.say("/rety")
        assert "/export [PATH]" in terminal.say("/?")
        terminal.type("/bye\r")
        assert terminal.wait() == 0


def test_slash_commands_complete_attach_switch_models_and_export(tmp_path):
    (tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbfthe @fact\r\n")
    with chat("test/plain", cwd=tmp_path) as terminal:
        for typed, offered in [("/re", "Answer the last"), ("/model test/s", "test/small")]:
            terminal.ready()
            terminal.type(typed)
            terminal.expect(offered)
            terminal.type(CTRL_U)
        terminal.ready()
        terminal.type("/file my")
        terminal.expect("my notes.txt")
        terminal.type("\t")
        terminal.expect("/file my notes.txt")
        terminal.type("\r")
        terminal.until(lambda: "1 attached" in terminal.bar)
        assert "cannot read nope" in terminal.say("/file nope")
        (tmp_path / "a.png").touch()
        assert "cannot see images" in terminal.say("/image a.png")
        assert terminal.say("read it").endswith("Noted")
        assert "error" in terminal.say("/model ./missing.gguf")
        assert terminal.bar.startswith("plain")
        terminal.say("/model test/small")
        assert terminal.say("and you?").endswith("Noted")
        assert terminal.bar.startswith("small")
        terminal.say("/export out.md")
        assert "File exists" in terminal.say("/export out.md")
    assert "my notes.txt:\n```\nthe @fact\n```\n\nread it" in (tmp_path / "out.md").read_text()
    assert chats.last().model == "test/small"


def test_old_turns_leave_in_one_large_step_and_the_system_prompt_stays():
    with chat("test/small") as terminal:
        replies = [terminal.say("@fact")] + [terminal.say("x" * 40) for _ in range(8)]
        (cut,) = [number for number, reply in enumerate(replies) if "outgrown" in reply]
        assert [reply.endswith("Noted") for reply in replies] == [n < cut for n in range(9)]
        assert len(texts()) == 18
        dropped = chats.last().dropped
        assert dropped >= 6
        refusal = terminal.say("y" * 600)
        assert "512" in refusal
        assert "outgrown" not in refusal
        assert (len(texts()), chats.last().dropped) == (18, dropped)
        terminal.say("/system @fact")
        reply = terminal.say("z" * 300)
        assert "outgrown" in reply
        assert reply.endswith("Noted")
    with chat("-c") as terminal:
        terminal.expect("outgrown its 512 tokens")
        assert "outgrown" not in terminal.say("/model test/plain")
    assert chats.last().dropped == 0


def test_a_file_with_no_prompt_opens_a_chat_and_stats_follow_each_reply(tmp_path):
    (tmp_path / "a.txt").write_text("@fact")
    with chat("test/plain", "-f", "a.txt", "--stats", cwd=tmp_path) as terminal:
        assert "Noted\nprompt: " in terminal.say("read it")
    assert texts()[0] == "a.txt:\n```\n@fact\n```\n\nread it"
    assert chats.summaries()[0].excerpt == "read it"


def test_ctrl_c_during_prefill_drops_the_question(tmp_path):
    model = install(real_model("smollm2:135m"), "test/real")
    (tmp_path / "long.txt").write_text("word " * 7000)
    with chat(model, "-n", 2, cwd=tmp_path) as terminal:
        terminal.say("first")
        terminal.say("/file long.txt")
        terminal.type("second\r")
        terminal.expect("Reading the prompt")
        terminal.type(CTRL_C)
        terminal.say("third")
        assert "Reading" not in terminal.text
    assert texts()[::2] == ["first", "third"]
    with chat(model, "-f", "long.txt", "--json", cwd=tmp_path) as terminal:
        terminal.expect("Reading the prompt")
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
        assert "Traceback" not in terminal.text


def test_an_image_is_seen_and_saved_with_the_chat(tmp_path):
    PIL.Image.new("RGB", (512, 64), "red").save(tmp_path / "a photo.png")
    eyes = install(real_model("smolvlm"), "test/eyes", real_projector("smolvlm"))
    with chat(eyes, "-t", 0, "-n", 12, "--ctx", 2048, cwd=tmp_path) as terminal:
        terminal.say('/image "a photo.png"' if system.IS_WINDOWS else r"/image a\ photo.png")
        assert "red" in terminal.say("What color is this?").lower()
    photo = Image((tmp_path / "a photo.png").read_bytes())
    assert chats.last().messages[0].content == [photo, "What color is this?"]


def test_no_save_leaves_nothing_and_a_saved_image_shows_on_resume():
    image = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(image, "png")
    turn = [Message("user", [Image(image.getvalue()), "What?"]), Message("assistant", ["Black"])]
    saved = chats.Chat("test/plain", messages=turn)
    saved.save()
    with chat("--resume", saved.id, "--no-save") as terminal:
        terminal.ready()
        assert terminal.text.startswith("> [image]\n  What?\n\nBlack")
        terminal.say("/undo")
        assert terminal.say("a secret").endswith("Seven")
        assert "not saved" in terminal.bar
    assert chats.last() == saved


@pytest.mark.skipif(not system.IS_LINUX, reason="needs prlimit")
def test_a_full_disk_warns_and_the_next_save_loses_nothing():
    import resource

    with chat("test/plain") as terminal:
        terminal.say("before")
        limits = resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
        assert "Seven\nwarning: this chat is not saved" in terminal.say("during")
        assert "not saved" in terminal.bar
        assert texts() == ["before", "Seven"]
        resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE, limits)
        terminal.say("after")
        assert texts()[::2] == ["before", "during", "after"]


def test_the_engine_or_the_server_dying_mid_reply_ends_only_that_reply():
    with chat("test/plain") as terminal:
        terminal.say("before")
        for victims in [lambda: engines(background_server().pid), lambda: [background_server()]]:
            terminal.type("@endless\r")
            terminal.until(lambda: "more more" in terminal.visible[terminal.screen.cursor.y])
            for victim in victims():
                victim.kill()
            terminal.ready()
            terminal.expect("hint: /retry asks again")
            assert texts() == ["before", "Seven"]
        terminal.say("/set max_tokens 2")
        assert "Begun more" in terminal.say("/retry")
        assert texts() == ["before", "Seven", "@endless", "Begun more"]
        assert "Traceback" not in terminal.text


def test_a_single_reply_on_a_terminal_is_drawn_and_ctrl_c_ends_it_with_130():
    with chat("test/plain", "@endless") as terminal:
        terminal.expect("more more")
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
        assert terminal.text.startswith("Begun more")
        assert "Traceback" not in terminal.text
        assert not terminal.screen.cursor.hidden


def has_usual_modes(terminal):
    termios = pytest.importorskip("termios")
    flags = termios.tcgetattr(terminal.master)[system.LOCAL_FLAGS]
    return flags & (termios.ECHO | termios.NOFLSH) == termios.ECHO


def test_ctrl_c_discards_no_part_of_a_frame_that_a_slow_terminal_has_yet_to_read():
    with chat("test/plain", "@endless") as terminal:
        terminal.expect("more more")
        unread = terminal.fill_output_buffer()
        terminal.type(CTRL_C)
        # The kernel handles the key later, and reading first would leave nothing to discard.
        time.sleep(0.2)
        assert terminal.wait() == 130
        assert terminal.received.count(0) == unread
        assert terminal.text.split() == ["Begun", *["more"] * terminal.text.count("more")]
        assert has_usual_modes(terminal)


def test_ctrl_c_drops_what_was_typed_ahead():
    with chat("test/plain") as terminal:
        terminal.ready()
        terminal.type("@endless\r")
        terminal.expect("more more")
        terminal.type("@fact\r" + CTRL_C)
        terminal.expect("stopped")
        terminal.say("/undo")
        assert "@fact" not in terminal.text


def test_a_reply_in_a_background_job_is_drawn_without_being_stopped():
    job = f"set -m; {FIRESIDE} chat test/plain Hi </dev/null & wait $!"
    with Terminal(["bash", "-c", job]) as terminal:
        assert terminal.wait() == 0
        assert "Seven" in terminal.text


def test_ctrl_z_gives_the_shell_its_modes_and_none_of_what_was_typed_ahead():
    job = f"set -m; {FIRESIDE} chat test/plain @endless; echo suspended; read line; echo got $line"
    with Terminal(["bash", "-c", f"{job}; fg"]) as terminal:
        terminal.expect("more more")
        terminal.type("ahead\r" + CTRL_Z)
        terminal.expect("suspended")
        assert has_usual_modes(terminal)
        assert not terminal.screen.cursor.hidden
        terminal.type("later\r")
        terminal.until(lambda: terminal.screen.cursor.hidden)
        assert b"got later" in terminal.received
        assert not has_usual_modes(terminal)
        terminal.type(CTRL_C)
        terminal.wait()
