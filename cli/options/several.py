"""Lets `-f` and `-i` take all the paths that follow them, as a shell's glob leaves them."""

import os
import re
from typing import Any

from typer.core import TyperCommand

from fireside.cli.inputs.folders import matching
from fireside.cli.options.choose import is_at_hand
from fireside.cli.terminal.output import note, warn

FLAGS = ("-f", "--file", "-i", "--image")
FILE_NAME = re.compile(r"[\w./~*-]*[\w*-]\.[A-Za-z]\w{0,4}")


class SeveralPaths(TyperCommand):
    """Reads `-f a b 'question'` as `-f a -f b 'question'`."""

    # How many arguments the command needs for itself, though they are paths and follow a flag.
    needs = 0

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = {
            flag
            for option in self.params
            if option.param_type_name == "option" and not getattr(option, "is_flag", False)
            for flag in option.opts
        }
        arguments, flag_of = _arguments(args, with_value)
        for at in list(flag_of)[::-1][: max(self.needs - len(arguments), 0)]:
            note(f"{args[at]} is read as the input, and is not included by {flag_of.pop(at)}")
        spread = []
        for at, word in enumerate(args):
            spread += [flag_of[at], word] if at in flag_of else [word]
        return super().parse_args(ctx, spread)


def _arguments(args: list[str], with_value: set[str]) -> tuple[list[int], dict[int, str]]:
    """The places of the command's own arguments, and of those that a flag before them takes."""
    arguments: list[int] = []
    flag_of: dict[int, str] = {}
    at = 0
    while at < len(args):
        word, at = args[at], at + 1
        if word == "--":
            return [*arguments, *range(at, len(args))], flag_of
        if word == "-" or not word.startswith("-"):
            arguments.append(at - 1)
            continue
        at += word in with_value
        if (flag := word.partition("=")[0]) in FLAGS:
            count = _paths_at_start(args[at:])
            flag_of |= dict.fromkeys(range(at, at + count), flag)
            at += count
    return arguments, flag_of


def _paths_at_start(args: list[str]) -> int:
    end = next((at for at, word in enumerate(args) if word.startswith("-")), len(args))
    count = next((at for at in range(end) if not _is_path(args[at])), end)
    rest = args[count:end]
    if rest and FILE_NAME.fullmatch(rest[0]) and (len(rest) == 1 or " " in rest[-1]):
        if not is_at_hand(rest[0]):
            warn(f"there is no file {rest[0]}, so that name is taken as part of the prompt")
    elif rest and " " not in rest[0] and not is_at_hand(rest[0]):
        # A prompt without quotes may begin with a folder's name: `-f main.py test this`.
        while count and args[count - 1].isalpha():
            count -= 1
    return count


def _is_path(word: str) -> bool:
    if os.path.lexists(word):
        return not is_at_hand(word)
    is_pattern = "*" in word and not re.search(r"\s", word)
    return is_pattern and any(matching(os.path.expanduser(word)))  # noqa: PTH111
