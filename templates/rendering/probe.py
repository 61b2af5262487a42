"""Learns a template's dialect and habits by rendering small conversations through it."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import date
from itertools import product
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, Template
from msgspec.structs import replace

from fireside.templates.conversation import EFFORTS, Call, Message, Tool
from fireside.templates.dialects import CALL_FORMS, HERMES, THOUGHT_STYLES, CallForm, ThoughtStyle
from fireside.templates.errors import LimitError, TemplateError
from fireside.templates.parsing.calls import fill, write_arguments
from fireside.templates.prompt import Specials
from fireside.templates.rendering.placeholders import Placeholders, any_of
from fireside.templates.rendering.turns import Habits, Shaper, shape_tools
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
_LATER = Message("user", ["probe-later"])
_CALLING = Message("assistant", calls=_CALLS[:1])
_RESULTS = [Message("tool", ["probe-result"], call_id=call.id) for call in _CALLS]
# TranslateGemma takes no text without its two languages.
_LANGUAGES = {"source_lang_code": "en", "target_lang_code": "en"}


class Spacing(NamedTuple):
    """The whitespace that a model was taught to leave around its thought's markers."""

    before_closer: str = ""
    after_closer: str = ""
    # Between the opener and the closer of a thought that holds nothing.
    empty: str = ""
    before_opener: str = ""


def template_variables(
    habits: Habits, specials: Specials, messages: list[Any], tools: list[Any], given: dict[str, Any]
) -> dict[str, Any]:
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
    variables = dates | given | variables
    return variables | {"tools": tools or None} if tools or habits.null_tools else variables


