"""Runs a Jinja chat template as Transformers does, in a sandbox."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import wraps
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from fireside.templates.errors import LimitError, TemplateError
from fireside.templates.sandbox.limits import (
    MAX_SOURCE_CHARS,
    MAX_TEXT_CHARS,
    BudgetExceededError,
    budget,
    call_size,
    enforce_limits,
    metered_loop,
    operation_size,
    text_size,
)

OVERRIDE_HINT = "to use another template, pass --template FILE"
# Free filters build nothing large, so they are not metered. The removed filters and methods can
# build huge texts, and no chat template needs them.
_FREE_FILTERS = {"abs", "count", "d", "default", "first", "items", "last", "length", "map"}
_FREE_FILTERS |= {"reject", "rejectattr", "reverse", "select", "selectattr"}
_REMOVED_FILTERS = {"urlize", "wordwrap"}
_REMOVED_METHODS = {"expandtabs", "format_map", "to_bytes", "translate"}
_DICT_METHODS = frozenset(dir(dict))


def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE_CHARS:
        message = (
            f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE_CHARS:,}"
        )
        raise LimitError(message, OVERRIDE_HINT)
    source = source.removeprefix("\ufeff")
    if not source.strip():
        raise TemplateError("the chat template is empty", OVERRIDE_HINT)
    # Trailing blank lines come from a text editor, and would otherwise end every prompt.
    source = source.rstrip() if source.rstrip().endswith("%}") else source
    with _translate_errors(), enforce_limits():
        tree = _MeteringTransformer().visit(_SANDBOX.parse(source))
        return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def run_template(template: Template, variables: dict[str, Any]) -> str:
    with _translate_errors(), enforce_limits():
        return template.render(variables)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except TemplateSyntaxError as error:
        cause = f"the chat template is broken at line {error.lineno}"
        raise TemplateError(cause, OVERRIDE_HINT, private=error.message or "") from None
    except TemplateError:
        raise
    except RecursionError:
        cause = "the chat template was stopped: it nests too deeply"
        raise TemplateError(cause, OVERRIDE_HINT) from None
    except BudgetExceededError as error:
        hint = f"shorten the conversation, or {OVERRIDE_HINT}"
        raise LimitError(f"the chat template was stopped: {error}", hint) from None
    except Exception as error:  # A template can make Python raise anything.
        raise TemplateError("the chat template failed", OVERRIDE_HINT, private=str(error)) from None


def _raise_exception(message: str) -> NoReturn:
    cause = "the model's chat template refuses this conversation"
    raise TemplateError(cause, f"change the request, or {OVERRIDE_HINT}", private=str(message))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's `tojson`, which escapes HTML and sorts keys, unlike models' training data."""
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
    )


def _concatenate(pieces: Iterable[Any]) -> str:
    charge = budget.get().charge
    texts, size = [], 0
    for piece in pieces:
        texts.append(str(piece))
        size += len(texts[-1])
        if size > MAX_TEXT_CHARS:
            break
    charge(size)
    return "".join(texts)


def _charge_literal(value: Any) -> Any:
    budget.get().charge(text_size(value))
    return value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its own context first.
    skip = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def metered(*args: Any, **options: Any) -> Any:
        arguments = [list(arg) if isinstance(arg, Iterator) else arg for arg in args]
        budget.get().charge(call_size(name, [*arguments[skip:], *options.values()]))
        return function(*arguments, **options)

    return metered


class _GenerationExtension(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _MeteringTransformer(NodeTransformer):
    """Charges the budget for what the sandbox has no hook for: loops, `~` and literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = self._apply_filter("_metered_loop", node.iter)
                self._add_early_break(node)
            case nodes.Concat():
                return self._apply_filter("_concatenate", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return self._apply_filter("_charge_literal", node)
        return node

    @staticmethod
    def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

    @staticmethod
    def _add_early_break(loop: nodes.For) -> None:
        """Add a `break` to a loop whose whole body is under `if not state.found`, or the like.

        Gemma 4's template runs such a search for each message, which would take quadratic time.
        """
        match loop.body, loop.target:
            case [nodes.If() as branch], nodes.Name(name=item) if not loop.else_:
                negated = branch.test.node if isinstance(branch.test, nodes.Not) else None
                match negated or branch.test:
                    case nodes.Getattr(node=nodes.Name(name=state)) if state not in (item, "loop"):
                        if not branch.body:
                            branch.body = [nodes.Break()]
                        elif not branch.elif_ and not branch.else_:
                            branch.else_ = [nodes.Break()]


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    concat = staticmethod(_concatenate)

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationExtension]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        filters: dict[str, Any] = self.filters | {"tojson": _to_json, "from_json": json.loads}
        self.filters = {
            name: function if name in _FREE_FILTERS else _metered(name, function)
            for name, function in filters.items()
            if name not in _REMOVED_FILTERS
        } | {
            "_metered_loop": metered_loop,
            "_concatenate": _concatenate,
            "_charge_literal": _charge_literal,
        }
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A fast path for a message's fields, which Jinja would find only after an AttributeError.
        if type(obj) is dict and attribute not in _DICT_METHODS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        # Jinja hands out a method that it has wrapped without asking `is_safe_attribute`.
        wrapped = super().wrap_str_format(value)
        return None if wrapped and value.__name__ in _REMOVED_METHODS else wrapped

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is Namespace:
            return not attr.startswith("_")
        return attr not in _REMOVED_METHODS and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget.get().charge(operation_size(operator, left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        # Jinja's sandbox wraps `str.format`, so unwrap it to see which method is called.
        method = getattr(function, "__wrapped__", function)
        size = 0
        if isinstance(method, BuiltinMethodType):
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            named = [value for key, value in options.items() if not key.startswith("_")]
            size = call_size(method.__name__, [method.__self__, *args, *named])
        elif function is dict:
            size = text_size([args, options])
        budget.get().charge(size)
        return super().call(context, function, *args, **options)


_SANDBOX = _Sandbox()
