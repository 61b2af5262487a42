"""The options for thinking: every client's spelling of them, read alike on every route."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, structs

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Seconds
from fireside.runtime.server.http.body import Json
from fireside.templates.conversation import EFFORTS, Conversation
from fireside.templates.events import Done

Option = Literal["think", "effort", "budget", "seconds", "variables"]


class Form(NamedTuple):
    """The values that a field takes."""

    # For an error's hint.
    description: str
    # The option that a value of `type` sets.
    option: Option | None = None
    type: Any = None
    # The option that each word sets, and its value.
    words: dict[str, tuple[Option, object]] = {}


_EFFORT_WORDS: dict[str, tuple[Option, object]] = {e: ("effort", e) for e in ["none", *EFFORTS]}
SWITCH = Form("true or false", "think", bool)
EFFORT = Form(f"one of {', '.join(_EFFORT_WORDS)}", words=_EFFORT_WORDS)
SWITCH_OR_EFFORT = Form(f"true, false or {EFFORT.description}", "think", bool, _EFFORT_WORDS)
MODE = Form(
    "enabled, disabled or adaptive",
    words={
        "enabled": ("think", True),
        "disabled": ("think", False),
        # Anthropic's two ways of leaving it to the model.
        "adaptive": ("think", None),
        "between_tools": ("think", None),
    },
)
BUDGET = Form(
    "a number of tokens, or -1 for no limit", "budget", Annotated[int, Meta(ge=-1, le=2**31 - 1)]
)

# Of the fields that set one option, the first wins.
SPELLINGS = {
    "enable_thinking": SWITCH,
    "thinking.type": MODE,
    "reasoning.enabled": SWITCH,
    "reasoning_effort": EFFORT,
    "reasoning.effort": EFFORT,
    "think": SWITCH_OR_EFFORT,
    "output_config.effort": EFFORT,
    "thinking_budget": BUDGET,
    "thinking.budget_tokens": BUDGET,
    "reasoning.max_tokens": BUDGET,
    "reasoning_budget_tokens": BUDGET,
    "thinking_budget_tokens": BUDGET,
    "thinking_token_budget": BUDGET,
    "thinking_seconds": Form("a number of seconds, from 0 to 1,000,000", "seconds", Seconds),
    "chat_template_kwargs": Form("an object of template variables", "variables", Json),
}
THINKING_FIELDS = {field.partition(".")[0] for field in SPELLINGS}
# These are about more than thinking. Of a template's variables, only its switches ask for it.
NOT_OPTING_IN = {"output_config.effort", "chat_template_kwargs"}
TEMPLATE_SWITCHES = {"enable_thinking", "thinking", "reasoning_effort", "thinking_effort"}


def with_thinking(chat: ChatRequest, fields: Json, *, opt_in: bool = False) -> ChatRequest:
    """`chat`, with the options among a body's `fields`.

    A switch beats an effort, which beats the template's variables. With `opt_in`, thinking is off
    unless a field is about it, as with Anthropic.
    """
    given = list(_given(fields))
    options = {option: value for _, option, value in reversed(given) if value is not None}
    think, effort = options.get("think"), options.get("effort")
    variables = options.get("variables", {})
    if opt_in and {field for field, _, _ in given} <= NOT_OPTING_IN:
        think, effort = False if TEMPLATE_SWITCHES.isdisjoint(variables) else None, None
    if think is None and effort:
        think = effort != "none"
    if not think or effort == "none":
        effort = None
    if not isinstance(chat.input, Conversation):
        return chat
    hides = _value(fields, "reasoning.exclude") or _value(fields, "thinking.display") == "omitted"
    shown = ["the thought is sent, though the request asks to leave it out"] if hides else []
    return structs.replace(
        chat,
        warnings=[*chat.warnings, *shown],
        input=structs.replace(chat.input, think=think, effort=effort, variables=variables),
        think_budget=options.get("budget"),
        think_seconds=options.get("seconds"),
    )


def thinking_cut(done: Done) -> Json:
    """The field that says why fireside closed the thought, if it did."""
    return {"thinking_cut": done.thinking_cut} if done.thinking_cut else {}


def _given(fields: Json) -> Iterator[tuple[str, Option, Any]]:
    """Each field that is there, with the option that it sets and the value."""
    for field, form in SPELLINGS.items():
        value = _value(fields, field)
        # Forms send "" for no value, and Lua and PHP write an empty object as [].
        if value in (None, "", []):
            continue
        if isinstance(value, str) and value in form.words:
            yield field, *form.words[value]
            continue
        wrong = _invalid_value(field, value, form.description)
        if not form.option:
            raise wrong
        try:
            value = msgspec.convert(value, form.type, strict=False)
        except msgspec.ValidationError:
            raise wrong from None
        if value != -1:
            yield field, form.option, value


def _value(fields: Json, field: str) -> Any:
    name, _, key = field.partition(".")
    value = fields.get(name)
    if not key or value in (None, []):
        return value
    if not isinstance(value, dict):
        keys = [f"`{f.partition('.')[2]}`" for f in SPELLINGS if f.startswith(f"{name}.")]
        raise _invalid_value(name, value, f"an object with {' or '.join(keys)}")
    return value.get(key)


def _invalid_value(field: str, value: object, expected: str) -> InvalidRequest:
    text = msgspec.json.encode(value).decode()[:60]
    return InvalidRequest(f"`{field}` has an invalid value", f"give {expected}", private=text)
