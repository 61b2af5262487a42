"""A model's chat template: turns a conversation into a prompt, and makes its reply's parser."""

import json
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from fireside.templates.conversation import Conversation, Message, Tool
from fireside.templates.dialects import ThoughtStyle
from fireside.templates.errors import LimitError, TemplateError
from fireside.templates.parsing.literals import GEMMA_QUOTE
from fireside.templates.parsing.parser import ReplyFormat, ReplyParser
from fireside.templates.parsing.schema import Json
from fireside.templates.prompt import Grammar, Prompt, Specials
from fireside.templates.rendering.enforceable import enforceable, loosened
from fireside.templates.rendering.grammar import CallGrammar
from fireside.templates.rendering.instructions import AFTER_RESULTS, instructed
from fireside.templates.rendering.listing import Lister
from fireside.templates.rendering.placeholders import Placeholders, any_of
from fireside.templates.rendering.prefill import continued
from fireside.templates.rendering.probe import Probe, template_variables
from fireside.templates.rendering.thoughts import place_thought, switches
from fireside.templates.rendering.turns import Habits, Shaper, shape_tools
from fireside.templates.sandbox.environment import compile_template, run_template
from fireside.templates.sandbox.limits import OverLimitError, limited

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """Compiled and probed once, then safe to use from any thread. No source means ChatML."""

    def __init__(self, source: str | None, specials: Specials) -> None:
        source = CHATML if source is None else source
        self._template = compile_template(source)
        self._specials = specials
        with limited():
            self._probe = probe = Probe(self._template, source, specials)
            self._lister = Lister(probe.with_tool)
        self.habits = probe.habits
        self.style = probe.styles[0] if probe.styles else None
        self.thinks, self.thinks_by_default = probe.thinks, probe.thinks_by_default
        self.native_tools = probe.habits.lists_tools or probe.habits.writes_calls

        rows = [astuple(row) for row in (*probe.styles, probe.habits.form)]
        dialect = " ".join([GEMMA_QUOTE, *_texts(rows)])
        # Some user-defined tokens are ordinary text, such as Gemma's `<table>` and runs of spaces.
        tokens = [token for token in specials.tokens if len(token.strip()) > 2]
        self._marks = [token for token in tokens if token in dialect]
        self._controls = [mark for mark in self._marks if mark in specials.controls]
        # A model that starts the user's next turn has ended its own, whether or not it says so.
        turn_marks = [token for token in specials.controls if token in probe.between_turns]
        self._ends = [specials.controls[token] for token in turn_marks if token not in dialect]
        used = [token for token in tokens if token in probe.seen]
        tags = [tag for style in probe.styles for tag in (style.opener, style.closer)]
        self._hidden = any_of([*specials.controls, *self._marks, *used, *self._whole(tags)])

    def _whole(self, tags: list[str]) -> list[str]:
        """The tags that hold no special token, whose tokens are hidden one by one."""
        return [tag for tag in tags if not any(mark in tag for mark in self._marks)]

    def render(self, conversation: Conversation, answer: Grammar | None = None) -> Prompt:
        """`answer` is what binds the answer. The prompt's grammar is made from it."""
        if not conversation.messages:
            raise TemplateError("the conversation has no messages", "send at least one")
        try:
            with limited():
                return self._render(conversation, answer)
        except OverLimitError as error:
            hint = "send fewer or smaller schemas"
            raise LimitError(f"reading the request's schemas was stopped: {error}", hint) from None
        except RecursionError:
            hint = "flatten the tools' schemas and the calls' arguments"
            raise TemplateError("the request nests too deeply", hint) from None

    def parser(self, conversation: Conversation, prompt: Prompt, stop: list[str]) -> ReplyParser:
        thought = prompt.thought
        style = thought.style if thought else None
        max_calls = None if conversation.parallel_calls else 1
        format = ReplyFormat(
            style=style,
            in_thought=bool(thought and thought.open),
            in_answer=_begun(conversation) is not None,
            closing_token=bool(style and style.closer in self._specials.tokens),
            tags_are_text=bool(style and _tags_are_text(conversation, prompt, style)),
            form=self.habits.form,
            tools=conversation.tools,
            max_calls=max_calls if _offered(conversation) else 0,
            marks=self._controls,
            controls=self._specials.controls,
        )
        return ReplyParser(format, stop)

    def _render(self, conversation: Conversation, answer: Grammar | None) -> Prompt:
        held = Placeholders(self._hidden, self._specials.tokens)
        tools, calls = conversation.tools, bool(_offered(conversation))
        begun = _begun(conversation)
        turns = instructed(conversation.messages[: -1 if begun else None], conversation, answer)
        variables = held.hide(conversation.variables) | switches(self._probe, conversation)

        def run(habits: Habits) -> str:
            messages = Shaper(habits, self.style, held).shape(turns, tools, variables)
            fitted = [self._lister.fit(tool) for tool in tools] if habits.lists_tools else []
            listed = held.hide(shape_tools(fitted))
            given = template_variables(habits, self._specials, messages, listed, variables)
            return run_template(self._template, given)

        habits = self.habits
        if self.thinks and conversation.wants_thought is not False:
            habits = replace(habits, after_results=AFTER_RESULTS)
        try:
            text = run(habits)
        except TemplateError as error:
            if not tools or isinstance(error, LimitError):
                raise
            # Some templates take only simple schemas. Those tools are described for them.
            text = run(replace(habits, lists_tools=False))

        thought = None
        if self.style:
            text, thought = place_thought(
                self._probe, text, conversation, begun=bool(begun), calls=calls
            )
        if begun:
            text += held.hide(begun.text)
        return Prompt(held.restore(text), thought, self._grammar(conversation, answer), self._ends)

    def _grammar(self, conversation: Conversation, answer: Grammar | None) -> Grammar | None:
        tools, name = _offered(conversation), conversation.tool_name
        if name is not None:
            tools = [tool for tool in tools if tool.name == name]
            if not tools:
                known = ", ".join(tool.name for tool in conversation.tools) or "none"
                cause = "tool_choice names a function that is not among the tools"
                raise TemplateError(cause, f"the tools are: {known}", private=repr(name))
        required = name is not None or conversation.tool_choice == "required"
        if required and not tools:
            raise TemplateError("tool_choice requires a call, but no tools are given", "add tools")
        if answer and not required:
            answer = _answer_grammar(answer, _begun(conversation))
            # Once the answer has begun, it is too late for a call.
            if not tools or (answer.begun and answer.kind == "schema"):
                return answer
        if not tools:
            return None
        grammar = CallGrammar(self.habits.form, self.style, self._specials, self._marks)
        # A model that was never taught to end its calls would be bound to make more for ever.
        parallel = conversation.parallel_calls and name is None and self.native_tools
        if required:
            return grammar.required([_bound(tool) for tool in tools], parallel)
        if answer:
            either = grammar.or_schema(tools, parallel, _schema(answer))
            return replace(either, greedy=answer.greedy)
        is_guided = self.habits.form.needs_grammar or any(tool.strict for tool in tools)
        return grammar.or_text(tools, parallel) if is_guided else None


