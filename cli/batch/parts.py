"""`--in-parts`: map-reduce for a question about more text than the context holds.

The question is put to each part of the text. The answers then stand in for the text, and are
themselves split into parts if they are too long.
"""

import re
from collections.abc import Iterator

from msgspec import Struct, structs

from fireside.cli.batch import parallel
from fireside.cli.inputs import compose
from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note, warn
from fireside.cli.turn.result import TurnResult
from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core.errors import ContextOverflow, FiresideError, InvalidRequest
from fireside.templates.conversation import Image, Message

MAP_PROMPT = "The text above is one part of a longer input. Answer briefly, from this part alone."
REDUCE_PROMPT = (
    "A long input was read in parts, and above is the answer from each part. Combine them into one"
    " answer for the whole input. Pass over parts that found nothing, and do not mention parts."
)
# Prefill slows as a prompt grows, and models miss more in a long one.
MAX_PART_TOKENS = 16_384
MIN_PART_TOKENS = 64
# Where to split a text, from the best place to the worst.
BREAKS = ("\n\n", "\n", ". ", " ")
TABLE_NAME = re.compile(r"\.(csv|tsv|xls[xm]?|ods):\n", re.I)
SHEET_HEADING = re.compile(r"^## ", re.M)
SEPARATORS = ",;\t|"
MAX_HEADER_LINES = 6
ROWS_LEFT_OUT = "\n[earlier rows are in another part]"
FENCED_FILE = re.compile(r"([^\n]*:\n(`{3,})\n)(.*)(\n\2)", re.DOTALL)


class Query(Struct):
    """A question with its images, to be asked of one text after another."""

    settings: ChatSettings
    images: list[Image]
    question: str

    def message(self, *texts: str) -> Message:
        return Message("user", compose.build_content(*self.images, *texts, self.question))

    def count_tokens(self, *texts: str) -> int:
        return parallel.count_tokens(self.settings, [self.message(*texts)])

    def fits(self, max_tokens: int, *texts: str) -> bool:
        try:
            return self.count_tokens(*texts) <= max_tokens
        except (ContextOverflow, InvalidRequest):
            # There is too much even to count.
            return False

    def ask(self, *texts: str) -> TurnResult:
        return parallel.ask(self.settings, [self.message(*texts)])


