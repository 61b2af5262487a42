"""Markdown drawn line by line as it arrives, so that a finished line is never drawn again.

rich's own renderer needs the whole text, joins a poem's lines, and drops whatever looks like
HTML, such as `List<String>`. This one removes only the marks that it turns into a style.
"""

import re

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import (
    Comment,
    Generic,
    Keyword,
    Name,
    Number,
    Operator,
    String,
    is_token_subtype,
)
from pygments.util import ClassNotFound
from rich import box
from rich.console import Console
from rich.style import Style
from rich.syntax import ANSISyntaxTheme
from rich.table import Table
from rich.text import Text

from fireside.cli.fences import Fence, open_fence
from fireside.runtime.core.text import printable

HEADING = re.compile(r"(#{1,6}) +(.*)")
RULE = re.compile(r"-{3,}|\*{3,}|_{3,}")
LINE_PREFIX = re.compile(r"(?P<quote>(?:> ?)*)(?P<indent> *)(?P<item>[-*+] |\d{1,9}[.)] )?")
ALIGNMENT = re.compile(r":?-+:?")
# Marks inside a word stay, as in 2*3*4 and __init__, except for a bold start: **B**ureau.
# A span's length is limited, so that marks which are never closed cost no quadratic search.
SPAN = re.compile(
    r"(?<!`)(?P<ticks>`{1,2})(?P<code>[^`].{0,500}?)(?<!`)(?P=ticks)(?!`)"
    r"|\\(?P<escaped>[*`|])"
    r"|(?<![\w*])\*\*(?P<start>\w{1,40}:?)\*\*(?=[A-Za-z])"
    r"|(?<![\w*])(?P<marks>\*{1,3}|~~|_)(?P<marked>[^\s*_].{0,500}?)(?<!\s)(?P=marks)(?![\w*])"
    r"|\[(?P<label>[^][]{1,200})\]\((?P<url>https?://[^\s()]{1,500})\)",
    re.ASCII,
)
MARK_STYLES = {"*": "italic", "_": "italic", "**": "bold", "***": "bold italic", "~~": "strike"}
# The terminal's own palette, which suits its background, light or dark.
CODE_THEME = ANSISyntaxTheme(
    {
        Comment: Style(dim=True),
        Comment.Preproc: Style(color="magenta"),
        Keyword: Style(color="magenta"),
        Keyword.Type: Style(color="cyan"),
        Operator.Word: Style(color="magenta"),
        Name.Builtin: Style(color="cyan"),
        Name.Class: Style(color="bright_blue"),
        Name.Decorator: Style(color="yellow"),
        Name.Function: Style(color="bright_blue"),
        Name.Tag: Style(color="bright_blue"),
        Number: Style(color="yellow"),
        String: Style(color="green"),
        Generic.Deleted: Style(color="red"),
        Generic.Inserted: Style(color="green"),
    }
)
# The kinds of token that may span lines.
MULTILINE = (String, Comment)
# How much of an unfinished line or table is drawn. The rest follows once it is whole.
MAX_LIVE_CHARS = 3000
MAX_LIVE_ROWS = 20


