"""A template is stopped before it does harm."""

import tracemalloc

import pytest

from fireside.templates.conversation import Call, Message, Tool
from fireside.templates.errors import TemplateError
from fireside.templates.prompt import SpecialTokens
from fireside.templates.rendering.template import ChatTemplate
from fireside.templates.sandbox import limits
from tests.templates.helpers import GEMMA, QWEN, WEATHER, ask, render_text, say, template

MEGA = "{% set s = 'x' * 1000000 %}{% set ns = namespace(s=s, l=[]) %}"
LOOP = "{% for i in range(100000) %}"


def run(source):
    return ChatTemplate(source, SpecialTokens()).render(ask())


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ namespace().__class__.mro() }}",
        "{{ namespace(_private='x')._private.upper() }}",
        "{{ '{0.__class__.__mro__}'.format('') }}",
        "{{ (messages | attr('__class__')).mro() }}",
    ],
)
def test_python_internals_are_blocked(source):
    with pytest.raises(TemplateError, match="unsafe"):
        run(source)


@pytest.mark.parametrize(
    "call",
    [
        "'x'.expandtabs(9)",
        "'x'.format_map({})",
        "'x'['format_map']({})",
        "'x'.translate({})",
        "(1).to_bytes(9, 'big')",
    ],
)
def test_unmetered_methods_are_blocked(call):
    with pytest.raises(TemplateError, match="unsafe"):
        run(f"{{{{ {call} }}}}")


def test_including_a_file_is_blocked():
    with pytest.raises(TemplateError, match="no loader"):
        run("{% include 'other.jinja' %}")


@pytest.mark.parametrize(
    "source",
    [
        LOOP * 3 + "{% endfor %}" * 3,
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_time_is_limited(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)
    with pytest.raises(TemplateError, match=r"more than 0\.1 seconds"):
        run(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 10000000000 }}",
        "{{ [s] * 100000 }}",
        "{{ 9 ** 9999999999 }}",
        "{{ 'x'.center(10000000000) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:>9999999999}'.format(1) }}",
        "{{ s.replace('x', s) }}",
        "{{ s | replace('x', new=s) }}",
        "{{ s.join(s) }}",
        "{{ s | join(s) }}",
        "{{ range(1000) | map('string') | join(s) }}",
        "{{ ('\n' * 100000) | indent(s, blank=true) }}",
        "{{ range(1000) | list | tojson(indent=1000000) }}",
        "{{ range(100000) | map('center', 1000000) | list }}",
        LOOP + "{{ s }}{% endfor %}",
        "{% set all %}" + LOOP + "{{ s }}{% endfor %}{% endset %}",
        LOOP + "{% set ns.s = ns.s + ns.s %}{% endfor %}",
        LOOP + "{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        LOOP + "{% set ns.s = [ns.s, ns.s] %}{% endfor %}{{ ns.s }}",
        LOOP + "{% set _ = ns.l.append(s[i:]) %}{% endfor %}",
    ],
)
def test_memory_is_limited(source):
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match="was stopped: it made"):
            run(MEGA + source)
        assert tracemalloc.get_traced_memory()[1] < 2 * limits.MAX_TOTAL_CHARS
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source", ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{ " + "(" * 9999 + " }}"]
)
def test_nesting_is_limited(source):
    with pytest.raises(TemplateError, match="nests too deeply"):
        run(source)


def test_a_huge_source_is_refused():
    with pytest.raises(TemplateError, match="the limit is 262,144"):
        run("{{ 1 }}" * 100_000)


def test_a_deep_schema_is_refused():
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(TemplateError, match="nests too deeply"):
        template(QWEN).render(ask(tools=[Tool("deep", "", schema)]))


@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_work_is_linear_in_the_conversations_length(name, monkeypatch):
    chat, budgets, original = template(name), [], limits.Budget
    monkeypatch.setattr(limits, "Budget", lambda: budgets.append(original()) or budgets[-1])
    call = Message("assistant", calls=[Call("1", "weather", '{"city": "Oslo"}')])
    turn = [say("user", "Weather?"), call, say("tool", "18 C", call_id="1"), say("assistant", "Ok")]
    for turns in [50, 500]:
        render_text(chat, *turn * turns, turn[0], tools=[WEATHER])
    assert budgets[1].steps < 11 * budgets[0].steps