class Probe:
    def __init__(self, template: Template, source: str, specials: Specials) -> None:
        self._template = template
        self._specials = specials
        # The source and all that it rendered, since some templates compute their markers.
        self.seen = source
        self._probing = True
        self.habits = Habits()
        self._learn_messages()
        self._learn_tools(source)
        self.efforts = self._efforts() if "_effort" in source else {}
        answered = self._render([_USER, _ANSWER], enable_thinking=True, thinking=True)
        self.styles = [style for style in THOUGHT_STYLES if self._shows(style)]
        self.thinks = bool(self.styles)
        self.styles = self.styles or [
            style for style in THOUGHT_STYLES if set(_markers(style)) <= specials.tokens
        ]
        # QwQ's template closes the thought unless this switch is on, and gives it no default.
        closed = self.thinks and self._render([_USER]).rstrip().endswith(self.styles[0].closer)
        unset = StrictUndefined(name="enable_thinking")
        self.needs_switch = closed and not self._render([_USER], enable_thinking=unset)
        on = self._render([_USER], enable_thinking=True, thinking=True)
        self.thinks_by_default = self.thinks and (self.needs_switch or self._render([_USER]) == on)
        self.spacing = self._spacing(self.styles[0], on, answered) if self.styles else Spacing()
        after_answer = self._render([_USER, _ANSWER, _LATER]).partition(_ANSWER.text)[2]
        self.between_turns = after_answer.partition(_LATER.text)[0]
        self._probing = False

    def with_tool(self, tool: Tool) -> str:
        """The prompt that lists this tool, or "" if the template fails on it."""
        return self._render([_USER], tools=[tool])

    def _render(self, turns: list[Message], habits: Habits | None = None, **variables: Any) -> str:
        """The prompt, or "" if the template refuses."""
        habits = habits or self.habits
        tools = variables.pop("tools", [])
        shaper = Shaper(habits, None, Placeholders(any_of([]), frozenset()))
        shaped = shaper.shape(turns, [], _LANGUAGES)
        given = template_variables(habits, self._specials, shaped, shape_tools(tools), variables)
        given["add_generation_prompt"] = turns[-1].role != "assistant"
        try:
            text = run_template(self._template, given)
        except LimitError:
            raise
        except TemplateError:
            return ""
        if self._probing:
            self.seen += text
        return text

    def _learn(self, **habits: Any) -> None:
        self.habits = replace(self.habits, **habits)

    def _learn_messages(self) -> None:
        for fields, blocks, null_tools in product(
            [(), (*_LANGUAGES,)], [False, True], [True, False]
        ):
            habits = Habits(blocks=blocks, block_fields=fields, null_tools=null_tools)
            if _USER.text in self._render([_USER], habits):
                self.habits = habits
                break
        self._learn(system=_SYSTEM.text in self._render([_SYSTEM, _USER]))
        late = self._render([_USER, _ANSWER, _SYSTEM, _LATER])
        in_place = 0 <= late.find(_ANSWER.text) < late.find(_SYSTEM.text)
        # With Mistral's templates, only the end of a user's turn asks for a reply.
        cue = late.rpartition(_LATER.text)[2][-6:]
        in_place = in_place and self._render([_USER, _ANSWER, _SYSTEM]).endswith(cue)
        twice = self._render([_USER, _LATER])
        # A template with no system role gets instructions as a user turn, joined to the next one.
        alternates = _USER.text not in twice or not self.habits.system
        self._learn(late_system=in_place, alternates=alternates)

    def _learn_tools(self, source: str) -> None:
        self._learn(lists_tools=_TOOL.description in self._render([_USER], tools=[_TOOL]))
        habits = next(self._call_habits(), None)
        if habits is None:
            signed = [form for form in CALL_FORMS if form.sign and form.sign in source]
            native = self.habits.lists_tools and bool(signed)
            self._learn(form=signed[0] if native else HERMES, writes_calls=False)
            # SmolLM3's template passes a result off as the user's words, unless it is tagged.
            as_user = self._render([_USER, _ANSWER, replace(_RESULTS[0], role="user")])
            marks_results = self._render([_USER, _ANSWER, _RESULTS[0]]) != as_user
            self._learn(lists_tools=native, shows_results=native and marks_results)
            return
        self.habits = habits

        def shows(text: str, *turns: Message) -> bool:
            rendered = self._render([_USER, *turns], tools=[_TOOL])
            return text in rendered and _ARGUMENTS["city"] in rendered

        result = _RESULTS[0]
        self._learn(shows_results=shows(result.text, _CALLING, result))
        stray = self._render([_USER, _ANSWER, result, _LATER])
        self._learn(shows_stray_results=result.text in stray)
        instructed = self._render([_SYSTEM, _USER, _CALLING, result], tools=[_TOOL])
        self._learn(system_with_question=_SYSTEM.text not in instructed)
        both = replace(_CALLING, calls=_CALLS)
        self._learn(single_calls=not shows("probe-second-call", both, *_RESULTS))
        talking = replace(_ANSWER, calls=_CALLS[:1])
        if not shows(_ANSWER.text, talking, result):
            apart = shows(_ANSWER.text, _ANSWER, _CALLING, result, _ANSWER, _LATER)
            self._learn(text_apart=apart)

    def _call_habits(self) -> Iterator[Habits]:
        """The ways to pass a call in which the template writes it in some known form."""
        for text, null in product([False, True], [False, True]):
            habits = replace(self.habits, text_arguments=text, null_content=null)
            rendered = self._render([_USER, _CALLING], habits, tools=[_TOOL])
            squeezed = _squeeze(rendered)
            loose = [form for form in CALL_FORMS if _spells(form, squeezed, _squeeze)]
            exact = [form for form in loose if _spells(form, rendered, str)]
            yield from (replace(habits, form=form) for form in exact + loose)

    def _efforts(self) -> dict[str, str]:
        """The prompt at each effort that the template takes."""
        on: dict[str, Any] = {"enable_thinking": True, "thinking": True}
        prompts = {
            effort: self._render([_USER], reasoning_effort=effort, thinking_effort=effort, **on)
            for effort in EFFORTS
        }
        return {effort: prompt for effort, prompt in prompts.items() if prompt}

    def _spacing(self, style: ThoughtStyle, prompt: str, answered: str) -> Spacing:
        """Read from a turn with a thought, and from the empty thought that turns thinking off."""
        opener, closer = re.escape(style.opener), re.escape(style.closer)
        # A template may show neither. Nearly all models with plain think tags space them so.
        is_usual = style.closer == "</think>" and not style.answer
        spacing = Spacing("\n", "\n\n", "\n\n") if is_usual else Spacing()
        if shown := re.search(rf"{_ANSWER.thinking}(\s*){closer}(\s*)", answered):
            spacing = Spacing(shown[1], shown[2], shown[1] * 2)
        off = self._render([_USER], enable_thinking=False, thinking=False)
        if not (empty := re.search(rf"(\s*){opener}(\s*){closer}(\s*)$", off)):
            return spacing
        after_closer = spacing.after_closer if shown or not empty[3] else empty[3]
        before_opener = "" if prompt.endswith(empty[1]) else empty[1]
        return Spacing(spacing.before_closer, after_closer, empty[2], before_opener)

    def _shows(self, style: ThoughtStyle) -> bool:
        markers = _markers(style)
        # Only the model writes a marker in plain words, so no template is expected to show it.
        return all(marker in self.seen for marker in markers if not marker[0].isalpha())


def _markers(style: ThoughtStyle) -> list[str]:
    return [marker for marker in (style.opener, style.closer, style.answer, style.sign) if marker]


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _spells(form: CallForm, text: str, tidy: Callable[[str], str]) -> bool:
    """Whether the text holds the probe's call in this form, with any id."""
    slots = {"NAME": _TOOL.name, "ARGS": write_arguments(form, _ARGUMENTS)}
    text = text.replace("'", '"') if form.notation == "python" else text
    for call in form.calls:
        written = form.before + fill(call, ID="\0", INDEX="\0", **slots)
        if _ARGUMENTS["city"] in written and all(tidy(p) in text for p in written.split("\0")):
            return True
    return False
