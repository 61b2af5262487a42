"""Fields and values that several protocols spell alike."""

import secrets
from typing import Annotated, Any

from msgspec import Meta, Struct

from fireside.runtime.errors import InvalidRequest
from fireside.runtime.server.body import Json, parse
from fireside.runtime.server.service import log
from fireside.runtime.server.stream import encode
from fireside.runtime.settings import Sampling, checked
from fireside.templates.events import Logprob
from fireside.templates.messages import Tool
from fireside.templates.prompt import Grammar

Token = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1000)]
Stops = Annotated[list[Stop], Meta(max_length=100)]
Name = Annotated[str, Meta(max_length=500)]

ANY_OBJECT = Grammar("schema", '{"type": "object"}')


class Sampled(Struct, kw_only=True):
    """The sampling fields of a body. `Sampling` holds their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None

    def sampling(self) -> Sampling:
        values = {name: getattr(self, name) for name in Sampled.__struct_fields__}
        # For other servers' clients, -1 means a random seed, and no limit on top_k.
        if self.seed == -1:
            values["seed"] = None
        if self.top_k == -1:
            values["top_k"] = 0
        return checked(Sampling(**values))


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=500)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters or {}, bool(self.strict))


class FunctionTool(Struct):
    function: Function


def token_limit(count: int | None, field: str) -> int | None:
    """-1 is no limit, and so is any number beyond the context."""
    if count is None or count == -1:
        return None
    if count < 1:
        raise InvalidRequest(f"`{field}` is {count}", "give 1 or more, or -1 for no limit")
    return min(count, 2**31 - 1)


def think_of(effort: str | None) -> tuple[bool | None, str | None]:
    """What a reasoning effort means for `Conversation.think` and `Conversation.effort`."""
    if not effort:
        return None, None
    return (False, None) if effort == "none" else (True, effort)


def schema_grammar(schema: Json | None) -> Grammar:
    return ANY_OBJECT if schema is None else Grammar("schema", json_text(schema))


def json_text(value: object) -> str:
    return encode(value).decode()


def arguments_object(text: str) -> Any:
    """For protocols whose arguments are an object. Broken ones must not pass for whole."""
    try:
        arguments = parse(text.encode(), "the arguments")
    except InvalidRequest:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": text}


def logprob_entry(event: Logprob) -> Json:
    alternatives = [_token_entry(token, logprob) for token, logprob in event.top]
    return _token_entry(event.token, event.logprob) | {"top_logprobs": alternatives}


def _token_entry(token: bytes, logprob: float) -> Json:
    # JSON has no infinity, so OpenAI gives an impossible token this figure.
    logprob = max(logprob, -9999.0)
    return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def is_supported(tool: Json, kind: str) -> bool:
    """Other tools are built into a provider. Agents always send some, so they are skipped."""
    if (tool.get("type") or kind) == kind:
        return True
    log.info("skipped a tool of type %.60a, which only its own provider has", tool["type"])
    return False
