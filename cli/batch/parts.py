"""`--in-parts`: a question about more text than the context holds.

Each part of the text is asked alone. The answers then stand in for the text, and are themselves
asked in parts if they are too many.
"""

import re
from collections.abc import Iterator

from msgspec import Struct, structs

from fireside.cli import client
from fireside.cli.batch.running import in_order, patiently, try_out
from fireside.cli.inputs import compose
from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core.errors import ContextOverflow, FiresideError, InvalidRequest
from fireside.runtime.core.requests import ChatRequest
from fireside.templates.conversation import Conversation, Image, Message

ABOUT_PART = "The text above is one part of a longer input. Answer briefly, from this part alone."
ABOUT_ANSWERS = (
    "A long input was read in parts, and above is the answer from each part. Combine them into one"
    " answer for the whole input. Pass over parts that found nothing, and do not mention parts."
)
# Prefill slows as a prompt grows, and models miss more in a long one.
MAX_PART_TOKENS = 16_384
MIN_PART_TOKENS = 64
# Where to cut, from the best place to the worst.
BREAKS = ("\n\n", "\n", ". ", " ")
TABLE_NAME = re.compile(r"\.(csv|tsv|xls[xm]?|ods):\n", re.I)
SHEET = re.compile(r"^## ", re.M)
SEPARATORS = ",;\t|"
TOP_LINES = 6
ROWS_LEFT_OUT = "\n[earlier rows are in another part]"
QUOTED = re.compile(r"([^\n]*:\n(`{3,})\n)(.*)(\n\2)", re.DOTALL)


class Inquiry(Struct):
    settings: ChatRequest
    images: list[Image]
    question: str

    def message(self, *texts: str) -> Message:
        return Message("user", compose.content(*self.images, *texts, self.question))

    def request(self, *texts: str) -> ChatRequest:
        conversation = self.settings.input
        assert isinstance(conversation, Conversation)
        messages = [*conversation.messages, self.message(*texts)]
        return structs.replace(
            self.settings, input=structs.replace(conversation, messages=messages)
        )

    def fits(self, limit: int, *texts: str) -> bool:
        try:
            return client.count(self.request(*texts)).tokens <= limit
        except (ContextOverflow, InvalidRequest):
            # There is too much even to count.
            return False


