"""A prompt in which `{name}` stands for a row's cell or key."""

import re
from difflib import get_close_matches

from msgspec import json

from fireside.cli.inputs.row import Row, normalize_name
from fireside.cli.inputs.rows import Rows
from fireside.runtime.core.errors import InvalidRequest

BRACES = re.compile(r"{{(?P<escaped>[^{}\n]+)}}|{(?P<name>[^{}\n]+)}")
# Braces that are surely a placeholder. JSON, code, `${HOME}` and `\frac{a}{b}` are not.
PLACEHOLDER = re.compile(
    r"(?:(?<![A-Za-z0-9_$\\^{}])|(?<=\\[nt])){([^\W\d][\w .()\[\]?#%/'-]*(?<! ))}"
)
MAX_NAMES_SHOWN = 40


def placeholder_names(prompt: str) -> list[str]:
    """List the text of each pair of braces that might name a column."""
    return [match["name"] for match in BRACES.finditer(prompt) if match["name"]]


class RowPattern:
    def __init__(self, prompt: str, rows: Rows) -> None:
        """Bind the prompt's placeholders to columns, and refuse one that `rows` lack."""
        self.prompt = prompt
        self._columns = list(map(normalize_name, rows.columns))
        # The column for each name, as the input spells it.
        self._keys = {
            name: key for name in placeholder_names(prompt) if (key := _find_column(name, rows))
        }
        self.names = set(self._keys)
        others = BRACES.sub(lambda match: " " if match["name"] in self.names else match[0], prompt)
        for name in [
            *PLACEHOLDER.findall(others),
            *filter(self._resembles_column, placeholder_names(prompt)),
        ]:
            if name not in self.names:
                raise InvalidRequest(
                    f"the prompt has {{{name}}}, but {rows.name} has no such column",
                    f"it has {format_columns(rows.columns)};"
                    f" write {{{{{name}}}}} for the braces as text",
                )
        self._escaped = {
            name
            for name, _ in BRACES.findall(prompt)
            if name and (PLACEHOLDER.fullmatch(f"{{{name}}}") or self._resembles_column(name))
        }

    def render(self, row: Row) -> str:
        """Fill in the prompt for one row. Braces inside a cell stay literal."""

        def replacement(match: re.Match[str]) -> str:
            if match["name"] in self.names:
                if (key := self._keys[match["name"]]) not in row.fields:
                    raise InvalidRequest(f'the row has no "{key}"')
                return cell_text(row.fields[key])
            return match[0][1:-1] if match["escaped"] in self._escaped else match[0]

        return BRACES.sub(replacement, self.prompt)

    def _resembles_column(self, name: str) -> bool:
        """Whether `name` may be a misspelled column. JSON, with quotes or a colon, is not."""
        if re.search(r"""["']\s*$|:.""", name):
            return False
        return bool(get_close_matches(normalize_name(name), self._columns, cutoff=0.75))

    def is_blank_for(self, row: Row) -> bool:
        """Whether the row has all the named cells, and nothing in any of them."""
        return all(
            key in row.fields and not cell_text(row.fields[key]).strip()
            for key in self._keys.values()
        )


def _find_column(name: str, rows: Rows) -> str | None:
    """Find the column of exactly this name, or else the only one that differs just in case."""
    if name in rows.columns:
        return name
    similar = [column for column in rows.columns if normalize_name(column) == normalize_name(name)]
    if len(similar) > 1:
        raise InvalidRequest(
            f"{{{name}}} may be any of {format_columns(similar)}", "spell it as one of them"
        )
    return similar[0] if similar else None


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.encode(value).decode()


def format_columns(columns: list[str]) -> str:
    """Format column names as placeholders, for a hint."""
    more = f" and {len(columns) - MAX_NAMES_SHOWN:,} more" if len(columns) > MAX_NAMES_SHOWN else ""
    return ", ".join(f"{{{column[:60]}}}" for column in columns[:MAX_NAMES_SHOWN]) + more
