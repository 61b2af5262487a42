"""How each family of models marks its thoughts and tool calls, as rows of data."""

from typing import Any, Literal

from msgspec import Struct


class ThoughtStyle(Struct, frozen=True):
    """A reply reads: `opener`, the thought, `closer`, `resume`, `answer`, the answer."""

    name: str
    opener: str
    closer: str
    # Starts the next message, in formats where a thought, an answer or a call is one of its own.
    resume: str = ""
    answer: str = ""
    # Other texts that frame an answer and are no part of it. The first one closes it.
    frames: tuple[str, ...] = ()
    # Template variables that switch thinking, beside `enable_thinking` and `thinking`.
    on: dict[str, Any] = {}
    off: dict[str, Any] = {}
    # Text that a template must hold too, for a style whose markers other families share.
    sign: str = ""


class CallForm(Struct, frozen=True):
    """Calls read: `before`, one `call` after another with `between`, `after`.

    The slots NAME, ID, INDEX and ARGS stand in `call`; KEY, TYPE and VALUE in `argument`. Calls
    are written exactly so, and read with any spacing.
    """

    name: str
    call: str
    before: str = ""
    # What stands between two calls. None means that a reply holds one call at most.
    between: str | None = ""
    after: str = ""
    # ARGS is a JSON object, a row of tagged arguments, or a literal in Gemma's or Python's syntax.
    notation: Literal["json", "tags", "gemma", "python"] = "json"
    argument: str = ""
    # The words in the TYPE slot: for a string, and for any other value. A form that has no such
    # slot leaves each value's type to the tool's schema.
    types: tuple[str, str] | None = None
    # If set, lists and objects are written as nested tags, each with this text before it.
    nested: str = ""
    # Other spellings of `before`, `call` and `argument` that models write.
    other_befores: tuple[str, ...] = ()
    other_calls: tuple[str, ...] = ()
    other_arguments: tuple[str, ...] = ()
    # True if no marker sets a call apart from text. A call then counts only at a message's start.
    anchored: bool = False
    # True if its models often botch a call that they have begun, so that a grammar must guide it.
    needs_grammar: bool = False
    # What a plain answer starts with.
    preface: str = ""
    # The spelling of call ids that the model needs, where HASH is nine letters and digits.
    id: str = "ID"
    # Text by which to know the form in a template that lists tools but never renders a call.
    sign: str = ""

    @property
    def calls(self) -> tuple[str, ...]:
        return (self.call, *self.other_calls)


