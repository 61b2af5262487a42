"""How each model family marks its thinking blocks and tool calls, as rows of data."""

from typing import Any, Literal

from msgspec import Struct


class ThinkingStyle(Struct, frozen=True):
    """The markers around a model's thinking block and its answer.

    A reply reads: `opener`, the thinking, `closer`, `next_message`, `answer_opener`, the answer.
    """

    name: str
    opener: str
    closer: str
    # Starts the next message, in formats such as harmony where the thinking block, the answer and
    # each tool call are separate messages.
    next_message: str = ""
    answer_opener: str = ""
    # Other markers around an answer, which the parser strips. The first one closes the answer.
    answer_tags: tuple[str, ...] = ()
    # Template variables that turn thinking on or off, besides `enable_thinking` and `thinking`.
    on_variables: dict[str, Any] = {}
    off_variables: dict[str, Any] = {}
    # Text that a template must also contain, to tell this style from others with the same markers.
    signature: str = ""


class ToolCallFormat(Struct, frozen=True):
    """The syntax of a model's tool calls.

    A run of calls reads: `prefix`, each `call` with `separator` between them, `suffix`. `call` has
    the slots NAME, ID, INDEX and ARGS, and `argument` has KEY, TYPE and VALUE. Calls are written
    exactly as spelled here, and parsed with any whitespace.
    """

    name: str
    call: str
    prefix: str = ""
    # None means that a reply holds one call at most.
    separator: str | None = ""
    suffix: str = ""
    # The syntax of ARGS: a JSON object, one `argument` after another, or a Gemma or Python literal.
    notation: Literal["json", "tags", "gemma", "python"] = "json"
    argument: str = ""
    # What fills the TYPE slot for a string, and for any other value. In a format with no TYPE slot,
    # a value's type comes from the tool's schema.
    type_names: tuple[str, str] | None = None
    # If set, lists and objects are written as nested tags, each with this text before it.
    nested_prefix: str = ""
    # Variants of `prefix`, `call` and `argument` that models write and the parser accepts.
    alt_prefixes: tuple[str, ...] = ()
    alt_calls: tuple[str, ...] = ()
    alt_arguments: tuple[str, ...] = ()
    # True if no marker sets a call apart from text. A call then counts only at a message's start.
    anchored: bool = False
    # True if its models often write malformed calls, so that a grammar always constrains them.
    needs_grammar: bool = False
    # The text that starts a reply which is not a call.
    answer_prefix: str = ""
    # The pattern of call ids that the model needs. HASH is nine letters and digits.
    id_format: str = "ID"
    # Text that identifies the format in a template that lists tools but never renders a call.
    signature: str = ""

    @property
    def calls(self) -> tuple[str, ...]:
        return (self.call, *self.alt_calls)


