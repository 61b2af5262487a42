"""Writes the grammar, in llguidance's Lark, that makes a model's calls valid."""

import json
import re
from typing import Any

from msgspec.structs import replace

from fireside.templates.conversation import Tool
from fireside.templates.dialects import CallForm, ThoughtStyle
from fireside.templates.parsing.calls import fill, split_call, type_word
from fireside.templates.parsing.literals import GEMMA_QUOTE, quote
from fireside.templates.parsing.scanner import SLOT
from fireside.templates.parsing.schema import (
    branches,
    choices,
    detached,
    properties,
    resolve,
    types_in,
)
from fireside.templates.prompt import Grammar, Specials
from fireside.templates.rendering.placeholders import any_of

_ANY = "/(?s:.*)/"
_SLOTS = {
    "ID": "/[a-zA-Z0-9]{9}/",
    "INDEX": "/[0-9]{1,4}/",
    "KEY": "/[a-zA-Z_][a-zA-Z0-9_-]{0,63}/",
    "TYPE": "/[a-z]{4,7}/",
}
_TAG_END = re.compile(r"(?<=\S[>\]\[])")
_JSON_WORD = re.compile(r'(\{|"[^"]*"|: )')
# What a literal notation puts around arguments, between them, and after a key.
_LITERALS = {"gemma": ("{", "}", ",", ":"), "python": ("(", ")", ", ", "=")}
# JSON's spacing is fixed, since a small model may write whitespace for ever if it is allowed to.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class CallGrammar:
    """The grammar of one reply. Methods return Lark expressions, and add the rules these need."""

    def __init__(
        self, form: CallForm, style: ThoughtStyle | None, specials: Specials, marks: list[str]
    ) -> None:
        self.form = form
        self.style = style
        self.rules: list[str] = []
        # llguidance's lexer takes the longest match and never backs up. So where the reply may be
        # a JSON answer instead, a call's fixed text is cut into the same lexemes as JSON is.
        self.beside_json = False
        # Markers that are special tokens, in Lark's syntax for a token: no string matches one.
        self.tokens = {
            mark: f"<[{specials.controls[mark]}]>" if mark in specials.controls else mark
            for mark in marks
            if mark in specials.controls or re.fullmatch(r"<[^<>\s]+>", mark)
        }
        self.splitter = re.compile(f"({any_of(self.tokens).pattern})")

    def required(self, tools: list[Tool], parallel: bool) -> Grammar:
        """Calls and nothing else, with valid arguments."""
        return self._grammar(self._calls("", tools, parallel, bind=True), tools)

    def or_schema(self, tools: list[Tool], parallel: bool, schema: dict[str, Any]) -> Grammar:
        """Calls, or an answer that fits the schema."""
        self.beside_json = True
        answer = self._answer(self._json(schema, schema))
        return self._grammar(f"{self._calls('', tools, parallel, bind=False)} | {answer}", tools)

    def or_text(self, tools: list[Tool], parallel: bool) -> Grammar:
        """Any answer, and calls in which the arguments of strict tools are valid."""
        form = self.form
        head = fill(split_call(form.before + form.call)[0], NAME="\0").partition("\0")[0]
        lead = skip = ""
        if not form.anchored:
            # Text may come first, up to the tag that starts the calls.
            skip, *others = (_TAG_END.split(start)[0] for start in (head, *form.other_befores))
            tags = [skip.lstrip(), *others]
            text = self._text_without(*tags)
            lead = f"({' | '.join(self._ended(text, tag) for tag in tags)})"
        elif form.preface and form.between:
            text = self._text_without(form.between)
        elif self.style and self.style.resume:
            text = _ANY
        else:
            start = quote(head.partition(":")[0])
            text = self._terminal(f"{_ANY} & ~(/\\s*/ {start} {_ANY})")
        calls = self._calls(skip, tools, parallel, bind=False)
        grammar = self._grammar(f"{lead} {calls} | {self._answer(text)}", tools)
        return replace(grammar, free_text=True)

    def _answer(self, body: str) -> str:
        """An answer between the markers that this dialect puts around one."""
        style, preface = self.style, self._literal(self.form.preface)
        if not style:
            return f"{preface} {body}"
        opening = self._literal(style.answer)
        opening = f"({opening})?" if opening and not style.resume else opening
        closing = "".join(f"({self._literal(frame)})?" for frame in style.frames[:1])
        return f"{preface} {opening} {body} {closing}"

    def _grammar(self, start: str, tools: list[Tool]) -> Grammar:
        source = "\n".join([f"start: {start}", *self.rules])
        return Grammar("grammar", source, strict=any(tool.strict for tool in tools))

    def _rule(self, body: str) -> str:
        self.rules.append(f"r{len(self.rules)}: {body}")
        return f"r{len(self.rules) - 1}"

    def _terminal(self, body: str) -> str:
        self.rules.append(f"T{len(self.rules)}: {body}")
        return f"T{len(self.rules) - 1}"

    def _literal(self, text: str) -> str:
        """Text with its special tokens and free slots."""
        pieces = []
        for n, part in enumerate(self.splitter.split(text)):
            if n % 2:
                pieces.append(self.tokens[part])
            else:
                words = SLOT.split(part)
                if self.beside_json:
                    words = [piece for word in words for piece in _JSON_WORD.split(word)]
                pieces += [_SLOTS.get(word) or quote(word) for word in words if word]
        return " ".join(pieces)

    def _filled(self, text: str, slot: str, value: str) -> str:
        """Like `_literal`, with the client's `value` in a slot. It never spells a token."""
        return self._literal(text.replace(slot, "\0")).replace("\\u0000", quote(value)[1:-1])

    def _text_without(self, *markers: str) -> str:
        return self._terminal(f"{_ANY} & ~({_ANY} ({' | '.join(map(quote, markers))}) {_ANY})")

    def _ended(self, text: str, end: str) -> str:
        """Free `text`, then `end`. They share a terminal, or the greedy lexer reads past `end`."""
        plain = self.splitter.split(end)[0]
        joined = self._terminal(f"{text} {quote(plain)}") if plain else text
        return f"{joined} {self._literal(end[len(plain) :])}"

    def _calls(self, skip: str, tools: list[Tool], parallel: bool, bind: bool) -> str:
        """The calls, without the text `skip` that they start with."""
        form = self.form
        head, tail = split_call(form.call)
        arguments = [self._rule(self._arguments(tool, bind or tool.strict)) for tool in tools]

        def call(head: str) -> str:
            options = [
                f"{self._filled(head, 'NAME', tool.name)} {rule}"
                for tool, rule in zip(tools, arguments, strict=True)
            ]
            return f"{self._rule(' | '.join(options))} {self._literal(tail or '')}"

        first = call((form.before + head).removeprefix(skip))
        more = f"({call(form.between + head)})*" if parallel and form.between is not None else ""
        return f"{first} {more} {self._literal(form.after)}"

    def _arguments(self, tool: Tool, bind: bool) -> str:
        notation = self.form.notation
        root = resolve(tool.parameters, tool.parameters)
        if notation == "json":
            closed = {"additionalProperties": False} if "properties" in root or not root else {}
            return self._json({"type": "object"} | (closed | root if bind else {}), tool.parameters)
        opening, closing, comma, _ = _LITERALS.get(notation, ("", "", "", ""))
        comma = self._literal(comma)
        if bind:
            body = self._listed(tool, comma)
        else:
            free = self._rule(self._argument(None, {}, tool))
            body = f"({free} ({comma} {free})*)?"
        return f"{self._literal(opening)} {body} {self._literal(closing)}"

    def _listed(self, tool: Tool, comma: str) -> str:
        """The tool's arguments in their order, leaving out any that are optional."""
        schemas = properties(tool.parameters)
        required = resolve(tool.parameters, tool.parameters).get("required")
        keys = sorted(schemas) if self.form.notation == "gemma" else list(schemas)
        # Built from the last key back. `rest` matches the later arguments, each after a comma, and
        # `first` matches them when none has come before, so with no comma in front.
        rest = first = '""'
        for key in reversed(keys):
            argument = self._rule(self._argument(key, resolve(schemas[key], tool.parameters), tool))
            needed = isinstance(required, list) and key in required
            first = self._rule(f"{argument} {rest}" + ("" if needed else f" | {first}"))
            rest = self._rule(f"({comma} {argument}){'' if needed else '?'} {rest}")
        return first

    def _argument(self, key: str | None, schema: dict[str, Any], tool: Tool) -> str:
        """One argument, or any argument when there is no `key`."""
        form = self.form
        if form.notation == "tags":
            head, end = form.argument.split("VALUE")
            end = end.replace("KEY", key) if key else end
            delimiter, closer = "", end.rstrip().partition("KEY")[0]
        else:
            head, end = "KEY" + _LITERALS[form.notation][3], ""
            delimiter = closer = GEMMA_QUOTE
        options = []
        for branch in branches(schema, tool.parameters):
            types = types_in(branch, tool.parameters)
            values = []
            free = not types and not branch.keys() & {"allOf", "items", "properties"}
            if form.notation != "python" and (free or types == {"string"}):
                text = self._ended(self._string(branch, closer.strip()), closer)
                rest = self._literal(end[len(closer) :])
                values.append(("string", f"{self._literal(delimiter)} {text} {rest}"))
            if form.notation == "python" or types != {"string"}:
                json_value = f"{self._json(branch, tool.parameters)} {self._literal(end)}"
                values.append((max(types, default="object"), json_value))
            for type, value in values:
                start = fill(head, TYPE=type_word(form, type)) if key else head
                named = self._filled(start, "KEY", key) if key else self._literal(start)
                options.append(f"{named} {value}")
        return " | ".join(options)

    def _string(self, schema: dict[str, Any], closer: str) -> str:
        """An unquoted string."""
        if values := choices(schema):
            return self._terminal(" | ".join(map(quote, values)))
        rules = [self._text_without(closer)]
        if "minLength" in schema or "maxLength" in schema:
            low, high = schema.get("minLength", 0), schema.get("maxLength", "")
            rules.append(_regex(f"(?s:.{{{low},{high}}})"))
        if isinstance(wanted := schema.get("pattern"), str):
            before = "" if wanted.startswith("^") else "(?s:.*)"
            after = "" if wanted.endswith("$") else "(?s:.*)"
            rules.append(_regex(f"{before}(?:{wanted.removeprefix('^').removesuffix('$')}){after}"))
        return self._terminal(" & ".join(rules))

    def _json(self, schema: dict[str, Any], root: dict[str, Any]) -> str:
        options = {"x-guidance": _SPACING | {"coerce_one_of": True}}
        return self._rule(f"%json {json.dumps(detached(schema, root) | options)}")


def _regex(source: str) -> str:
    escaped = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), source)
    return f"/{escaped}/"
