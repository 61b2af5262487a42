"""Reads the options for thinking in every client's spelling, the same way on every route."""

from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct, structs

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Seconds
from fireside.runtime.core.settings import merged
from fireside.runtime.server.http.body import Json
from fireside.templates.conversation import EFFORTS, Conversation
from fireside.templates.events import Done


class ThinkingOptions(Struct, frozen=True):
    """What a request's fields ask for. None leaves an option to a later field."""

    think: bool | None = None
    effort: str | None = None
    budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    seconds: Seconds | None = None
    variables: Json | None = None


class FieldSpec(NamedTuple):
    """The values that a field takes."""

    # For an error's hint.
    description: str
    # The option that takes the field's value, unless that is one of `words`.
    option: str | None = None
    words: dict[str, ThinkingOptions] = {}


_EFFORT_WORDS = {effort: ThinkingOptions(effort=effort) for effort in ["none", *EFFORTS]}
SWITCH = FieldSpec("true or false", "think")
EFFORT = FieldSpec(f"one of {', '.join(_EFFORT_WORDS)}", words=_EFFORT_WORDS)
SWITCH_OR_EFFORT = FieldSpec(f"true, false or {EFFORT.description}", "think", _EFFORT_WORDS)
MODE = FieldSpec(
    "enabled, disabled or adaptive",
    words={
        "enabled": ThinkingOptions(think=True),
        "disabled": ThinkingOptions(think=False),
        # Anthropic's two ways of leaving it to the model.
        "adaptive": ThinkingOptions(),
        "between_tools": ThinkingOptions(),
    },
)
BUDGET = FieldSpec("a number of tokens, or -1 for no limit", "budget")

# Of the fields that set one option, the first wins.
FIELD_SPECS = {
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
    "thinking_seconds": FieldSpec("a number of seconds, from 0 to 1,000,000", "seconds"),
    "chat_template_kwargs": FieldSpec("an object of template variables", "variables"),
}
THINKING_FIELDS = {field.partition(".")[0] for field in FIELD_SPECS}
# These fields are not only about thinking, so they do not opt in to it. Among the template's
# variables, only TEMPLATE_SWITCHES do.
NOT_OPTING_IN = {"output_config.effort", "chat_template_kwargs"}
TEMPLATE_SWITCHES = {"enable_thinking", "thinking", "reasoning_effort", "thinking_effort"}


def apply_thinking_options(chat: ChatRequest, fields: Json, *, opt_in: bool = False) -> ChatRequest:
    """Return `chat` with the thinking options in a body's `fields`.

    A switch beats an effort, which beats the template's variables. With `opt_in`, as in Anthropic's
    API, thinking is off unless a field is about it.
    """
    layers = {field: layer for field in FIELD_SPECS if (layer := _layer(fields, field))}
    options = merged(ThinkingOptions(), *layers.values())
    think, effort, variables = options.think, options.effort, options.variables or {}
    if opt_in and layers.keys() <= NOT_OPTING_IN:
        think = False if TEMPLATE_SWITCHES.isdisjoint(variables) else None
        effort = None
    if think is None and effort:
        think = effort != "none"
    if not think or effort == "none":
        effort = None
    if not isinstance(chat.input, Conversation):
        return chat
    asks_to_hide = (
        _value(fields, "reasoning.exclude") or _value(fields, "thinking.display") == "omitted"
    )
    warnings = list(chat.warnings)
    if asks_to_hide:
        warnings.append("the thought is sent, though the request asks to leave it out")
    return structs.replace(
        chat,
        warnings=warnings,
        input=structs.replace(chat.input, think=think, effort=effort, variables=variables),
        think_budget=options.budget,
        think_seconds=options.seconds,
    )


def thinking_cut(done: Done) -> Json:
    """The reply's field that says why fireside closed the thinking block, if it did."""
    return {"thinking_cut": done.thinking_cut} if done.thinking_cut else {}


def _layer(fields: Json, field: str) -> ThinkingOptions | None:
    """The options that one field sets, or None if the request does not set it."""
    spec, value = FIELD_SPECS[field], _value(fields, field)
    # Web forms send "" for no value, and Lua and PHP write an empty object as [].
    if value in (None, "", []):
        return None
    if isinstance(value, str) and value in spec.words:
        return spec.words[value]
    if spec.option:
        with suppress(msgspec.ValidationError):
            layer = msgspec.convert({spec.option: value}, ThinkingOptions, strict=False)
            return None if layer.budget == -1 else layer
    raise _invalid_value(field, value, spec.description)


def _value(fields: Json, field: str) -> Any:
    """The value of a field, whose name may be a dotted path of two parts."""
    name, _, key = field.partition(".")
    value = fields.get(name)
    if not key or value in (None, []):
        return value
    if not isinstance(value, dict):
        keys = [f"`{f.partition('.')[2]}`" for f in FIELD_SPECS if f.startswith(f"{name}.")]
        raise _invalid_value(name, value, f"an object with {' or '.join(keys)}")
    return value.get(key)


def _invalid_value(field: str, value: object, expected: str) -> InvalidRequest:
    text = msgspec.json.encode(value).decode()[:60]
    return InvalidRequest(f"`{field}` has an invalid value", f"give {expected}", private=text)
