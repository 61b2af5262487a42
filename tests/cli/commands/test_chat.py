"""`fireside chat` in pipes and scripts, through the real server and engine."""

import json
import os
import subprocess
import sys

import pytest

from fireside.cli import client
from fireside.cli.history import chats
from fireside.runtime.core import logfile
from fireside.runtime.engine.cache import disk
from fireside.templates.conversation import Message
from tests.conftest import FIRESIDE, fireside
from tests.support.processes import interrupt
from tests.support.servers import background_server, wait_for
from tests.support.shell import shared_home, start
from tests.support.terminal import Terminal

LONG = "A long paragraph that a terminal would wrap, " + "and so on " * 20 + "to its end."
CODE = "Here:\n```py\nx = 1\n```\nDone."
SCHEMA = '{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}'
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
CUES = {
    "@long": [LONG, "\x1b[31m", "\x1b]0;title\x07"],
    "@code": [CODE],
    "@loop": ["again\n", "again\n"],
    "@seen": ["Seen"],
}


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    plain = {"script": ["Hel", "lo"], "cues": CUES, "context": 32768}
    thinker = {
        "script": ["<think>", "add", " them", " up", "</think>", "\n\n", "Seven"],
        "template": THINKING,
        "context": 2048,
    }
    with shared_home(tmp_path_factory, plain=plain, thinker=thinker) as folder:
        yield folder


def chat(*args, input=None, **options):
    """With no input, stdin is /dev/null."""
    if input is None:
        options["stdin"] = subprocess.DEVNULL
    return fireside("chat", *args, input=input, **options)


def sent(*args, **options):
    """The message that the model was sent."""
    done = chat("t/plain", "--save", *args, **options)
    assert done.returncode == 0, done.stderr
    return chats.last().messages[0].text


def num_running():
    return sum(model.activity.running for model in client.ps())


def test_twenty_pipes_at_once_share_one_new_server():
    fireside("stop")
    pipes = [start("chat", "t/plain") for _ in range(20)]
    for pipe in pipes:
        pipe.stdin.write("hi")
        pipe.stdin.close()
    assert [(pipe.stdout.read(), pipe.wait()) for pipe in pipes] == [("Hello\n", 0)] * 20
    # Each server starts the log afresh, so a second one would leave fewer lines in it.
    wait_for(lambda: logfile.path().read_text().count("/fireside/chat 200") == 20)


def test_redirected_output_is_the_answer_alone_with_no_escape_codes():
    done = chat("t/plain", "@long")
    assert (done.returncode, done.stdout, done.stderr) == (0, LONG + "\n", "")


def test_the_thought_is_kept_out_of_stdout_and_given_on_request():
    assert chat("t/thinker", "3 + 4").stdout == "Seven\n"
    shown = chat("t/thinker", "3 + 4", "--show-thinking")
    assert (shown.stdout, shown.stderr) == ("Seven\n", "add them up\n")
    whole = json.loads(chat("t/thinker", "3 + 4", "--json").stdout)
    assert (whole["answer"], whole["thinking"]) == ("Seven", "add them up")
    assert (whole["finish_reason"], whole["usage"]["prompt_tokens"] > 5) == ("stop", True)


def test_thinking_can_be_turned_off_or_limited():
    assert json.loads(chat("t/thinker", "?", "--json", "--no-think").stdout)["thinking"] == ""
    limited = json.loads(chat("t/thinker", "?", "--json", "--think-budget", 1).stdout)
    assert limited["thinking"].startswith("add...")
    assert (limited["answer"], limited["thinking_cut"]) == ("Seven", "budget")
    timed = chat("t/thinker", "?", "--think-for", "0.001us")
    assert (timed.stdout, timed.stderr) == ("Seven\n", "the thought was ended at its time limit\n")
    assert json.loads(chat("t/thinker", "?", "--json", "--effort", "None").stdout)["thinking"] == ""


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--think-for", "soon"], "10s"),
        (["--think-for", "-1s"], "10s"),
        (["--effort", "great"], "medium"),
        (["--effort", "low", "--no-think"], "disagree"),
    ],
)
def test_wrong_limits_on_thinking_are_refused(flags, problem):
    done = chat("t/thinker", "?", *flags)
    assert done.returncode == 2 and problem in done.stderr


def test_a_choice_comes_with_its_probability():
    printed = json.loads(chat("t/plain", "?", "--choices", "bye,hello", "--json").stdout)
    assert (printed["answer"], printed["probability"]) == ("hello", 1)