def condensed(
    settings: ChatRequest, material: list[str | Image], question: str, truncate: bool
) -> Message:
    """The message to send: the material if it fits, and otherwise the answers from its parts.

    With `truncate`, a part's answer is used even if it was cut short.
    """
    if not question.strip():
        raise InvalidRequest(
            "--in-parts needs a question", "give a prompt, such as 'Summarise this'"
        )
    texts = [part for part in material if isinstance(part, str) and part.strip()]
    inquiry = Inquiry(settings, [part for part in material if isinstance(part, Image)], question)
    status = try_out(inquiry.request())
    # A quarter of the context is left for each reply.
    reply_room = status.ctx // 4
    limit = status.ctx - min(reply_room, settings.max_tokens or reply_room)
    if inquiry.fits(limit, *texts):
        return inquiry.message(*texts)

    overhead = client.count(inquiry.request(ABOUT_ANSWERS)).tokens
    room = min(status.ctx - reply_room - overhead, MAX_PART_TOKENS)
    if room < MIN_PART_TOKENS:
        raise ContextOverflow(
            f"the question leaves no room for the input in a context of {status.ctx:,} tokens",
            "pass a larger --ctx, or shorten the question and the system prompt",
        )
    # The shape and the length that were asked for are those of the last answer alone.
    for_parts = structs.replace(
        settings,
        grammar=None,
        stop=[],
        max_tokens=reply_room,
        disk_cache=False,
    )
    asking, about = structs.replace(inquiry, settings=for_parts), ABOUT_PART
    while True:
        parts = list(_parts(asking, texts, overhead + room, room))
        if about == ABOUT_ANSWERS and len(parts) >= len(texts):
            raise FiresideError(
                "the answers from the parts are too long to combine",
                "ask for a shorter answer, or pass a larger --ctx",
            )
        what = "the input is" if about == ABOUT_PART else "their answers are"
        note(f"{what} read in {len(parts):,} parts of up to {room:,} tokens")
        # The requests share the context's cells, and more than fit would preempt one another.
        width = max(1, min(status.parallel, status.ctx // (overhead + room + reply_room)))
        texts, about = _answers(asking, parts, about, width, truncate), ABOUT_ANSWERS
        if inquiry.fits(limit, *texts, about):
            return inquiry.message(*texts, about)


def _answers(
    inquiry: Inquiry, parts: list[str], about: str, width: int, truncate: bool
) -> list[str]:
    answers = []
    try:
        progress.show(f"part 1 of {len(parts):,}", 0, len(parts), "rows")
        replies = in_order(lambda part: patiently(inquiry.request(part, about)), parts, width)
        for done, reply in enumerate(replies, 1):
            text = reply.message.text.strip()
            if not text or (reply.done and reply.done.finish == "length"):
                limit = inquiry.settings.max_tokens
                problem = f"part {done:,} got no whole answer within {limit:,} tokens"
                if not truncate:
                    raise FiresideError(
                        problem, "pass a larger --ctx, or --truncate to use what there is of it"
                    )
                warn(problem)
            answers.append(f"Answer from part {done}:\n{text}")
            label = f"part {min(done + 1, len(parts)):,} of {len(parts):,}"
            progress.show(label, done, len(parts), "rows")
    finally:
        progress.clear()
    return answers


def _parts(inquiry: Inquiry, texts: list[str], limit: int, room: int) -> Iterator[str]:
    """The texts, packed into parts whose prompts have at most `limit` tokens."""
    waiting = texts[::-1]
    # Characters to try. Each part corrects the guess for the next.
    size = 4 * room
    while waiting:
        taken, left = _take(waiting, size)
        part = "\n\n".join(taken)
        tokens = client.count(inquiry.request(part, ABOUT_ANSWERS)).tokens
        estimate = int(0.95 * len(part) * room / max(tokens - (limit - room), 1))
        if tokens <= limit:
            yield part
            waiting, size = left, min(estimate, 8 * room)
        elif size > 1:
            size = max(min(estimate, size * 9 // 10), 1)
        else:
            raise ContextOverflow("a file's name alone fills a part", "pass a larger --ctx")


def _take(waiting: list[str], size: int) -> tuple[list[str], list[str]]:
    """About `size` characters from the end of `waiting`, and what then remains of it.

    A text is cut only if it is too long for a part of its own.
    """
    taken, left = [], waiting.copy()
    free = size
    while left and len(left[-1]) <= free:
        free -= len(left[-1]) + 2
        taken.append(left.pop())
    if left and len(left[-1]) > size and (not taken or free > size // 2):
        first, rest = _cut(left.pop(), free)
        taken.append(first)
        left += [rest] if rest else []
    return taken, left


def _cut(text: str, size: int) -> tuple[str, str]:
    """Both halves of a quoted file keep its name and its fence, and of a table its header."""
    quoted = QUOTED.fullmatch(text)
    opening, body, closing = quoted.group(1, 3, 4) if quoted else ("", text, "")
    end = size = max(size - len(opening) - len(closing), 1)
    for mark in BREAKS:
        if (at := body.rfind(mark, size * 3 // 4, size)) >= 0:
            end = at + len(mark)
            break
    first, rest = body[:end].rstrip("\n"), body[end:]
    top = _table_top(first.replace(ROWS_LEFT_OUT, ""), is_table=bool(TABLE_NAME.search(opening)))
    # The rest must shrink.
    repeated = f"{top}{ROWS_LEFT_OUT}\n" if top else ""
    repeated = repeated if len(repeated) < len(first) // 2 else ""
    return opening + first + closing, rest and opening + repeated + rest + closing


def _table_top(text: str, is_table: bool) -> str:
    """The lines of a table, or of its last sheet, down to the first that is wider than a title."""
    starts = [sheet.start() for sheet in SHEET.finditer(text)] if is_table else []
    lines = text[max(starts, default=0) :].split("\n", TOP_LINES)[:TOP_LINES]
    separator = max(SEPARATORS, key="".join(lines).count)
    is_regular = len(lines) == TOP_LINES and len({line.count(separator) for line in lines}) == 1
    if not (is_table or (is_regular and separator in lines[0])):
        return ""
    widths = [sum(map(bool, line.split(separator))) for line in lines]
    header = next(at for at, width in enumerate(widths) if width >= min(max(widths), 3))
    return "\n".join(lines[: header + 1])
