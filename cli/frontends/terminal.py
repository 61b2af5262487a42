"""What every terminal front end of a turn does alike: tool calls, approvals and warnings."""

from fireside.cli.terminal.calls import call_line, result_lines
from fireside.cli.terminal.output import CYAN, note, print_styled, warn
from fireside.cli.turn.frontend import Frontend
from fireside.templates.conversation import Call


class TerminalFrontend(Frontend):
    def show_call(self, call: Call) -> None:
        print_styled("", call_line(call), CYAN)

    def show_result(self, text: str) -> None:
        note("\n".join(result_lines(text)))

    def ask_approval(self, tool_name: str) -> str | None:
        from fireside.cli.terminal.confirm import choose_answer

        return choose_answer(f"  Run {tool_name}?", ["yes", "no", "always"])

    def warn(self, text: str) -> None:
        warn(text)