# A template's style is the first row whose markers and signature all occur in it.
THINKING_STYLES = [
    ThinkingStyle(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
        answer_tags=(
            "<|end|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>ID<|message|>",
        ),
        off_variables={"reasoning_effort": "low"},
    ),
    ThinkingStyle(
        "Muse",
        " to=self<|message|>",
        "<|eom|>",
        next_message="<|start|>assistant",
        answer_opener=" to=user<|message|>",
        answer_tags=("<|eom|>",),
    ),
    ThinkingStyle(
        "Solar",
        "<|think|>",
        "<|end|>",
        next_message="<|begin|>assistant",
        answer_opener="<|content|>",
        answer_tags=("<|end|>",),
        off_variables={"reasoning_effort": "low"},
    ),
    ThinkingStyle(
        "Inkling",
        "<|content_thinking|>",
        "<|end_message|>",
        next_message="<|message_model|>",
        answer_opener="<|content_text|>",
        answer_tags=("<|end_message|>",),
        off_variables={"reasoning_effort": "none"},
    ),
    ThinkingStyle(
        "Kimi K3",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        next_message="<|open|>response<|sep|>",
        answer_tags=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ThinkingStyle(
        "Command",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_opener="<|START_TEXT|>",
        answer_tags=("<|END_TEXT|>",),
        off_variables={"reasoning": False},
    ),
    ThinkingStyle(
        "Command R",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_opener="<|START_RESPONSE|>",
        answer_tags=("<|END_RESPONSE|>",),
    ),
    ThinkingStyle(
        "Apriel",
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        answer_tags=("[END FINAL RESPONSE]",),
    ),
    ThinkingStyle("Gemma 4", "<|channel>thought", "<channel|>"),
    ThinkingStyle("Mistral", "[THINK]", "[/THINK]"),
    ThinkingStyle("Apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    ThinkingStyle("Seed", "<seed:think>", "</seed:think>"),
    ThinkingStyle(
        "MiniMax M3",
        "<mm:think>",
        "</mm:think>",
        on_variables={"thinking_mode": "enabled"},
        off_variables={"thinking_mode": "disabled"},
    ),
    ThinkingStyle(
        "Hunyuan",
        "<think:opensource>",
        "</think:opensource>",
        on_variables={"reasoning_effort": "high"},
        off_variables={"reasoning_effort": "no_think"},
    ),
    ThinkingStyle("K2", "<ifm|think>", "</ifm|think>"),
    ThinkingStyle("K2 fast", "<ifm|think_fast>", "</ifm|think_fast>"),
    ThinkingStyle("K2 faster", "<ifm|think_faster>", "</ifm|think_faster>"),
    ThinkingStyle(
        "Granite",
        "<think>",
        "</think>",
        answer_opener="<response>",
        answer_tags=("</response>",),
        signature="<response></response>",
    ),
    ThinkingStyle("think tags", "<think>", "</think>"),
]

_MINIMAX_M3_PREFIX = "]<]minimax[>["
_JSON_CALL = '{"name": "NAME", "arguments": ARGS}'
_ALT_JSON = (
    '{"name": "NAME", "parameters": ARGS}',
    '{"arguments": ARGS, "name": "NAME"}',
    '{"name": "NAME"}',
    '{"name": "NAME", "arguments": null}',
)


def _json_list(name: str, prefix: str, suffix: str = "", **options: Any) -> ToolCallFormat:
    return ToolCallFormat(
        name, _JSON_CALL, f"{prefix}[", ", ", f"]{suffix}", alt_calls=_ALT_JSON, **options
    )


def _dsml(name: str, block: str) -> ToolCallFormat:
    return ToolCallFormat(
        name,
        '<｜DSML｜invoke name="NAME">\nARGS</｜DSML｜invoke>\n',
        prefix=f"<｜DSML｜{block}>\n",
        suffix=f"</｜DSML｜{block}>",
        notation="tags",
        argument='<｜DSML｜parameter name="KEY" string="TYPE">VALUE</｜DSML｜parameter>\n',
        type_names=("true", "false"),
    )


# Also the generic format, which fireside teaches a model whose template has no tool support.
HERMES = ToolCallFormat(
    "Hermes JSON",
    f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    separator="\n",
    alt_calls=tuple(f"<tool_call>{call}</tool_call>" for call in _ALT_JSON),
    signature="<tool_call>",
)

# A template's format is the first row that matches how it renders a call.
TOOL_CALL_FORMATS = [
    HERMES,
    ToolCallFormat(
        "Qwen XML",
        "<tool_call>\n<function=NAME>\nARGS</function>\n</tool_call>",
        separator="\n",
        notation="tags",
        argument="<parameter=KEY>\nVALUE\n</parameter>\n",
        alt_calls=(
            "<function=NAME>ARGS</function></tool_call>",
            "<function=NAME>ARGS</function>",
        ),
    ),
    ToolCallFormat(
        "Seed XML",
        "<seed:tool_call>\n<function=NAME>\nARGS</function>\n</seed:tool_call>",
        separator="\n",
        notation="tags",
        argument="<parameter=KEY>VALUE</parameter>\n",
    ),
    ToolCallFormat(
        "GLM 4.5",
        "<tool_call>NAME\nARGS</tool_call>",
        separator="\n",
        notation="tags",
        argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    ),
    ToolCallFormat(
        "GLM 4.7",
        "<tool_call>NAMEARGS</tool_call>",
        notation="tags",
        argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    ),
    ToolCallFormat(
        "K2",
        "<ifm|tool_call>NAME\nARGS</ifm|tool_call>\n",
        prefix="<ifm|tool_calls>\n",
        suffix="</ifm|tool_calls>",
        notation="tags",
        argument="<ifm|arg_key>KEY</ifm|arg_key>\n<ifm|arg_value>VALUE</ifm|arg_value>\n",
    ),
    ToolCallFormat(
        "Hunyuan",
        "<tool_call:opensource>NAME<tool_sep:opensource>\nARGS</tool_call:opensource>\n",
        prefix="<tool_calls:opensource>\n",
        suffix="</tool_calls:opensource>",
        notation="tags",
        argument="<arg_key:opensource>KEY</arg_key:opensource>\n"
        "<arg_value:opensource>VALUE</arg_value:opensource>\n",
    ),
    ToolCallFormat(
        "MiniMax M2",
        '<invoke name="NAME">\nARGS</invoke>\n',
        prefix="<minimax:tool_call>\n",
        suffix="</minimax:tool_call>",
        notation="tags",
        argument='<parameter name="KEY">VALUE</parameter>\n',
    ),
    ToolCallFormat(
        "MiniMax M3",
        f'{_MINIMAX_M3_PREFIX}<invoke name="NAME">ARGS{_MINIMAX_M3_PREFIX}</invoke>\n',
        prefix=f"{_MINIMAX_M3_PREFIX}<tool_call>\n",
        suffix=f"{_MINIMAX_M3_PREFIX}</tool_call>",
        notation="tags",
        argument=f"{_MINIMAX_M3_PREFIX}<KEY>VALUE{_MINIMAX_M3_PREFIX}</KEY>",
        nested_prefix=_MINIMAX_M3_PREFIX,
    ),
    ToolCallFormat(
        "MiniCPM",
        '<function name="NAME">ARGS</function>',
        separator="\n",
        notation="tags",
        argument='<param name="KEY">VALUE</param>',
        alt_arguments=('<param name="KEY"><![CDATA[VALUE]]></param>',),
    ),
    ToolCallFormat(
        "Muse",
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n'
        "ARGS</atem:invoke>\n</atem:function_calls>",
        separator="<|eom|><|start|>assistant",
        notation="tags",
        argument='<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        anchored=True,
    ),
    ToolCallFormat(
        "Kimi K3",
        '<|open|>call tool="NAME" index="INDEX"<|sep|>ARGS<|close|>call<|sep|>',
        prefix="<|close|>response<|sep|><|open|>tools<|sep|>",
        suffix="<|close|>tools<|sep|><|close|>message<|sep|>",
        notation="tags",
        argument='<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>',
        type_names=("string", ""),
    ),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    ToolCallFormat(
        "DeepSeek R1",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGS\n```<｜tool▁call▁end｜>",
        prefix="<｜tool▁calls▁begin｜>",
        separator="\n",
        suffix="<｜tool▁calls▁end｜>",
    ),
    ToolCallFormat(
        "DeepSeek V3.1",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>",
        prefix="<｜tool▁calls▁begin｜>",
        suffix="<｜tool▁calls▁end｜>",
    ),
    ToolCallFormat(
        "Kimi K2",
        "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGS<|tool_call_end|>",
        prefix="<|tool_calls_section_begin|>",
        suffix="<|tool_calls_section_end|>",
        id_format="functions.NAME:INDEX",
    ),
    ToolCallFormat(
        "harmony",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGS",
        separator=None,
        alt_calls=(
            " to=functions.NAME<|channel|>ID json<|message|>ARGS",
            " to=functions.NAME<|channel|>ID <|constrain|> json<|message|>ARGS",
            " to=functions.NAME<|channel|>ID<|message|>ARGS",
            "<|channel|>ID to=functions.NAME <|constrain|> json<|message|>ARGS",
            "<|channel|>ID to=functions.NAME json<|message|>ARGS",
            "<|channel|>ID to=functions.NAME<|message|>ARGS",
        ),
        anchored=True,
    ),
    ToolCallFormat(
        "Solar",
        "<|tool_call:begin|>ID<|tool_call:name|>NAME<|tool_call:args|>ARGS<|tool_call:end|>",
        prefix="<|tool_calls|>",
    ),
    ToolCallFormat(
        "Inkling",
        'NAME<|content_invoke_tool_json|>{"name":"NAME","args":ARGS}<|end_message|>',
        separator="<|message_model|>",
        anchored=True,
    ),
    ToolCallFormat("Gemma 4", "<|tool_call>call:NAMEARGS<tool_call|>", notation="gemma"),
    ToolCallFormat(
        "Python",
        "NAMEARGS",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
        notation="python",
        signature="List of tools:",
    ),
    ToolCallFormat("Mistral", "[TOOL_CALLS]NAME[ARGS]ARGS", id_format="HASH"),
    ToolCallFormat(
        "Mistral with ids",
        "[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGS",
        alt_calls=("[TOOL_CALLS]NAME[ARGS]ARGS",),
        id_format="HASH",
    ),
    ToolCallFormat(
        "Mistral Nemo",
        _JSON_CALL,
        "[TOOL_CALLS][",
        ", ",
        "]",
        alt_calls=('{"name": "NAME", "arguments": ARGS, "id": "ID"}',),
        id_format="HASH",
    ),
    ToolCallFormat(
        "Command",
        '{"tool_call_id": "INDEX", "tool_name": "NAME", "parameters": ARGS}',
        "<|START_ACTION|>[\n    ",
        ",\n    ",
        "\n]<|END_ACTION|>",
    ),
    ToolCallFormat(
        "Command R+",
        '{"tool_name": "NAME", "parameters": ARGS}',
        "Action:\n```json\n[\n    ",
        ",\n    ",
        "\n]\n```",
    ),
    ToolCallFormat("Apertus", '{"NAME": ARGS}', "<|tools_prefix|>[", ", ", "]<|tools_suffix|>"),
    ToolCallFormat("MiniMax M1", _JSON_CALL, "<tool_calls>\n", "\n", "\n</tool_calls>"),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("FireFunction", " functools"),
    # Granite 3.1 writes the marker as plain text. Both it and 3.3 leave out the tool's name or
    # invent its result, so they need a grammar.
    _json_list(
        "Granite 3",
        "<|tool_call|>",
        signature="<|tool_call|>",
        alt_prefixes=("<tool_call>[",),
        needs_grammar=True,
    ),
    ToolCallFormat(
        "GigaChat 3", _JSON_CALL, "<|message_sep|>\n\nfunction call<|role_sep|>\n", None
    ),
    ToolCallFormat("GigaChat 3.1", _JSON_CALL, "<|function_call|>", None),
    ToolCallFormat("Functionary 3.1", "<function=NAME>ARGS</function>"),
    ToolCallFormat(
        "Functionary 3.2", "NAME\nARGS", separator=">>>", anchored=True, answer_prefix="all\n"
    ),
    ToolCallFormat(
        "Llama 3",
        '{"name": "NAME", "parameters": ARGS}',
        separator=None,
        alt_calls=(_JSON_CALL, '{"type": "function", "name": "NAME", "parameters": ARGS}'),
        anchored=True,
    ),
]
