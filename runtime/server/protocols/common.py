"""Request fields and reply values that several protocols share."""

import secrets
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import Token
from fireside.runtime.documents.attachments import Document
from fireside.runtime.server.http.body import EMPTY, Json, bytes_from_base64, bytes_from_url, parse
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import encode
from fireside.templates.conversation import Tool
from fireside.templates.events import Done, Logprob
from fireside.templates.parsing.metaschema import find_schema_error
from fireside.templates.prompt import Grammar

Stop = Annotated[str, Meta(max_length=1000)]
Stops = Annotated[list[Stop], Meta(max_length=100)]
Name = Annotated[str, Meta(max_length=500)]
# How Lua and PHP write an empty object.
EmptyList = Annotated[list[Any], Meta(max_length=0)]

ANY_OBJECT = Grammar("schema", '{"type": "object"}')


# One text, one list of tokens, or a list of either.
Inputs = str | list[str | Token | list[Token]]


class Function(Struct):
    """A function tool's definition, in OpenAI's or Anthropic's spelling."""

    name: Annotated[str, Meta(min_length=1, max_length=500)]
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    # Anthropic's name for the parameters, and its examples of them.
    input_schema: Any = None
    input_examples: list[Any] | None = None

    def tool(self) -> Tool:
        schema = self.input_schema if self.parameters is None else self.parameters
        parameters = {} if schema in EMPTY else schema
        examples = [f"Example: {json_text(example)}" for example in self.input_examples or []]
        description = "\n".join(filter(None, [self.description, *examples]))
        if problem := _schema_problem(parameters):
            detail = f"in {self.name!r}, {problem}"
            raise InvalidRequest("a tool's schema is not valid", "correct it", private=detail)
        return Tool(self.name, description, parameters, bool(self.strict))


def reply_model_name(request: web.Request, requested: str) -> str:
    """The `model` field of a reply: the client's own name for it, or else the default model's."""
    return requested or request[SERVICE].resolver.default_name


def stop_strings(stop: str | list[str]) -> list[str]:
    """A request's stop strings as a list, without empty ones."""
    texts = [stop] if isinstance(stop, str) else stop
    return [text for text in texts if text]


def split_inputs(inputs: Inputs, field: str) -> list[str | list[int]]:
    """Normalize `Inputs` to a list of prompts, each a text or a list of tokens."""
    if isinstance(inputs, str):
        return [inputs]
    tokens = [item for item in inputs if isinstance(item, int)]
    items = [item for item in inputs if not isinstance(item, int)]
    if bool(tokens) == bool(items):
        raise InvalidRequest(f"`{field}` must be a text, a list of tokens, or a list of those")
    return items or [tokens]


def token_limit(count: int | None, field: str) -> int | None:
    """Validate a limit on generated tokens. -1 means no limit, and becomes None."""
    if count is None or count == -1:
        return None
    if count < 1:
        hint = "give 1 or more, or -1 for no limit"
        raise InvalidRequest(f"`{field}` is out of range", hint, private=str(count))
    return min(count, 2**31 - 1)


def schema_grammar(schema: Json | None, strict: bool = False) -> Grammar:
    """The grammar for a JSON schema. With no schema, it accepts any object."""
    if schema is None:
        return ANY_OBJECT
    if problem := _schema_problem(schema):
        raise InvalidRequest("the schema is not valid", "correct it", private=problem)
    return Grammar("schema", json_text(schema), strict)


def _schema_problem(schema: object) -> str | None:
    return find_schema_error(schema) if isinstance(schema, dict) else "it must be an object"


def json_text(value: object) -> str:
    return encode(value).decode()


def arguments_object(text: str) -> Any:
    """Parse a call's arguments. Invalid ones are wrapped, so that no client runs the call."""
    try:
        arguments = parse(text.encode(), "the arguments")
    except InvalidRequest:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": text}


def logprob_entry(event: Logprob) -> Json:
    alternatives = [_token_entry(token, logprob) for token, logprob in event.top]
    return _token_entry(event.token, event.logprob) | {"top_logprobs": alternatives}


def _token_entry(token: bytes, logprob: float) -> Json:
    # JSON has no infinity, so OpenAI gives an impossible token this log probability.
    logprob = max(logprob, -9999.0)
    return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}


def reply_warnings(*done_events: Done) -> Json:
    """A reply's `warnings` field, gathered from all its choices, or no field if there are none."""
    texts = (
        text for done in done_events for text in (*done.warnings, done.schema_violation) if text
    )
    return warnings_field(list(dict.fromkeys(texts)))


def warnings_field(warnings: list[str]) -> Json:
    return {"warnings": warnings} if warnings else {}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def skipped_tool_warning(tool: Json) -> str:
    """The warning for a tool that is built into a provider. Agents always send some."""
    return f"skipped a tool of type {tool['type']!r:.60}, which only its own provider has"


def decode_document(encoded: str | None, title: str | None) -> Document:
    """Decode a file that is given as base64 or as a data: URL."""
    if encoded and encoded[:5].lower() != "data:":
        return Document(bytes_from_base64(encoded, "a document"), title or "")
    return Document(bytes_from_url(encoded or "", "a document", "application/pdf"), title or "")
