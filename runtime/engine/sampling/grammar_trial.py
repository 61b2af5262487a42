"""Translates a grammar for llguidance. Run as a program, it also compiles it, or dies trying."""

import os
import resource
import sys
from typing import Any

import llguidance

from fireside.templates.prompt import Grammar

# CPU time, so that a busy machine refuses nothing.
TRIAL_SECONDS = 2
# Fixed spacing cannot run on for ever, and makes all between two values known in advance.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def translate(grammar: Grammar) -> str:
    """Raises ValueError if the source cannot be read."""
    if grammar.kind == "schema":
        return llguidance.LLMatcher.grammar_from_json_schema(grammar.source, overrides=JSON_STYLE)
    return llguidance.grammar_from("grammar", grammar.source)


def main() -> None:
    # The model's threads come first.
    os.nice(10)
    # At a hard limit the kernel sends SIGKILL, which leaves no core dump.
    resource.setrlimit(resource.RLIMIT_CPU, (TRIAL_SECONDS, TRIAL_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kind: Any = sys.argv[1]
    try:
        source = translate(Grammar(kind, sys.stdin.buffer.read().decode()))
    except ValueError as error:
        sys.exit(str(error))
    # Only the time counts here. Faults are found later, with the model's own vocabulary.
    llguidance.LLMatcher.validate_grammar(source, limits=LIMITS)
    sys.stdout.buffer.write(source.encode())


if __name__ == "__main__":
    main()