def _texts(values: Any) -> list[str]:
    if isinstance(values, list | tuple):
        return [text for value in values for text in _texts(value)]
    return [values] if isinstance(values, str) else []


def _bound(tool: Tool) -> Tool:
    """The tool with the schema that its arguments are held to."""
    if tool.strict:
        return tool
    return replace(tool, parameters=enforceable(tool.parameters, forgiving=True))


def _answer_grammar(answer: Grammar, begun: Message | None) -> Grammar:
    prefill = begun.text if begun else ""
    if answer.kind != "schema":
        return replace(answer, begun=prefill)
    answer = loosened(answer)
    if not prefill:
        return answer
    schema, prefill = continued(_schema(answer), prefill)
    return replace(answer, source=json.dumps(schema), begun=prefill)


def _schema(answer: Grammar) -> Json:
    if answer.kind != "schema":
        hint = "use a JSON schema, which can hold choices as an enum, or leave the tools out"
        raise TemplateError("a grammar cannot be combined with tools", hint)
    try:
        return msgspec.json.decode(answer.source, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise TemplateError("the schema is not valid", "correct it", private=str(error)) from None


def _offered(conversation: Conversation) -> list[Tool]:
    return [] if conversation.tool_choice == "none" else conversation.tools


def _tags_are_text(conversation: Conversation, prompt: Prompt, style: ThoughtStyle) -> bool:
    """Whether the answer is bound, goes on from an opener, or may be about the closer."""
    if prompt.grammar and not prompt.grammar.free_text:
        return True
    if (begun := _begun(conversation)) and style.opener in begun.text:
        return True
    asked = (each for each in conversation.messages if each.role != "assistant")
    return any(style.closer in message.text for message in asked)


def _begun(conversation: Conversation) -> Message | None:
    """The start of an answer that the client wrote, for the model to continue."""
    *earlier, last = conversation.messages
    return last if earlier and last.role == "assistant" and last.text and not last.calls else None