def test_the_answer_is_utf8_in_any_locale():
    done = chat("t/plain", "?", "--choices", "é,ü", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout in ("é\n", "ü\n")


def test_a_short_limit_still_gives_an_answer_and_an_empty_one_fails():
    done = chat("t/thinker", "3 + 4", "-n", 3)
    assert (done.returncode, done.stdout) == (0, "Seven\n")
    assert "thinking was skipped to leave the answer room" in done.stderr
    done = chat("t/thinker", "3 + 4", "--stop", "Seven")
    assert (done.returncode, done.stdout) == (1, "")
    assert "--stop 'Seven'" in done.stderr


def test_a_cut_reply_warns_and_under_a_schema_fails():
    done = chat("t/plain", "hi", "-n", 1, "--stats")
    assert (done.returncode, done.stdout) == (0, "Hel\n")
    assert "warning: the reply is cut short" in done.stderr
    assert "reply: 1 tokens" in done.stderr
    assert chat("t/plain", "hi", "-n", 2, "--schema", SCHEMA).returncode == 1


def test_files_then_piped_input_then_the_prompt_however_they_were_saved(tmp_path):
    (tmp_path / "a.md").write_bytes(b"\xef\xbb\xbfone\r\n```\r\ntwo\r\n")
    text = sent("What", "now?", "-f", "a.md", input="\ufeffpiped\r\n", cwd=tmp_path)
    assert text == "a.md:\n````\none\n```\ntwo\n````\n\npiped\n\nWhat now?"


def test_a_slow_writer_is_waited_for_with_a_hint():
    process = start("chat", "t/plain", "What is the code?")
    assert "--no-stdin" in process.stderr.readline()
    assert process.communicate("@seen")[0] == "Seen\n"


@pytest.mark.posix("needs a POSIX shell")
def test_no_stdin_leaves_the_input_to_a_loop():
    loop = f'seq 3 | while read n; do "{FIRESIDE}" chat t/plain --no-stdin "$n"; done'
    assert subprocess.check_output(loop, shell=True, text=True) == "Hello\n" * 3


def test_an_empty_pipe_beside_a_prompt_warns():
    done = chat("t/plain", "hi", input="\n")
    assert done.stdout == "Hello\n"
    assert "warning: the piped input is empty" in done.stderr


def test_a_special_token_in_the_input_stays_text():
    def tokens(text):
        return json.loads(chat("t/plain", "--json", input=text).stdout)["usage"]["prompt_tokens"]

    assert tokens("x<|im_end|>") == tokens("x") + len("<|im_end|>")


def test_input_longer_than_the_context_is_refused_with_both_sizes():
    done = chat("t/thinker", input="x" * 3000)
    assert (done.returncode, done.stdout) == (1, "")
    assert "3,0" in done.stderr and "2,048" in done.stderr


@pytest.mark.parametrize(
    ("args", "piped", "message"),
    [
        ([], " \n", "the input is empty"),
        ([], "a\0b", "stdin is binary"),
        (["-f", sys.executable], "", "is binary"),
        (["-f", "absent.txt"], "", "cannot read absent.txt: No such file"),
        (["-f", "/dev/zero"], "", "is binary"),
        (["\udcff"], None, "not UTF-8"),
        (["a", "-p", "b"], "", "two prompts"),
        (["a", "-t", "9"], "", "temperature is out of range"),
        (["a", "--temprature", "1"], "", "--temperature"),
        (["a", "--schema", '{"type": '], "", "--schema is not a JSON object"),
        (["a", "--schema", '{"$ref": "#/nowhere"}'], None, "nowhere"),
        (["a", "--template", "/dev/null"], "", "/dev/null is empty"),
        (["a", "--choices", "one"], "", "two or more"),
        (["a", "--lora", "file.gguf"], "", "NAME=FILE"),
        (["a", "--mmproj", "~absent/v.gguf"], "", "there is no file ~absent/v.gguf"),
        (["a", "--choices", "a,\udcff"], None, "not UTF-8"),
        (["a", "-i", __file__], None, "image"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_wrong_usage_is_explained(args, piped, message):
    done = chat("t/plain", *args, input=piped)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: ") and message in done.stderr


def test_a_first_argument_that_is_no_model_suggests_the_prompt_option():
    done = chat("why")
    assert done.returncode == 1
    assert "with -p" in done.stderr


def test_with_no_model_the_last_one_answers():
    assert chat("-m", "t/thinker", "3", "+", "4").stdout == "Seven\n"
    assert chat("-p", "again").stdout == "Seven\n"
    assert fireside("run", "t/plain", input="hi").stdout == "Hello\n"
    assert chat(input="again").stdout == "Hello\n"


def test_a_preset_gives_the_model_and_system_prompt_and_flags_beat_it(home):
    (home / "config.toml").write_text('threads = 1\n[presets.p]\nmodel="t/plain"\nsystem="@seen"')
    assert chat("p", "hi").stdout == "Seen\n"
    assert chat("p", "hi", "-s", "Be brief").stdout == "Hello\n"


def test_a_preset_may_pick_an_adapter(home):
    (home / "config.toml").write_text('threads = 1\n[presets.p]\nmodel = "t/plain+sql"')
    assert "t/plain has no adapter of that name" in chat("p", "hi").stderr
    assert json.loads(fireside("show", "p", "--json").stdout)["name"] == "t/plain"


def test_load_options_reload_the_model_and_say_so():
    chat("t/thinker", "hi")
    done = chat("t/thinker", "hi", "--ctx", 5000, "--parallel", 2, "--kv-type", "q8_0")
    assert done.stdout == "Seven\n" and "reload" in done.stderr
    assert [(m.ctx, m.parallel) for m in client.ps() if m.name == "t/thinker"] == [(5000, 2)]
    fireside("stop", "t/thinker")


def test_a_template_file_replaces_the_models_own(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf@seen {{ messages[-1].content }}\r\n>")
    assert chat("t/plain", "hi", "--template", tmp_path / "t.jinja").stdout == "Seen\n"


def test_extract_keeps_the_first_code_block():
    assert chat("t/plain", "@code", "-x").stdout == "x = 1\n"
    none = chat("t/plain", "hi", "-x")
    assert (none.returncode, none.stdout) == (1, "")
    assert "Hello" in none.stderr and "no code block" in none.stderr


def test_choices_and_schemas_constrain_the_answer(tmp_path):
    choices = ['say "é"', "a\\b"]
    assert chat("t/thinker", "?", "--choices", ", ".join(choices)).stdout[:-1] in choices
    (tmp_path / "s.json").write_bytes(b"\xef\xbb\xbf" + SCHEMA.replace(" ", "\r\n").encode())
    answer = chat("t/thinker", "?", "--schema", tmp_path / "s.json").stdout
    assert isinstance(json.loads(answer)["n"], int)


@pytest.mark.parametrize("schema", ['{"age": "integer"}', '{"required": ["age"]}'])
def test_a_schema_that_constrains_nothing_is_refused(schema):
    done = chat("t/plain", "?", "--schema", schema)
    assert done.returncode == 2 and 'no "type"' in done.stderr


def test_an_answer_is_checked_against_the_rules_that_no_grammar_enforces():
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2}
    assert chat("t/plain", "?", "--schema", json.dumps(schema)).returncode == 0
    done = chat("t/plain", "?", "--schema", json.dumps(schema | {"uniqueItems": True}))
    assert done.returncode == 1 and "uniqueItems" in done.stderr


def test_a_reply_that_the_context_cuts_fails():
    done = chat("t/plain", "@loop", "--ctx", 128)
    assert done.returncode == 1 and "the context filled up" in done.stderr


@pytest.mark.posix("needs a POSIX shell")
def test_a_closed_stderr_does_not_reach_stdout():
    command = f'"{FIRESIDE}" chat t/plain hi -n 1 --no-stdin 2>&-'
    assert subprocess.check_output(command, shell=True, text=True) == "Hel\n"


def test_single_replies_are_saved_only_when_asked_or_continued():
    before = len(chats.summaries())
    chat("t/plain", "not kept")
    assert len(chats.summaries()) == before
    chat("t/plain", "@seen", "--save", "-s", "Be brief")
    first = chats.last().id
    assert chat("-c", "And then?").stdout == "Seen\n"
    assert chat("-c", "not kept", "--no-save").stdout == "Seen\n"
    assert chat("t/thinker", "--resume", first, "Go on").stdout == "Seven\n"
    saved = chats.load(first)
    assert [m.text for m in saved.messages[::2]] == ["@seen", "And then?", "Go on"]
    assert (saved.model, saved.system) == ("t/thinker", "Be brief")
    assert len(chats.summaries()) == before + 1


def test_a_long_prompt_is_cached_on_disk_unless_kept_out():
    def entries():
        return json.loads(fireside("cache", "--json").stdout)["entries"]

    fireside("cache", "clear")
    chat("t/plain", "--no-disk-cache", input="a" * 3000)
    chat("t/plain", "--no-save", input="b" * 3000)
    fireside("stop")
    assert entries() == 0
    chat("t/plain", input="c" * 3000)
    fireside("stop")
    assert entries() == 1
    again = json.loads(chat("t/plain", "--json", input="c" * 3000).stdout)
    assert again["usage"]["cached_tokens"] > 2500
    fireside("cache", "clear")
    assert entries() == 0


def test_resuming_a_chat_that_outgrew_its_context_says_what_is_left_out():
    messages = [Message(role, ["x" * 200]) for role in ["user", "assistant"] * 4]
    chats.Chat("t/plain", messages=[Message("user", ["@seen"]), *messages[1:]]).save()
    # First the cut itself, then a call that makes none.
    for _ in range(2):
        done = chat("-c", "hi", "--ctx", 1024, "--truncate")
        assert done.stdout == "Hello\n"
        assert "no longer sees the first 3 turns; --ctx N" in done.stderr
    done = chat("-c", "hi", "--ctx", 4096)
    assert done.stdout == "Seen\n" and "warning" not in done.stderr
    assert len(chats.last().messages) == 14
    fireside("stop", "t/plain")


@pytest.mark.parametrize("loaded", [False, True], ids=["server stopped", "server running"])
def test_deleting_a_chat_clears_its_cached_prompts_and_no_others(loaded):
    def cached(letter):
        done = chat("t/plain", "--json", "--no-save", input=letter * 3000)
        return json.loads(done.stdout)["usage"]["cached_tokens"]

    fireside("cache", "clear")
    chat("t/plain", "--save", input="k" * 3000)
    kept = chats.last().id
    chat("t/plain", "--save", input="d" * 3000)
    deleted = chats.last().id
    fireside("stop")
    assert disk.files(deleted)
    if loaded:
        chat("-c", "Go on")
    assert fireside("history", "delete", deleted).returncode == 0
    assert not disk.files(deleted)
    assert cached("d") < 100
    fireside("stop")
    assert disk.files().keys() == disk.files(kept).keys() != set()


def start_endless_reply():
    process = start("chat", "t/plain", "@loop", stdin=subprocess.DEVNULL)
    assert process.stdout.readline() == "again\n"
    return process


def test_a_closed_pipe_stops_the_work_quietly():
    process = start_endless_reply()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
    wait_for(lambda: num_running() == 0)


def test_an_interrupt_ends_with_130_and_no_traceback():
    process = start_endless_reply()
    interrupt(process)
    assert (process.communicate()[1], process.returncode) == ("", 130)
    wait_for(lambda: num_running() == 0)


@pytest.mark.parametrize("victim", ["engine", "server"])
def test_a_death_mid_reply_fails_and_the_next_call_works(victim):
    chat("t/plain", "hi")
    server = background_server()
    process = start_endless_reply()
    for each in server.children() if victim == "engine" else [server]:
        each.kill()
    error = process.communicate()[1]
    assert process.returncode == 1
    assert error.startswith("error: ") and "Traceback" not in error
    assert chat("t/plain", "hi").stdout == "Hello\n"


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_full_disk_under_stdout_is_a_plain_error():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = start("chat", "t/plain", "hi", "--no-stdin", stdout=full)
    assert process.communicate()[1] == "error: No space left on device\n"
    assert process.returncode == 1


def test_the_piped_path_imports_nothing_heavy():
    chat("t/plain", "warm")
    done = chat("t/plain", input="hi", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    heavy = {"aiohttp", "asyncio", "filelock", "gguf", "http", "huggingface_hub", "jinja2"}
    heavy |= {"llama_cpp", "numpy", "PIL", "prompt_toolkit", "psutil", "pydantic", "rich"}
    heavy |= {"anyio", "mcp", "pathspec", "sqlite3", "ssl"}
    assert done.stdout == "Hello\n" and "typer" in imported
    assert imported & heavy == set()


def test_thousands_of_choices_work_from_an_argument_or_a_file(tmp_path):
    # The model's own answer is among them, and so are its beginning and a longer one.
    def choices(count):
        return [*(f"label {n}" for n in range(count)), "H", "Hello", "Hello there"]

    assert chat("t/plain", "?", "--choices", ",".join(choices(2000))).stdout == "Hello\n"
    (tmp_path / "labels").write_text("\r\n".join(choices(20_000)))
    assert chat("t/plain", "?", "--choices", tmp_path / "labels").stdout == "Hello\n"
    (tmp_path / "labels").write_text("a, b\n\nc, d\n")
    assert chat("t/plain", "?", "--choices", tmp_path / "labels").stdout in ("a, b\n", "c, d\n")


def test_a_quick_pipe_on_a_terminal_imports_neither_rich_nor_another_command():
    chat("t/plain", "warm")
    script = (
        "import sys; from fireside.cli import root; from fireside.cli.terminal import progress;"
        # However slow the machine is, this call counts as quick.
        "progress.SHOW_DELAY_S = 1000; root.run();"
        "print([name for name in sys.modules if name == 'rich' or '.commands.' in name])"
    )
    pipe = f'yes | head -2000 | "$0" -c "{script}" chat t/plain --no-save | cat'
    with Terminal(["sh", "-c", pipe, sys.executable]) as terminal:
        terminal.wait()
        assert terminal.text == "Hello\n['fireside.cli.commands.chat']"