def condense(
    settings: ChatSettings, inputs: list[str | Image], question: str, truncate: bool
) -> Message:
    """Return the message to send: the inputs if they fit, and otherwise their parts' answers.

    With `truncate`, a part's answer is used even if it was cut short.
    """
    if not question.strip():
        raise InvalidRequest(
            "--in-parts needs a question", "give a prompt, such as 'Summarise this'"
        )
    texts = [part for part in inputs if isinstance(part, str) and part.strip()]
    query = Query(settings, [part for part in inputs if isinstance(part, Image)], question)
    status = parallel.preflight(settings, [query.message()])
    reply_tokens = status.ctx // 4
    max_prompt_tokens = status.ctx - min(reply_tokens, settings.limits.max_tokens or reply_tokens)
    if query.fits(max_prompt_tokens, *texts):
        return query.message(*texts)

    overhead_tokens = query.count_tokens(REDUCE_PROMPT)
    part_tokens = min(status.ctx - reply_tokens - overhead_tokens, MAX_PART_TOKENS)
    if part_tokens < MIN_PART_TOKENS:
        raise ContextOverflow(
            f"the question leaves no room for the input in a context of {status.ctx:,} tokens",
            "pass a larger --ctx, or shorten the question and the system prompt",
        )
    # The grammar, stop strings and length that the user set are for the final answer alone.
    limits = structs.replace(settings.flags.limits, max_tokens=reply_tokens, stop=[])
    part_settings = settings.with_flags(limits=limits, disk_cache=False)
    part_query = structs.replace(query, settings=structs.replace(part_settings, grammar=None))
    # The requests share one KV cache, and more than fit in it would preempt one another.
    request_tokens = overhead_tokens + part_tokens + reply_tokens
    concurrency = max(1, min(status.parallel, status.ctx // request_tokens))
    instruction = MAP_PROMPT
    while True:
        parts = list(_split(part_query, texts, overhead_tokens, part_tokens))
        if instruction == REDUCE_PROMPT and len(parts) >= len(texts):
            raise FiresideError(
                "the answers from the parts are too long to combine",
                "ask for a shorter answer, or pass a larger --ctx",
            )
        what = "the input is" if instruction == MAP_PROMPT else "their answers are"
        note(f"{what} read in {len(parts):,} parts of up to {part_tokens:,} tokens")
        texts = _answer_parts(part_query, parts, instruction, concurrency, truncate)
        instruction = REDUCE_PROMPT
        if query.fits(max_prompt_tokens, *texts, instruction):
            return query.message(*texts, instruction)


def _answer_parts(
    query: Query, parts: list[str], instruction: str, concurrency: int, truncate: bool
) -> list[str]:
    answers = []
    try:
        progress.show(f"part 1 of {len(parts):,}", 0, len(parts), "rows")
        results = parallel.map_in_order(
            lambda part: query.ask(part, instruction), parts, concurrency
        )
        for number, result in enumerate(results, 1):
            text = result.text.strip()
            if not text or result.done.finish == "length":
                max_tokens = query.settings.limits.max_tokens
                problem = f"part {number:,} got no whole answer within {max_tokens:,} tokens"
                if not truncate:
                    raise FiresideError(
                        problem, "pass a larger --ctx, or --truncate to use what there is of it"
                    )
                warn(problem)
            answers.append(f"Answer from part {number}:\n{text}")
            label = f"part {min(number + 1, len(parts)):,} of {len(parts):,}"
            progress.show(label, number, len(parts), "rows")
    finally:
        progress.clear()
    return answers


def _split(query: Query, texts: list[str], overhead_tokens: int, max_tokens: int) -> Iterator[str]:
    """Pack the texts into parts of at most `max_tokens`, not counting the prompt's overhead."""
    stack = texts[::-1]
    # A first guess at a part's size. Each count corrects the guess for the next part.
    max_chars = 4 * max_tokens
    while stack:
        taken, rest = _take_part(stack, max_chars)
        part = "\n\n".join(taken)
        num_tokens = query.count_tokens(part, REDUCE_PROMPT) - overhead_tokens
        estimated_chars = int(0.95 * len(part) * max_tokens / max(num_tokens, 1))
        if num_tokens <= max_tokens:
            yield part
            stack, max_chars = rest, min(estimated_chars, 8 * max_tokens)
        elif max_chars > 1:
            max_chars = max(min(estimated_chars, max_chars * 9 // 10), 1)
        else:
            raise ContextOverflow("a file's name alone fills a part", "pass a larger --ctx")


def _take_part(stack: list[str], max_chars: int) -> tuple[list[str], list[str]]:
    """Pop up to `max_chars` of text from a copy of `stack`, and return that and the copy.

    A text is split only if it is too long for a part of its own.
    """
    taken, stack = [], stack.copy()
    free_chars = max_chars
    while stack and len(stack[-1]) <= free_chars:
        free_chars -= len(stack[-1]) + len("\n\n")
        taken.append(stack.pop())
    if stack and len(stack[-1]) > max_chars and (not taken or free_chars > max_chars // 2):
        first, rest = _split_text(stack.pop(), free_chars)
        taken.append(first)
        if rest:
            stack.append(rest)
    return taken, stack


def _split_text(text: str, max_chars: int) -> tuple[str, str]:
    """Split a text in two. Both halves keep a file's name and fence, and a table's header."""
    file = FENCED_FILE.fullmatch(text)
    opening, body, closing = file.group(1, 3, 4) if file else ("", text, "")
    end = max_chars = max(max_chars - len(opening) - len(closing), 1)
    for mark in BREAKS:
        if (at := body.rfind(mark, max_chars * 3 // 4, max_chars)) >= 0:
            end = at + len(mark)
            break
    first, rest = body[:end].rstrip("\n"), body[end:]
    header = _table_header(first.replace(ROWS_LEFT_OUT, ""), bool(TABLE_NAME.search(opening)))
    repeated = f"{header}{ROWS_LEFT_OUT}\n" if header else ""
    # With a header this long, the rest would hardly shrink, and splitting might never end.
    if len(repeated) >= len(first) // 2:
        repeated = ""
    return opening + first + closing, rest and opening + repeated + rest + closing


def _table_header(text: str, is_table: bool) -> str:
    """Return the top of a table, or of its last sheet, down to the row of column names."""
    starts = [sheet.start() for sheet in SHEET_HEADING.finditer(text)] if is_table else []
    lines = text[max(starts, default=0) :].split("\n", MAX_HEADER_LINES)[:MAX_HEADER_LINES]
    separator = max(SEPARATORS, key="".join(lines).count)
    is_regular = (
        len(lines) == MAX_HEADER_LINES and len({line.count(separator) for line in lines}) == 1
    )
    if not (is_table or (is_regular and separator in lines[0])):
        return ""
    widths = [sum(map(bool, line.split(separator))) for line in lines]
    # A title above the column names has fewer cells than they do.
    header = next(at for at, width in enumerate(widths) if width >= min(max(widths), 3))
    return "\n".join(lines[: header + 1])
