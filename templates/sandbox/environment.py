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
    MAX_SOURCE,
    MAX_TEXT,
    OverLimitError,
    budget,
    call_size,
    limited,
    operation_size,
    paced,
    weight,
)

OVERRIDE = "to use another template, pass --template FILE"
# Free filters build nothing large, so they are not metered. The removed filters and methods can
# build huge texts, and no chat template needs them.
_FREE_FILTERS = {"abs", "count", "d", "default", "first", "items", "last", "length", "map"}
_FREE_FILTERS |= {"reject", "rejectattr", "reverse", "select", "selectattr"}
_REMOVED_FILTERS = {"urlize", "wordwrap"}
_REMOVED_METHODS = {"expandtabs", "format_map", "to_bytes", "translate"}
_DICT_METHODS = frozenset(dir(dict))


class _RefusalError(Exception):
    """The template's own complaint about a conversation."""


def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        message = f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE:,}"
        raise LimitError(message, OVERRIDE)
    source = source.removeprefix("\ufeff")
    if not source.strip():
        raise TemplateError("the chat template is empty", OVERRIDE)
    # Blank lines after the last statement are an editor's, and would end every prompt.
    source = source.rstrip() if source.rstrip().endswith("%}") else source
    with _explained(), limited():
        tree = _Meter().visit(_SANDBOX.parse(source))
        return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def run_template(template: Template, variables: dict[str, Any]) -> str:
    with _explained(), limited():
        return template.render(variables)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except TemplateSyntaxError as error:
        cause = f"the chat template is broken at line {error.lineno}"
        raise TemplateError(cause, OVERRIDE, private=error.message or "") from None
    except _RefusalError as error:
        cause = "the model's chat template refuses this conversation"
        hint = f"change the request, or {OVERRIDE}"
        raise TemplateError(cause, hint, private=str(error)) from None
    except RecursionError:
        raise TemplateError(
            "the chat template was stopped: it nests too deeply", OVERRIDE
        ) from None
    except OverLimitError as error:
        hint = f"shorten the conversation, or {OVERRIDE}"
        raise LimitError(f"the chat template was stopped: {error}", hint) from None
    except Exception as error:  # A template can make Python raise anything.
        raise TemplateError("the chat template failed", OVERRIDE, private=str(error)) from None


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        list(value) if isinstance(value, Iterator) else value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
    )


def _concatenate(pieces: Iterable[Any]) -> str:
    build = budget.get().build
    texts, size = [], 0
    for piece in pieces:
        texts.append(str(piece))
        size += len(texts[-1])
        if size > MAX_TEXT:
            break
    build(size)
    return "".join(texts)


def _weighed(value: Any) -> Any:
    budget.get().build(weight(value))
    return value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its own context first.
    skip = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def metered(*args: Any, **options: Any) -> Any:
        given = [list(arg) if isinstance(arg, Iterator) else arg for arg in args]
        budget.get().build(call_size(name, [*given[skip:], *options.values()]))
        return function(*given, **options)

    return metered


class _Generation(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Meter(NodeTransformer):
    """Routes what the sandbox has no hook for through the budget: loops, `~` and literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = self._through("_paced", node.iter)
                self._end_search(node)
            case nodes.Concat():
                return self._through("_concatenate", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return self._through("_weighed", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

    @staticmethod
    def _end_search(loop: nodes.For) -> None:
        """Add a `break` to a loop whose whole body is under `if not state.found`, or the like.

        Gemma 4's template runs such a search for each message, which would take quadratic time.
        """
        match loop.body, loop.target:
            case [nodes.If() as branch], nodes.Name(name=item) if not loop.else_:
                negated = branch.test.node if isinstance(branch.test, nodes.Not) else None
                match negated or branch.test:
                    case nodes.Getattr(node=nodes.Name(name=flags)) if flags not in (item, "loop"):
                        if not branch.body:
                            branch.body = [nodes.Break()]
                        elif not branch.elif_ and not branch.else_:
                            branch.else_ = [nodes.Break()]


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    concat = staticmethod(_concatenate)

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        filters: dict[str, Any] = self.filters | {"tojson": _to_json, "from_json": json.loads}
        self.filters = {
            name: function if name in _FREE_FILTERS else _metered(name, function)
            for name, function in filters.items()
            if name not in _REMOVED_FILTERS
        } | {"_paced": paced, "_concatenate": _concatenate, "_weighed": _weighed}
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Nearly every look-up is a message's field, which the general path finds by an exception.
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
        budget.get().build(operation_size(operator, left, right))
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
            size = weight([args, options])
        budget.get().build(size)
        return super().call(context, function, *args, **options)


_SANDBOX = _Sandbox()
