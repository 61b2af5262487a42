import re
from pathlib import Path

import pytest

from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.presets import CommandOptions, Preset
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import LoadOptions, Sampling
from fireside.templates.conversation import Conversation

PAGE = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
EXAMPLE = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def file(home):
    return home / "config.toml"


def test_no_file_means_no_settings(file):
    file.unlink()
    assert config.preset("m") == Preset("m")
    assert config.preset_names() == []
    assert config.default_model() == ""


@pytest.mark.parametrize(
    "saved",
    [EXAMPLE, "\ufeff" + EXAMPLE, EXAMPLE.replace("\n", "\r\n"), EXAMPLE.replace("_pen", "-Pen")],
    ids=["clean", "byte-order mark", "CRLF", "spelled as a flag"],
)
def test_the_manuals_example_however_it_is_saved(file, saved):
    file.write_bytes(saved.encode())
    assert config.default_model() == "smollm2"
    assert config.preset("reviewer") == Preset(
        "smollm2",
        "You review code. Name the worst problem first.\n",
        sampling=Sampling(temperature=0.2),
        load=LoadOptions(ctx=4096, threads=1),
    )
    assert config.preset("smollm2:135m").model == "smollm2:135m"
    assert config.preset("smollm2:135m").sampling == Sampling(repeat_penalty=1.1)
    assert config.preset("other") == Preset("other", load=LoadOptions(threads=1))


def test_a_file_that_powershell_saved(file):
    file.write_text("system = 'Grüße'\r\n", encoding="utf-16")
    assert config.preset("m").system == "Grüße"


def test_the_manual_lists_every_key():
    assert [key for key in config.KEYS if f"`{key}`" not in PAGE] == []


def test_a_preset_beats_the_defaults_and_edits_count_at_once(file):
    file.write_text("seed = 1\ntop_k = 5\n[presets.p]\nseed = 2\n")
    assert config.preset("p").sampling == Sampling(seed=2, top_k=5)
    file.write_text("seed = 1\ntop_k = 5\n[presets.p]\nseed = 3\n")
    assert config.preset("p").sampling.seed == 3


def test_paths_are_relative_to_the_file(file):
    file.write_text(
        '[presets.p]\nmodel = "./m.gguf"\ndraft = "o/r/d.gguf"\nmmproj = "~/v.gguf"\n'
        'lora = { Sql-1 = "a.gguf" }\n'
    )
    preset = config.preset("p")
    assert preset.model == str(file.parent / "m.gguf")
    assert preset.load == LoadOptions(
        draft="o/r/d.gguf",
        mmproj=str(Path.home() / "v.gguf"),
        lora={"Sql-1": str(file.parent / "a.gguf")},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"temprature = 1", "unknown key `temprature`; did you mean `temperature`?"),
        (b"[presets.p]\nsytem = 'x'", "[presets.p]: unknown key `sytem`; did you mean `system`?"),
        (b"[preset.p]\nseed = 1", "did you mean `presets`?"),
        (b"[presets.qwen3.5]\nseed = 1", '[presets."NAME"] if NAME holds a dot'),
        (b"num_ctx = 1", "here it is called `ctx`"),
        (b"colour = 1", "the keys are model, system"),
        (b"[serve]\nport = 1", "its keys go at the top of the file"),
        (b"[presets.p]\nport = 1", "an option of `fireside serve`, not of a preset; move it"),
        (b"prompt = 'x'", "`prompt` cannot be a default; put it under [presets.NAME]"),
        (b"[presets.p]\nschema = 'a'\nchoices = 'a,b'", "both shape the answer"),
        (b"[mcpServers.a]\ncommand = 'x'", "an MCP server begins with [mcp.NAME]"),
        (b"[mcp.a]\ncomand = 'x'", "[mcp.a] is wrong: Object contains unknown field `comand`"),
        (b"[mcp.a]", "must be either a command or a URL"),
        (b"[presets]\nseed = 1", "begin each with [presets.NAME]"),
        (b"[presets.'a+b']", "`+` in a name picks an adapter"),
        (b"temperature = 3", "`temperature` is wrong: expected `float` <= 2.0"),
        (b"ctx = '8k'", "`ctx` is wrong: expected `int`, got `str`"),
        (b"top_p = 1\ntop-p = 1", "`top_p` is set twice"),
        (b"\nmodel = smollm2", "is not valid TOML: Invalid value (at line 2"),
        (b"a = " + b"[" * 5000, "is not valid TOML"),
        (b"seed = " + b"9" * 5000, "is not valid TOML"),
        (b"temperature = 0x" + b"f" * 5000, "`temperature` is wrong"),
        (b"ctx = 0x" + b"f" * 5000, "`ctx` is wrong"),
        (b"top_p = nan", "`top_p` is wrong"),
        (b"model = 1979-05-27", "`model` is wrong"),
        (b"a" + b".a" * 400_000 + b" = 1", "more than 100 dotted parts"),
        (rb'mmproj = "~\u0000"', "`mmproj` holds a NUL"),
        (rb'lora = { a = "\u0000" }', "`lora` holds a NUL"),
        (rb'workers = ["\u0000"]', "`workers` holds a NUL"),
        (bytes(range(256)), "is not text"),
        (b"#" * 1_000_001, "is larger than 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(file, text, message):
    file.write_bytes(text)
    with pytest.raises(FiresideError) as caught:
        config.preset("m")
    assert str(file) in caught.value.message
    assert message in str(caught.value)


def test_a_preset_holds_the_flags_of_a_command_and_the_top_those_of_serve(file):
    file.write_text(
        'port = 9000\nstop = "END"\n[mcp.m]\ncommand = "run it"\ncwd = "here"\n[presets.p]\n'
        'prompt = "Why?"\nmax-tokens = 9\nfunctions = "f.py"\nschema = { type = "object" }\n'
    )
    read = config.read()
    assert read.serving.port == 9000
    assert read.mcp == {"m": config.McpServer("run it", cwd=str(file.parent / "here"))}
    preset = read.preset("p")
    assert preset.command == CommandOptions(prompt="Why?", schema={"type": "object"})
    assert preset.tools.functions == [str(file.parent / "f.py")]
    limited = preset.apply_limits(ChatRequest(Target("p"), ""))
    assert (limited.max_tokens, limited.stop) == (9, ["END"])
    own = ChatRequest(Target("p"), "", max_tokens=0, stop=["mine"])
    assert preset.apply_limits(own) == own


def test_a_preset_s_effort_or_switch_beats_the_other_at_the_top(home):
    def thinking(text):
        (home / "config.toml").write_text(text)
        conversation = config.preset("p").apply_thinking(Conversation([]))
        return conversation.think, conversation.effort

    assert thinking('think = false\n[presets.p]\neffort = "low"') == (None, "low")
    assert thinking('effort = "none"\n[presets.p]\nthink = true') == (True, None)
    thinking('[presets.p]\nthink_for = "1m30s"')
    assert config.preset("p").limits.think_for == 90
