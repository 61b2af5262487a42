"""Tries a request to the hub again, for as long as its failure looks like a passing one."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
from huggingface_hub.errors import HfHubHTTPError

# The seconds to wait after each failure in a row. One more failure ends the pull.
PAUSES = (1, 2, 4, 8, 16)
# The hub counts requests in windows of five minutes. A longer wait is the user's to decide on.
LONGEST_WAIT = 300
PASSING = {408, 429, 500, 502, 503, 504}
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)

Result = TypeVar("Result")


def with_retries(
    attempt: Callable[[], Result],
    say: Callable[[str], None],
    server: str,
    *,
    is_first: bool = False,
    progress: Callable[[], int] = lambda: 0,
) -> Result:
    """The count of failures starts afresh whenever `progress` reaches a new height.

    If the first request of all finds no connection, the machine is offline, and waiting is vain.
    """
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except (httpx2.TransportError, HfHubHTTPError) as error:
            if (reached := progress()) > furthest:
                failures, furthest = 0, reached
            if isinstance(error, HfHubHTTPError):
                status, asked = error.response.status_code, asked_wait(error.response) or 0
                if status not in PASSING or asked > LONGEST_WAIT:
                    raise
                cause = f"{server} answered with status {status}"
                cause = f"{server} is limiting your requests" if status == 429 else cause
            elif is_first and not failures and isinstance(error, _NO_CONNECTION):
                raise
            else:
                asked, cause = 0, f"the connection to {server} failed"
            if failures == len(PAUSES):
                raise
            seconds = max(asked, PAUSES[failures])
            failures += 1
            say(f"{cause}; trying again in {seconds} s ({failures} of {len(PAUSES)})")
            time.sleep(seconds)


def asked_wait(response: httpx2.Response) -> int | None:
    """The seconds that the hub asks for, as a number or as a date."""
    after = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        return max(0, int(parsedate_to_datetime(after).timestamp() - time.time()) + 1)
    # Every answer has this header, which says when the window of requests ends.
    window = re.search(r"\bt=([0-9]{1,9})", response.headers.get("RateLimit", ""))
    return int(window[1]) if window and response.status_code == 429 else None
