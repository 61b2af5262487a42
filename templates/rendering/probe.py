"""Detects a chat template's capabilities and formats by rendering small probe conversations."""

import json
import re
from collections.abc import Callable
from datetime import date
from itertools import product
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, Template
from msgspec.structs import replace

from fireside.templates.conversation import EFFORTS, Call, Message, Tool
from fireside.templates.dialects import (
    HERMES,
    THINKING_STYLES,
    TOOL_CALL_FORMATS,
    ThinkingStyle,
    ToolCallFormat,
)
from fireside.templates.errors import LimitError, TemplateError
from fireside.templates.parsing.calls import fill_slots, format_arguments
from fireside.templates.prompt import SpecialTokens
from fireside.templates.rendering.capabilities import Capabilities
from fireside.templates.rendering.messages import MessageAdapter, tools_as_json
from fireside.templates.rendering.placeholders import Placeholders, longest_match_pattern
from fireside.templates.sandbox.environment import run_template

_TOOL = Tool(
    "probe_tool",
    "probe-description",
    {"properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]},
)
_ARGUMENTS = {"city": "Oslo"}
_CALLS = [
    Call("probeid01", _TOOL.name, json.dumps(_ARGUMENTS)),
    Call("probeid02", _TOOL.name, json.dumps({"city": "probe-second-call"})),
]
_SYSTEM = Message("system", ["probe-instruction"])
_USER = Message("user", ["probe-question"])
_ANSWER = Message("assistant", ["probe-answer"], "probe-thought")
_LATER_USER = Message("user", ["probe-later"])
_CALL_TURN = Message("assistant", calls=_CALLS[:1])
_RESULTS = [Message("tool", ["probe-result"], call_id=call.id) for call in _CALLS]
# TranslateGemma takes no text without its two languages.
_LANGUAGES = {"source_lang_code": "en", "target_lang_code": "en"}


class Spacing(NamedTuple):
    """The whitespace that a model was trained to write around its thinking tags."""

    before_closer: str = ""
    after_closer: str = ""
    # Between the opener and the closer of an empty thinking block.
    empty: str = ""
    before_opener: str = ""


def template_variables(
    caps: Capabilities,
    specials: SpecialTokens,
    messages: list[Any],
    tools: list[Any],
    extra: dict[str, Any],
) -> dict[str, Any]:
    """The variables to render a template with. `extra` cannot replace the standard ones."""
    variables = {
        "messages": messages,
        "add_generation_prompt": True,
        "bos_token": specials.bos,
        "eos_token": specials.eos,
        # FireFunction's name for the tools, and SmolLM3's.
        "functions": json.dumps(tools) if tools else "",
        "xml_tools": tools,
    }
    # FireFunction's name for the date, and Llama 3's. A request may give its own.
    today = date.today()
    dates = {"datetime": f"{today:%b %d %Y}", "date_string": f"{today:%d %b %Y}"}
    variables = dates | extra | variables
    if tools or caps.accepts_null_tools:
        variables["tools"] = tools or None
    return variables


class Probe:
    """Probes a template once, on construction. Its attributes hold the results."""

    def __init__(self, template: Template, source: str, specials: SpecialTokens) -> None:
        self._template = template
        self._specials = specials
        # The source and every probe's output, since some templates compute their markers.
        self.seen_text = source
        self._probing = True
        self.caps = Capabilities()
        self._probe_messages()
        self._probe_tools(source)
        self.efforts = self._probe_efforts() if "_effort" in source else {}
        self._probe_thinking()
        after_answer = self._render([_USER, _ANSWER, _LATER_USER]).partition(_ANSWER.text)[2]
        self.turn_separator = after_answer.partition(_LATER_USER.text)[0]
        self._probing = False

    def render_with_tool(self, tool: Tool) -> str:
        """The prompt that lists this tool, or "" if the template fails on it."""
        return self._render([_USER], tools=[tool])

    def _render(
        self, turns: list[Message], caps: Capabilities | None = None, **variables: Any
    ) -> str:
        """The prompt, or "" if the template refuses."""
        caps = caps or self.caps
        tools = variables.pop("tools", [])
        placeholders = Placeholders(longest_match_pattern([]), frozenset())
        messages = MessageAdapter(caps, None, placeholders).adapt(turns, [], _LANGUAGES)
        context = template_variables(
            caps, self._specials, messages, tools_as_json(tools), variables
        )
        context["add_generation_prompt"] = turns[-1].role != "assistant"
        try:
            text = run_template(self._template, context)
        except LimitError:
            raise
        except TemplateError:
            return ""
        if self._probing:
            self.seen_text += text
        return text

    def _update(self, **caps: Any) -> None:
        self.caps = replace(self.caps, **caps)

    def _probe_messages(self) -> None:
        for fields, blocks, null_tools in product(
            [(), (*_LANGUAGES,)], [False, True], [True, False]
        ):
            caps = Capabilities(
                needs_content_blocks=blocks,
                required_block_fields=fields,
                accepts_null_tools=null_tools,
            )
            if _USER.text in self._render([_USER], caps):
                self.caps = caps
                break
        self._update(supports_system_role=_SYSTEM.text in self._render([_SYSTEM, _USER]))
        late = self._render([_USER, _ANSWER, _SYSTEM, _LATER_USER])
        in_place = 0 <= late.find(_ANSWER.text) < late.find(_SYSTEM.text)
        # In Mistral's templates, the generation prompt is just the end of a user's turn.
        generation_prompt = late.rpartition(_LATER_USER.text)[2][-6:]
        in_place = in_place and self._render([_USER, _ANSWER, _SYSTEM]).endswith(generation_prompt)
        two_users = self._render([_USER, _LATER_USER])
        # A template with no system role gets instructions as a user turn, joined to the next one.
        alternates = _USER.text not in two_users or not self.caps.supports_system_role
        self._update(supports_late_system=in_place, needs_alternating_roles=alternates)

    def _probe_tools(self, source: str) -> None:
        self._update(renders_tools=_TOOL.description in self.render_with_tool(_TOOL))
        caps = self._find_call_capabilities()
        if caps is None:
            by_signature = [
                fmt for fmt in TOOL_CALL_FORMATS if fmt.signature and fmt.signature in source
            ]
            native = self.caps.renders_tools and bool(by_signature)
            self._update(call_format=by_signature[0] if native else HERMES, renders_calls=False)
            # SmolLM3's template renders a tool result like a user's message, so it needs our tags.
            as_user = self._render([_USER, _ANSWER, replace(_RESULTS[0], role="user")])
            marks_results = self._render([_USER, _ANSWER, _RESULTS[0]]) != as_user
            self._update(renders_tools=native, renders_results=native and marks_results)
            return
        self.caps = caps

        def shows(text: str, *turns: Message) -> bool:
            rendered = self._render([_USER, *turns], tools=[_TOOL])
            return text in rendered and _ARGUMENTS["city"] in rendered

        result = _RESULTS[0]
        self._update(renders_results=shows(result.text, _CALL_TURN, result))
        orphan = self._render([_USER, _ANSWER, result, _LATER_USER])
        self._update(renders_orphan_results=result.text in orphan)
        with_system = self._render([_SYSTEM, _USER, _CALL_TURN, result], tools=[_TOOL])
        self._update(system_needs_user_last=_SYSTEM.text not in with_system)
        both = replace(_CALL_TURN, calls=_CALLS)
        self._update(one_call_per_turn=not shows("probe-second-call", both, *_RESULTS))
        text_and_call = replace(_ANSWER, calls=_CALLS[:1])
        if not shows(_ANSWER.text, text_and_call, result):
            works_apart = shows(_ANSWER.text, _ANSWER, _CALL_TURN, result, _ANSWER, _LATER_USER)
            self._update(text_in_own_turn=works_apart)

    def _find_call_capabilities(self) -> Capabilities | None:
        """The first way of passing a call that the template renders in a known format."""
        for as_string, as_null in product([False, True], [False, True]):
            caps = replace(self.caps, needs_string_arguments=as_string, needs_null_content=as_null)
            rendered = self._render([_USER, _CALL_TURN], caps, tools=[_TOOL])
            # An exact match wins over one that ignores whitespace.
            for normalize in str, _strip_whitespace:
                text = normalize(rendered)
                for fmt in TOOL_CALL_FORMATS:
                    if _contains_call(fmt, text, normalize):
                        return replace(caps, call_format=fmt)
        return None

    def _probe_thinking(self) -> None:
        # Rendered first, so that `seen_text` has the tags that a template writes only in history.
        answered = self._render([_USER, _ANSWER], enable_thinking=True, thinking=True)
        self.styles = [style for style in THINKING_STYLES if self._has_markers(style)]
        # K2 opens another tag at each effort, and never spells out those tags' closers.
        for prompt in map(str.rstrip, self.efforts.values()):
            if not any(prompt.endswith(style.opener) for style in self.styles):
                self.styles += [s for s in THINKING_STYLES if prompt.endswith(s.opener)][:1]
        self.thinks = bool(self.styles)
        if not self.thinks:
            # A model may write thinking tags that only its vocabulary has.
            tokens = self._specials.tokens
            self.styles = [style for style in THINKING_STYLES if set(_markers(style)) <= tokens]
        # QwQ's template closes the block unless `enable_thinking` is set, and has no default.
        default = self._render([_USER])
        closed = self.thinks and default.rstrip().endswith(self.styles[0].closer)
        unset = StrictUndefined(name="enable_thinking")
        self.needs_thinking_switch = closed and not self._render([_USER], enable_thinking=unset)
        on = self._render([_USER], enable_thinking=True, thinking=True)
        self.thinks_by_default = self.thinks and (self.needs_thinking_switch or default == on)
        self.spacing = Spacing()
        if self.styles:
            self.spacing = self._probe_spacing(self.styles[0], on, answered)

    def _probe_efforts(self) -> dict[str, str]:
        """The prompt at each effort that the template takes."""
        on: dict[str, Any] = {"enable_thinking": True, "thinking": True}
        prompts = {
            effort: self._render([_USER], reasoning_effort=effort, thinking_effort=effort, **on)
            for effort in EFFORTS
        }
        return {effort: prompt for effort, prompt in prompts.items() if prompt}

    def _probe_spacing(self, style: ThinkingStyle, prompt: str, answered: str) -> Spacing:
        """Read the spacing from a turn with thinking, and from a prompt with thinking off."""
        opener, closer = re.escape(style.opener), re.escape(style.closer)
        # A template may show neither. Nearly all models with plain think tags space them so.
        is_usual = style.closer == "</think>" and not style.answer_opener
        spacing = Spacing("\n", "\n\n", "\n\n") if is_usual else Spacing()
        if shown := re.search(rf"{_ANSWER.thinking}(\s*){closer}(\s*)", answered):
            spacing = Spacing(shown[1], shown[2], shown[1] * 2)
        off = self._render([_USER], enable_thinking=False, thinking=False)
        if not (empty := re.search(rf"(\s*){opener}(\s*){closer}(\s*)$", off)):
            return spacing
        after_closer = spacing.after_closer if shown or not empty[3] else empty[3]
        before_opener = "" if prompt.endswith(empty[1]) else empty[1]
        return Spacing(spacing.before_closer, after_closer, empty[2], before_opener)

    def _has_markers(self, style: ThinkingStyle) -> bool:
        markers = _markers(style)
        # Only the model writes a marker in plain words, so no template is expected to show it.
        return all(marker in self.seen_text for marker in markers if not marker[0].isalpha())


def _markers(style: ThinkingStyle) -> list[str]:
    markers = (style.opener, style.closer, style.answer_opener, style.signature)
    return [marker for marker in markers if marker]


def _strip_whitespace(text: str) -> str:
    return "".join(text.split())


def _contains_call(fmt: ToolCallFormat, text: str, normalize: Callable[[str], str]) -> bool:
    """Whether the text contains the probe's call in this format, with any id."""
    slots = {"NAME": _TOOL.name, "ARGS": format_arguments(fmt, _ARGUMENTS)}
    text = text.replace("'", '"') if fmt.notation == "python" else text
    for call in fmt.calls:
        written = fmt.prefix + fill_slots(call, ID="\0", INDEX="\0", **slots)
        if _ARGUMENTS["city"] in written and all(normalize(p) in text for p in written.split("\0")):
            return True
    return False