# The first row whose opener, closer, answer and sign all occur in a template is its style.
THOUGHT_STYLES = [
    ThoughtStyle(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resume="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        frames=(
            "<|end|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>ID<|message|>",
        ),
        off={"reasoning_effort": "low"},
    ),
    ThoughtStyle(
        "Muse",
        " to=self<|message|>",
        "<|eom|>",
        resume="<|start|>assistant",
        answer=" to=user<|message|>",
        frames=("<|eom|>",),
    ),
    ThoughtStyle(
        "Solar",
        "<|think|>",
        "<|end|>",
        resume="<|begin|>assistant",
        answer="<|content|>",
        frames=("<|end|>",),
        off={"reasoning_effort": "low"},
    ),
    ThoughtStyle(
        "Inkling",
        "<|content_thinking|>",
        "<|end_message|>",
        resume="<|message_model|>",
        answer="<|content_text|>",
        frames=("<|end_message|>",),
        off={"reasoning_effort": "none"},
    ),
    ThoughtStyle(
        "Kimi K3",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        resume="<|open|>response<|sep|>",
        frames=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ThoughtStyle(
        "Command",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer="<|START_TEXT|>",
        frames=("<|END_TEXT|>",),
        off={"reasoning": False},
    ),
    ThoughtStyle(
        "Command R",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer="<|START_RESPONSE|>",
        frames=("<|END_RESPONSE|>",),
    ),
    ThoughtStyle(
        "Apriel",
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        frames=("[END FINAL RESPONSE]",),
    ),
    ThoughtStyle("Gemma 4", "<|channel>thought", "<channel|>"),
    ThoughtStyle("Mistral", "[THINK]", "[/THINK]"),
    ThoughtStyle("Apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    ThoughtStyle("Seed", "<seed:think>", "</seed:think>"),
    ThoughtStyle(
        "MiniMax M3",
        "<mm:think>",
        "</mm:think>",
        on={"thinking_mode": "enabled"},
        off={"thinking_mode": "disabled"},
    ),
    ThoughtStyle(
        "Hunyuan",
        "<think:opensource>",
        "</think:opensource>",
        on={"reasoning_effort": "high"},
        off={"reasoning_effort": "no_think"},
    ),
    ThoughtStyle("K2", "<ifm|think>", "</ifm|think>"),
    ThoughtStyle("K2 fast", "<ifm|think_fast>", "</ifm|think_fast>"),
    ThoughtStyle("K2 faster", "<ifm|think_faster>", "</ifm|think_faster>"),
    ThoughtStyle(
        "Granite",
        "<think>",
        "</think>",
        answer="<response>",
        frames=("</response>",),
        sign="<response></response>",
    ),
    ThoughtStyle("think tags", "<think>", "</think>"),
]

_M3 = "]<]minimax[>["
_JSON = '{"name": "NAME", "arguments": ARGS}'
_OTHER_JSON = (
    '{"name": "NAME", "parameters": ARGS}',
    '{"arguments": ARGS, "name": "NAME"}',
    '{"name": "NAME"}',
    '{"name": "NAME", "arguments": null}',
)


def _json_list(name: str, before: str, after: str = "", **more: Any) -> CallForm:
    return CallForm(name, _JSON, f"{before}[", ", ", f"]{after}", other_calls=_OTHER_JSON, **more)


def _dsml(name: str, block: str) -> CallForm:
    return CallForm(
        name,
        '<｜DSML｜invoke name="NAME">\nARGS</｜DSML｜invoke>\n',
        before=f"<｜DSML｜{block}>\n",
        after=f"</｜DSML｜{block}>",
        notation="tags",
        argument='<｜DSML｜parameter name="KEY" string="TYPE">VALUE</｜DSML｜parameter>\n',
        types=("true", "false"),
    )


# Also the form that fireside teaches a model whose template knows no tools.
HERMES = CallForm(
    "Hermes JSON",
    f"<tool_call>\n{_JSON}\n</tool_call>",
    between="\n",
    other_calls=tuple(f"<tool_call>{call}</tool_call>" for call in _OTHER_JSON),
    sign="<tool_call>",
)

# The first row that spells a call as the template does is its form.
CALL_FORMS = [
    HERMES,
    CallForm(
        "Qwen XML",
        "<tool_call>\n<function=NAME>\nARGS</function>\n</tool_call>",
        between="\n",
        notation="tags",
        argument="<parameter=KEY>\nVALUE\n</parameter>\n",
        other_calls=(
            "<function=NAME>ARGS</function></tool_call>",
            "<function=NAME>ARGS</function>",
        ),
    ),
    CallForm(
        "Seed XML",
        "<seed:tool_call>\n<function=NAME>\nARGS</function>\n</seed:tool_call>",
        between="\n",
        notation="tags",
        argument="<parameter=KEY>VALUE</parameter>\n",
    ),
    CallForm(
        "GLM 4.5",
        "<tool_call>NAME\nARGS</tool_call>",
        between="\n",
        notation="tags",
        argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    ),
    CallForm(
        "GLM 4.7",
        "<tool_call>NAMEARGS</tool_call>",
        notation="tags",
        argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    ),
    CallForm(
        "K2",
        "<ifm|tool_call>NAME\nARGS</ifm|tool_call>\n",
        before="<ifm|tool_calls>\n",
        after="</ifm|tool_calls>",
        notation="tags",
        argument="<ifm|arg_key>KEY</ifm|arg_key>\n<ifm|arg_value>VALUE</ifm|arg_value>\n",
    ),
    CallForm(
        "Hunyuan",
        "<tool_call:opensource>NAME<tool_sep:opensource>\nARGS</tool_call:opensource>\n",
        before="<tool_calls:opensource>\n",
        after="</tool_calls:opensource>",
        notation="tags",
        argument="<arg_key:opensource>KEY</arg_key:opensource>\n"
        "<arg_value:opensource>VALUE</arg_value:opensource>\n",
    ),
    CallForm(
        "MiniMax M2",
        '<invoke name="NAME">\nARGS</invoke>\n',
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
        notation="tags",
        argument='<parameter name="KEY">VALUE</parameter>\n',
    ),
    CallForm(
        "MiniMax M3",
        f'{_M3}<invoke name="NAME">ARGS{_M3}</invoke>\n',
        before=f"{_M3}<tool_call>\n",
        after=f"{_M3}</tool_call>",
        notation="tags",
        argument=f"{_M3}<KEY>VALUE{_M3}</KEY>",
        nested=_M3,
    ),
    CallForm(
        "MiniCPM",
        '<function name="NAME">ARGS</function>',
        between="\n",
        notation="tags",
        argument='<param name="KEY">VALUE</param>',
        other_arguments=('<param name="KEY"><![CDATA[VALUE]]></param>',),
    ),
    CallForm(
        "Muse",
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n'
        "ARGS</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        notation="tags",
        argument='<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        anchored=True,
    ),
    CallForm(
        "Kimi K3",
        '<|open|>call tool="NAME" index="INDEX"<|sep|>ARGS<|close|>call<|sep|>',
        before="<|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|><|close|>message<|sep|>",
        notation="tags",
        argument='<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>',
        types=("string", ""),
    ),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    CallForm(
        "DeepSeek R1",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGS\n```<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        between="\n",
        after="<｜tool▁calls▁end｜>",
    ),
    CallForm(
        "DeepSeek V3.1",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
    CallForm(
        "Kimi K2",
        "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGS<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
        id="functions.NAME:INDEX",
    ),
    CallForm(
        "harmony",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGS",
        between=None,
        other_calls=(
            " to=functions.NAME<|channel|>ID json<|message|>ARGS",
            " to=functions.NAME<|channel|>ID <|constrain|> json<|message|>ARGS",
            " to=functions.NAME<|channel|>ID<|message|>ARGS",
            "<|channel|>ID to=functions.NAME <|constrain|> json<|message|>ARGS",
            "<|channel|>ID to=functions.NAME json<|message|>ARGS",
            "<|channel|>ID to=functions.NAME<|message|>ARGS",
        ),
        anchored=True,
    ),
    CallForm(
        "Solar",
        "<|tool_call:begin|>ID<|tool_call:name|>NAME<|tool_call:args|>ARGS<|tool_call:end|>",
        before="<|tool_calls|>",
    ),
    CallForm(
        "Inkling",
        'NAME<|content_invoke_tool_json|>{"name":"NAME","args":ARGS}<|end_message|>',
        between="<|message_model|>",
        anchored=True,
    ),
    CallForm("Gemma 4", "<|tool_call>call:NAMEARGS<tool_call|>", notation="gemma"),
    CallForm(
        "Python",
        "NAMEARGS",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
        notation="python",
        sign="List of tools:",
    ),
    CallForm("Mistral", "[TOOL_CALLS]NAME[ARGS]ARGS", id="HASH"),
    CallForm(
        "Mistral with ids",
        "[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGS",
        other_calls=("[TOOL_CALLS]NAME[ARGS]ARGS",),
        id="HASH",
    ),
    CallForm(
        "Mistral Nemo",
        _JSON,
        "[TOOL_CALLS][",
        ", ",
        "]",
        other_calls=('{"name": "NAME", "arguments": ARGS, "id": "ID"}',),
        id="HASH",
    ),
    CallForm(
        "Command",
        '{"tool_call_id": "INDEX", "tool_name": "NAME", "parameters": ARGS}',
        "<|START_ACTION|>[\n    ",
        ",\n    ",
        "\n]<|END_ACTION|>",
    ),
    CallForm(
        "Command R+",
        '{"tool_name": "NAME", "parameters": ARGS}',
        "Action:\n```json\n[\n    ",
        ",\n    ",
        "\n]\n```",
    ),
    CallForm("Apertus", '{"NAME": ARGS}', "<|tools_prefix|>[", ", ", "]<|tools_suffix|>"),
    CallForm("MiniMax M1", _JSON, "<tool_calls>\n", "\n", "\n</tool_calls>"),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("FireFunction", " functools"),
    # 3.1 spells the marker as text, and both leave out names or write the tool's result too.
    _json_list(
        "Granite 3",
        "<|tool_call|>",
        sign="<|tool_call|>",
        other_befores=("<tool_call>[",),
        needs_grammar=True,
    ),
    CallForm("GigaChat 3", _JSON, "<|message_sep|>\n\nfunction call<|role_sep|>\n", None),
    CallForm("GigaChat 3.1", _JSON, "<|function_call|>", None),
    CallForm("Functionary 3.1", "<function=NAME>ARGS</function>"),
    CallForm("Functionary 3.2", "NAME\nARGS", between=">>>", anchored=True, preface="all\n"),
    CallForm(
        "Llama 3",
        '{"name": "NAME", "parameters": ARGS}',
        between=None,
        other_calls=(_JSON, '{"type": "function", "name": "NAME", "parameters": ARGS}'),
        anchored=True,
    ),
]
