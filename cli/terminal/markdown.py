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
MARGIN = re.compile(r"(?P<quote>(?:> ?)*)(?P<indent> *)(?P<item>[-*+] |\d{1,9}[.)] )?")
ALIGNMENT = re.compile(r":?-+:?")
# Marks inside a word stay, as in 2*3*4 and __init__, but for a bold start: **B**ureau.
# A span's length is limited, so that marks which are never closed cost no quadratic search.
SPAN = re.compile(
    r"(?<!`)(?P<ticks>`{1,2})(?P<code>[^`].{0,500}?)(?<!`)(?P=ticks)(?!`)"
    r"|\\(?P<escaped>[*`|])"
    r"|(?<![\w*])\*\*(?P<start>\w{1,40}:?)\*\*(?=[A-Za-z])"
    r"|(?<![\w*])(?P<marks>\*{1,3}|~~|_)(?P<marked>[^\s*_].{0,500}?)(?<!\s)(?P=marks)(?![\w*])"
    r"|\[(?P<label>[^][]{1,200})\]\((?P<url>https?://[^\s()]{1,500})\)",
    re.ASCII,
)
MARKS = {"*": "italic", "_": "italic", "**": "bold", "***": "bold italic", "~~": "strike"}
# The terminal's own palette, which suits its background, light or dark.
CODE = ANSISyntaxTheme(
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
# How much of an unfinished line or table is drawn. The rest follows once it is whole.
LIVE_CHARACTERS = 3000
LIVE_ROWS = 20


class Markdown:
    """`feed` and `finish` return the rows that are final; `pending` draws the rest for now."""

    def __init__(self, console: Console, indent: int = 0) -> None:
        self.console = console
        self.indent = indent
        self.line: list[str] = []
        self.table: list[str] = []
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
            rows += self._take(printable("".join(self.line) + end).expandtabs(4))
            self.line = []
        self.line.append(rest)
        return rows

    def finish(self) -> list[Text]:
        rows = self.feed("\n") if any(self.line) else []
        return rows + self._end_table()

    def pending(self) -> list[Text]:
        self.line = ["".join(self.line)]
        # Only the end of a very long line is drawn. Its start moves on in large steps, since
        # moving it with each word would wrap all the rows anew.
        hidden = max(len(self.line[0]) // LIVE_CHARACTERS - 1, 0) * LIVE_CHARACTERS
        line = printable(self.line[0][hidden:]).expandtabs(4)
        if self.code:
            line = line.removeprefix(self.code.fence.indent)
            return [self.code.draw(line)] if line.strip(" `~") else []
        if self.table:
            return self.gap + self._table(self.table[:2] + self.table[2:][-LIVE_ROWS:])
        if fence := open_fence(line):
            line = fence.prose
        # A line with only marks so far may yet become a fence, a heading, a list or a table.
        if not line.strip(" `~#*-|"):
            return []
        return self.gap + self._prose(_closed(line))

    def _take(self, line: str) -> list[Text]:
        if self.code:
            if (code := self.code.fence.feed(line)) is not None:
                return [self.code.take(code)]
            self.code = None
            return [self._rule()]
        if line.lstrip().startswith("|"):
            self.table.append(line)
            return []
        rows = self._end_table()
        if not line.strip():
            self.gap = [Text()] if self.started else []
            return rows
        if fence := open_fence(line):
            self.code = CodeBlock(fence)
            prose = self._prose(fence.prose) if fence.prose else []
            return rows + self._after_gap([*prose, self._rule(fence.info)])
        return rows + self._after_gap(self._prose(line))

    def _after_gap(self, rows: list[Text]) -> list[Text]:
        gap, self.gap, self.started = self.gap, [], True
        return gap + rows

    def _end_table(self) -> list[Text]:
        lines, self.table = self.table, []
        return self._after_gap(self._table(lines)) if lines else []

    def _rule(self, label: str = "") -> Text:
        start = f"── {label} " if label else ""
        return Text(start.ljust(min(self.width, 40), "─"), "dim")

    def _prose(self, line: str) -> list[Text]:
        if RULE.fullmatch(line.strip()):
            return [self._rule()]
        if heading := HEADING.fullmatch(line):
            style = "bold underline" if len(heading[1]) <= 2 else "bold"
            return self._wrap(_styled(heading[2], style), Text(), Text())
        margin = MARGIN.match(line)
        assert margin
        if margin.end() > self.width // 2:
            return self._wrap(_styled(line), Text(), Text())
        left = Text.assemble(("│ " * margin["quote"].count(">"), "dim"), margin["indent"])
        item = margin["item"] or ""
        bullet = Text("• " if len(item) == 2 else item, "cyan")
        return self._wrap(_styled(line[margin.end() :]), left + bullet, left + " " * len(item))

    def _wrap(self, text: Text, first: Text, others: Text) -> list[Text]:
        rows: list[Text] = []
        for row in text.wrap(self.console, max(self.width - first.cell_len, 2)):
            row.rstrip()
            rows.append(Text.assemble(others if rows else first, row))
        return rows

    def _table(self, lines: list[str]) -> list[Text]:
        head, *body = [_cells(line) for line in lines]
        is_table = body and len(body[0]) == len(head) and all(map(ALIGNMENT.fullmatch, body[0]))
        # rich would drop the columns that it has no room for.
        if not is_table or max(map(len, body)) * 10 > self.width:
            return [row for line in lines for row in self._prose(line)]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
        for title, rule in zip(head, body[0], strict=True):
            right = rule.endswith(":") and not rule.startswith(":")
            table.add_column(_styled(title), justify="right" if right else "left", overflow="fold")
        for cells in body[1:]:
            table.add_row(*map(_styled, cells))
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
        # The lines that the lexer reads again, since strings and comments span lines.
        self.before = ""
        self.in_string = False

    def take(self, line: str) -> Text:
        row = self.draw(line)
        self.before += row.plain + "\n"
        if len(self.before) > (8000 if self.in_string else 1000):
            self.before = ""
        return row

    def draw(self, line: str) -> Text:
        row = Text(line)
        if len(line) < 2 * LIVE_CHARACTERS:
            at = -len(self.before)
            for kind, text in self.lexer.get_tokens(self.before + line + "\n"):
                if (end := at + len(text)) > 0:
                    row.stylize(CODE.get_style_for_token(kind), max(at, 0), end)
                    self.in_string = is_token_subtype(kind, String) or is_token_subtype(
                        kind, Comment
                    )
                at = end
        return row


def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return get_lexer_by_name("text")


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", inner)]


def _styled(source: str, style: str = "") -> Text:
    text = Text(style=style)
    at = 0
    for span in SPAN.finditer(source):
        text.append(source[at : span.start()])
        if span["code"]:
            text.append(span["code"], "bold cyan")
        elif span["start"]:
            text.append(span["start"], "bold")
        elif span["marked"]:
            text.append(_styled(span["marked"], MARKS[span["marks"]]))
        elif span["url"]:
            text.append(_styled(span["label"], "underline")).append(f" ({span['url']})", "dim")
        else:
            text.append(span["escaped"])
        at = span.end()
    return text.append(source[at:])


def _closed(line: str) -> str:
    """An unfinished line with its open spans closed, so that their marks never flash by."""
    line = line.rstrip("*` ")
    return line + "`" * (line.count("`") % 2) + "**" * (line.count("**") % 2)
