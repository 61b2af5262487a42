"""Retries an HTTP request after transient failures, with exponential backoff."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
from huggingface_hub.errors import HfHubHTTPError

from fireside.runtime.store.certificates import certificate_error

# The wait after each consecutive failure. One more failure is raised.
BACKOFF_S = (1, 2, 4, 8, 16)
# The hub's rate limit has a window of five minutes. If it asks for longer, the user decides.
MAX_RETRY_AFTER_S = 300
TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)

Result = TypeVar("Result")


def with_retries(
    attempt: Callable[[], Result],
    notify: Callable[[str], None],
    server: str,
    *,
    fail_if_offline: bool = False,
    progress: Callable[[], int] = lambda: 0,
) -> Result:
    """Call `attempt` until it succeeds. The backoff resets when `progress` sets a new maximum.

    With `fail_if_offline`, a first attempt that cannot connect is not retried.
    """
    failures, max_progress = 0, progress()
    while True:
        try:
            return attempt()
        except (httpx2.TransportError, HfHubHTTPError) as error:
            if (current := progress()) > max_progress:
                failures, max_progress = 0, current
            if isinstance(error, HfHubHTTPError):
                status, requested_s = error.response.status_code, retry_after_s(error.response) or 0
                if status not in TRANSIENT_STATUSES or requested_s > MAX_RETRY_AFTER_S:
                    raise
                if status == 429:
                    cause = f"{server} is limiting your requests"
                else:
                    cause = f"{server} answered with status {status}"
            elif certificate_error(error) or (
                fail_if_offline and not failures and isinstance(error, _NO_CONNECTION)
            ):
                raise
            else:
                requested_s, cause = 0, f"the connection to {server} failed"
            if failures == len(BACKOFF_S):
                raise
            delay_s = max(requested_s, BACKOFF_S[failures])
            failures += 1
            notify(f"{cause}; trying again in {delay_s} s ({failures} of {len(BACKOFF_S)})")
            time.sleep(delay_s)


def retry_after_s(response: httpx2.Response) -> int | None:
    """Read the wait that the server asks for, from Retry-After or the hub's RateLimit header."""
    retry_after = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", retry_after):
        return int(retry_after)
    with suppress(ValueError, OverflowError):
        return max(0, int(parsedate_to_datetime(retry_after).timestamp() - time.time()) + 1)
    # Every response says when the rate limit's window ends, but only a 429 has to wait for it.
    window = re.search(r"\bt=([0-9]{1,9})", response.headers.get("RateLimit", ""))
    return int(window[1]) if window and response.status_code == 429 else None
