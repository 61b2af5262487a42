"""The text of `--help`, with its examples."""

from typing import Any

from typer.core import TyperGroup


def write_help(command: Any, context: Any, formatter: Any) -> None:
    """Write a command's help as plain text, with options and subcommands under headings.

    A command's docstring may end with "Examples:" and its lines, which come last and unwrapped.
    """
    description, _, examples = (command.help or "").partition("Examples:")
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    placeholders = ["COMMAND"] if isinstance(command, TyperGroup) else map(_placeholder, arguments)
    formatter.write_usage(context.command_path, " ".join(["[OPTIONS]", *placeholders]))
    formatter.write_paragraph()
    formatter.write_text(description.strip())
    sections: dict[str, list[tuple[str, str]]] = {}
    for argument in arguments:
        sections.setdefault("Arguments", []).append((_name(argument), argument.help or ""))
    for name in command.list_commands(context) if isinstance(command, TyperGroup) else []:
        if not (subcommand := command.commands[name]).hidden:
            heading = subcommand.rich_help_panel or "Commands"
            sections.setdefault(heading, []).append((name, subcommand.get_short_help_str(200)))
    for option in command.get_params(context):
        if option.param_type_name == "option" and not option.hidden:
            heading = option.rich_help_panel or "Options"
            sections.setdefault(heading, []).append(_option_row(option))
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows, col_max=26)
    if examples:
        formatter.write(f"\nExamples:{examples}\n")


def _name(parameter: Any) -> str:
    name: str = parameter.metavar or parameter.name.upper()
    return name.strip("[]")


def _placeholder(argument: Any) -> str:
    name = _name(argument)
    if argument.nargs == -1:
        name += "..."
    return name if argument.required else f"[{name}]"


def _option_row(option: Any) -> tuple[str, str]:
    flags = ", ".join(sorted(option.opts, key=len) + option.secondary_opts)
    text = option.help or ""
    if option.is_flag:
        return flags, text
    if option.show_default and option.default not in (None, "", [], ()):
        text += f" Default: {option.default}."
    return f"{flags} {_name(option)}", text