class Markdown:
    """A streaming renderer. `feed` and `finish` return final rows, and `pending` the rest."""

    def __init__(self, console: Console, indent: int = 0) -> None:
        self.console = console
        self.indent = indent
        self.partial_line: list[str] = []
        self.table_lines: list[str] = []
        self.code: CodeBlock | None = None
        self.started = False
        # A blank row waits for the next line, so that a reply never ends in one.
        self.gap: list[Text] = []

    @property
    def width(self) -> int:
        return max(self.console.width - self.indent - 1, 4)

    def feed(self, text: str) -> list[Text]:
        *ends, rest = text.split("\n")
        rows = []
        for end in ends:
            rows += self._render_line(printable("".join(self.partial_line) + end).expandtabs(4))
            self.partial_line = []
        self.partial_line.append(rest)
        return rows

    def finish(self) -> list[Text]:
        rows = self.feed("\n") if any(self.partial_line) else []
        return rows + self._end_table()

    def pending(self) -> list[Text]:
        self.partial_line = ["".join(self.partial_line)]
        # Only the end of a very long line is drawn. Its start moves on in large steps, since
        # moving it with each word would wrap all the rows anew.
        hidden = max(len(self.partial_line[0]) // MAX_LIVE_CHARS - 1, 0) * MAX_LIVE_CHARS
        line = printable(self.partial_line[0][hidden:]).expandtabs(4)
        if self.code:
            line = line.removeprefix(self.code.fence.indent)
            return [self.code.highlight(line)] if line.strip(" `~") else []
        if self.table_lines:
            return self.gap + self._render_table(
                self.table_lines[:2] + self.table_lines[2:][-MAX_LIVE_ROWS:]
            )
        if fence := open_fence(line):
            line = fence.prose
        # A line with only marks so far may yet become a fence, a heading, a list or a table.
        if not line.strip(" `~#*-|"):
            return []
        return self.gap + self._render_prose(_close_spans(line))

    def _render_line(self, line: str) -> list[Text]:
        if self.code:
            if (code := self.code.fence.feed(line)) is not None:
                return [self.code.append(code)]
            self.code = None
            return [self._rule()]
        if line.lstrip().startswith("|"):
            self.table_lines.append(line)
            return []
        rows = self._end_table()
        if not line.strip():
            self.gap = [Text()] if self.started else []
            return rows
        if fence := open_fence(line):
            self.code = CodeBlock(fence)
            prose = self._render_prose(fence.prose) if fence.prose else []
            return rows + self._after_gap([*prose, self._rule(fence.info)])
        return rows + self._after_gap(self._render_prose(line))

    def _after_gap(self, rows: list[Text]) -> list[Text]:
        gap, self.gap, self.started = self.gap, [], True
        return gap + rows

    def _end_table(self) -> list[Text]:
        lines, self.table_lines = self.table_lines, []
        return self._after_gap(self._render_table(lines)) if lines else []

    def _rule(self, label: str = "") -> Text:
        start = f"── {label} " if label else ""
        return Text(start.ljust(min(self.width, 40), "─"), "dim")

    def _render_prose(self, line: str) -> list[Text]:
        if RULE.fullmatch(line.strip()):
            return [self._rule()]
        if heading := HEADING.fullmatch(line):
            style = "bold underline" if len(heading[1]) <= 2 else "bold"
            return self._wrap(_render_inline(heading[2], style), Text(), Text())
        prefix = LINE_PREFIX.match(line)
        assert prefix
        if prefix.end() > self.width // 2:
            return self._wrap(_render_inline(line), Text(), Text())
        left = Text.assemble(("│ " * prefix["quote"].count(">"), "dim"), prefix["indent"])
        item = prefix["item"] or ""
        bullet = Text("• " if len(item) == 2 else item, "cyan")
        return self._wrap(
            _render_inline(line[prefix.end() :]), left + bullet, left + " " * len(item)
        )

    def _wrap(self, text: Text, first: Text, others: Text) -> list[Text]:
        rows: list[Text] = []
        for row in text.wrap(self.console, max(self.width - first.cell_len, 2)):
            row.rstrip()
            rows.append(Text.assemble(others if rows else first, row))
        return rows

    def _render_table(self, lines: list[str]) -> list[Text]:
        head, *body = [_split_cells(line) for line in lines]
        is_table = body and len(body[0]) == len(head) and all(map(ALIGNMENT.fullmatch, body[0]))
        # rich would drop the columns that do not fit, so such a table is drawn as prose.
        if not is_table or max(map(len, body)) * 10 > self.width:
            return [row for line in lines for row in self._render_prose(line)]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
        for title, rule in zip(head, body[0], strict=True):
            right = rule.endswith(":") and not rule.startswith(":")
            table.add_column(
                _render_inline(title), justify="right" if right else "left", overflow="fold"
            )
        for cells in body[1:]:
            table.add_row(*map(_render_inline, cells))
        options = self.console.options.update_width(self.width)
        return [
            Text.assemble(*((part.text, part.style or "") for part in row))
            for row in self.console.render_lines(table, options, pad=False)
        ]


class CodeBlock:
    """Highlights a fenced block. Its lines are not wrapped or padded, so they copy exactly."""

    def __init__(self, fence: Fence) -> None:
        self.fence = fence
        self.lexer = _lexer(fence.info.partition(" ")[0])
        # The earlier lines that the lexer reads again, since strings and comments span lines.
        self.lexer_context = ""
        self.in_string_or_comment = False

    def append(self, line: str) -> Text:
        row = self.highlight(line)
        self.lexer_context += row.plain + "\n"
        if len(self.lexer_context) > (8000 if self.in_string_or_comment else 1000):
            self.lexer_context = ""
        return row

    def highlight(self, line: str) -> Text:
        row = Text(line)
        if len(line) < 2 * MAX_LIVE_CHARS:
            at = -len(self.lexer_context)
            for kind, text in self.lexer.get_tokens(self.lexer_context + line + "\n"):
                if (end := at + len(text)) > 0:
                    row.stylize(CODE_THEME.get_style_for_token(kind), max(at, 0), end)
                    self.in_string_or_comment = any(is_token_subtype(kind, t) for t in MULTILINE)
                at = end
        return row


def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return get_lexer_by_name("text")


def _split_cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", inner)]


def _render_inline(source: str, style: str = "") -> Text:
    text = Text(style=style)
    at = 0
    for span in SPAN.finditer(source):
        text.append(source[at : span.start()])
        if span["code"]:
            text.append(span["code"], "bold cyan")
        elif span["start"]:
            text.append(span["start"], "bold")
        elif span["marked"]:
            text.append(_render_inline(span["marked"], MARK_STYLES[span["marks"]]))
        elif span["url"]:
            text.append(_render_inline(span["label"], "underline")).append(
                f" ({span['url']})", "dim"
            )
        else:
            text.append(span["escaped"])
        at = span.end()
    return text.append(source[at:])


def _close_spans(line: str) -> str:
    """Close an unfinished line's open spans, so that their marks never flash by."""
    line = line.rstrip("*` ")
    return line + "".join(mark for mark in ("`", "**") if line.count(mark) % 2)
