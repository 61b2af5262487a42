"""Lets `-f` and `-i` take all the paths that follow them, as a shell's glob leaves them."""

import os
import re
from typing import Any

from typer.core import TyperCommand

from fireside.cli.models.choose import is_known_model, is_prompt
from fireside.runtime.core.errors import InvalidRequest

FLAGS = ("-f", "--file", "-i", "--image")
# One word with a slash or an extension.
PATH = re.compile(rf"\S*([/{re.escape(os.sep)}]\S*|\.[A-Za-z*]\w{{0,9}})")

# A file name with spaces. A prompt can match too, but then it ends in one of the attached files.
DOCUMENT = re.compile(r"(\S+ +){1,5}(\S+\.(pdf|docx?|xlsx?|ods|csv|txt|md|png|jpe?g))", re.I)


class MultiPathCommand(TyperCommand):
    """Reads `-f a b 'question'` as `-f a -f b 'question'`.

    Each word up to the next option is a path, even if there is no such file, so that a mistyped
    name is an error. But a model ends the paths, and the last word may be the command's own.
    """

    def is_positional(self, word: str, earlier: list[str]) -> bool:
        """Whether the last word of some paths is the prompt, given the arguments before it."""
        has_prompt = len(earlier) > 1 or any(map(is_prompt, earlier))
        if has_prompt or os.path.lexists(word) or PATH.fullmatch(word):
            return False
        if not is_prompt(word):
            _check_spelling(word)
        return True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = {
            flag
            for option in self.params
            if option.param_type_name == "option" and not getattr(option, "is_flag", False)
            for flag in option.opts
        }
        arguments, flag_of = _arguments(args, with_value)
        earlier = [args[index] for index in arguments]
        ends = [
            index
            for index in flag_of
            if index + 1 not in flag_of and index > max(arguments, default=0)
        ]
        ends = [index for index in ends if not _is_document_name(args[index], args)]
        argument_index = next(
            (index for index in reversed(ends) if self.is_positional(args[index], earlier)), None
        )
        expanded = []
        for index, word in enumerate(args):
            if index not in flag_of or index == argument_index:
                expanded.append(word)
            else:
                _check_exists(word, flag_of[index])
                expanded += [flag_of[index], word]
        return super().parse_args(ctx, expanded)


def _arguments(args: list[str], with_value: set[str]) -> tuple[list[int], dict[int, str]]:
    """The indices of the positional arguments, and the flag of each extra path by its index."""
    arguments: list[int] = []
    flag_of: dict[int, str] = {}
    flag = ""
    words = enumerate(args)
    for index, word in words:
        if word == "--":
            arguments += [later for later, _ in words]
        elif word.startswith("-") and word != "-":
            flag = word.partition("=")[0] if word.startswith("--") else word[:2]
            if word in with_value:
                next(words, None)
        elif flag in FLAGS and word != "-" and (arguments or not is_known_model(word)):
            flag_of[index] = flag
        else:
            arguments.append(index)
            flag = ""
    return arguments, flag_of


def _is_document_name(word: str, args: list[str]) -> bool:
    if os.path.lexists(word) or not (found := DOCUMENT.fullmatch(word)):
        return False
    others = (other for other in args if other != word)
    return not any(other.endswith(found[2]) or os.path.isdir(other) for other in others)  # noqa: PTH112


def _check_exists(word: str, flag: str) -> None:
    """Refuse a word that is no file and does not look like a path: it may be a stray prompt."""
    if not (os.path.lexists(word) or PATH.fullmatch(word) or "*" in word):
        raise InvalidRequest(
            f"there is no file {word[:60]!r}, and {flag} takes the words after it as files",
            f"check the name; a model goes before {flag}, and a prompt in quotes or after -p",
        )


def _check_spelling(word: str) -> None:
    """Refuse a one-word prompt that is close to a file's name, such as `Makefil`."""
    from difflib import get_close_matches

    names = {name.lower(): name for name in os.listdir()}  # noqa: PTH208
    if similar := get_close_matches(word.lower(), names, n=1, cutoff=0.8):
        raise InvalidRequest(
            f"there is no file {word!r}",
            f"did you mean {names[similar[0]]}? If it is the prompt, give it with -p",
        )
