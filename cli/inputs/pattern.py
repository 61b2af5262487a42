"""A prompt in which `{name}` stands for a row's cell or key."""

import re
from difflib import get_close_matches

from msgspec import json

from fireside.cli.inputs.row import Row, folded
from fireside.cli.inputs.rows import Rows
from fireside.runtime.core.errors import InvalidRequest

BRACES = re.compile(r"{{(?P<escaped>[^{}\n]+)}}|{(?P<name>[^{}\n]+)}")
# What is surely meant as a name. JSON, code, `${HOME}` and `\frac{a}{b}` are not.
NAME = re.compile(r"(?:(?<![A-Za-z0-9_$\\^{}])|(?<=\\[nt])){([^\W\d][\w .()\[\]?#%/'-]*(?<! ))}")
NAMES_SHOWN = 40


def names_in(prompt: str) -> list[str]:
    """Whatever might be a column's name."""
    return [found["name"] for found in BRACES.finditer(prompt) if found["name"]]


class RowPattern:
    def __init__(self, prompt: str, rows: Rows) -> None:
        """Refuse a name that `rows` lack."""
        self.prompt = prompt
        self._columns = list(map(folded, rows.columns))
        # The column for each name, as the input spells it.
        self._keys = {name: key for name in names_in(prompt) if (key := _column(name, rows))}
        self.names = set(self._keys)
        others = BRACES.sub(lambda found: " " if found["name"] in self.names else found[0], prompt)
        for name in [*NAME.findall(others), *filter(self._is_near, names_in(prompt))]:
            if name not in self.names:
                raise InvalidRequest(
                    f"the prompt has {{{name}}}, but {rows.name} has no such column",
                    f"it has {listed(rows.columns)}; write {{{{{name}}}}} for the braces as text",
                )
        self._escaped = {
            name
            for name, _ in BRACES.findall(prompt)
            if name and (NAME.fullmatch(f"{{{name}}}") or self._is_near(name))
        }

    def filled(self, row: Row) -> str:
        """The prompt for this row. Braces in a cell are only text."""

        def replacement(found: re.Match[str]) -> str:
            if found["name"] in self.names:
                if (key := self._keys[found["name"]]) not in row.fields:
                    raise InvalidRequest(f'the row has no "{key}"')
                return cell_text(row.fields[key])
            return found[0][1:-1] if found["escaped"] in self._escaped else found[0]

        return BRACES.sub(replacement, self.prompt)

    def _is_near(self, name: str) -> bool:
        """Whether this may be a column's name with a slip in it. JSON has quotes or a colon."""
        if re.search(r"""["']\s*$|:.""", name):
            return False
        return bool(get_close_matches(folded(name), self._columns, cutoff=0.75))

    def is_blank_for(self, row: Row) -> bool:
        """Whether the row has all the named cells, and nothing in any of them."""
        return all(
            key in row.fields and not cell_text(row.fields[key]).strip()
            for key in self._keys.values()
        )


def _column(name: str, rows: Rows) -> str | None:
    """The column of exactly this name, or else the only one that has it in another letter case."""
    if name in rows.columns:
        return name
    alike = [column for column in rows.columns if folded(column) == folded(name)]
    if len(alike) > 1:
        raise InvalidRequest(f"{{{name}}} may be any of {listed(alike)}", "spell it as one of them")
    return alike[0] if alike else None


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.encode(value).decode()


def listed(columns: list[str]) -> str:
    more = f" and {len(columns) - NAMES_SHOWN:,} more" if len(columns) > NAMES_SHOWN else ""
    return ", ".join(f"{{{column[:60]}}}" for column in columns[:NAMES_SHOWN]) + more
