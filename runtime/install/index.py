"""Finds and downloads wheels on the indexes of the bindings' author, or on a mirror."""

import contextlib
import hashlib
import html
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qsl

import httpx2
from packaging.tags import Tag, sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from fireside.runtime.core import bindings
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install.context import WouldRecur
from fireside.runtime.store.certificates import certificate_error
from fireside.runtime.store.download import download
from fireside.runtime.store.reporter import Reporter

INDEX_ENV_VAR = "FIRESIDE_ENGINE_INDEX"
DEFAULT_INDEX_URL = "https://abetlen.github.io/llama-cpp-python/whl"
# PEP 503 allows any of these. SHAKE is left out because its digest has no fixed length.
HASH_ALGORITHMS = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}
INDEX_TIMEOUT_S = 5.0
# For a stall in the middle of a download.
READ_TIMEOUT_S = 20.0


class IndexUnreachable(EngineError):
    """The indexes do not answer, so those of the other variants are not tried."""


class NoWheel(EngineError):
    """An index offers no wheel for this system."""


class Wheel(NamedTuple):
    url: httpx2.URL
    # None if the server does not say.
    size_bytes: int | None

    def file_name(self) -> str:
        """Name its download, so that no part of another wheel is ever resumed as this one."""
        return f"{hashlib.sha256(f'{self.url} {self.size_bytes}'.encode()).hexdigest()[:16]}.zip"


def find_wheel(index: str) -> Wheel:
    """Find this system's wheel on an index, and ask for its size."""
    base = (os.environ.get(INDEX_ENV_VAR) or DEFAULT_INDEX_URL).rstrip("/")
    with _translate_errors(IndexUnreachable, "its index"), _client() as client:
        listing = client.get(f"{base}/{index}/{bindings.PACKAGE}/", timeout=INDEX_TIMEOUT_S)
    if listing.is_error:
        error_type = NoWheel if listing.status_code == httpx2.codes.NOT_FOUND else EngineError
        raise error_type(f"its index answers {listing.status_code} {listing.reason_phrase}")
    url = _best_link(listing)
    # The body is left unread. Not every mirror answers HEAD.
    with (
        _translate_errors(WouldRecur, "its download"),
        _get(url, {"Accept-Encoding": "identity"}) as response,
    ):
        return Wheel(url, int(response.headers.get("Content-Length", 0)) or None)


def fetch_wheel(wheel: Wheel, folder: Path, reporter: Reporter, label: str) -> Path:
    """Download and verify a wheel, resuming whatever `folder` holds of it."""
    path = folder / wheel.file_name()
    if wheel.size_bytes is None:
        # Without the size, a part cannot be told from the whole.
        path.unlink(missing_ok=True)
    with _translate_errors(WouldRecur, "its download"):
        # Wheels lie on another host than their index. If that is blocked, compiling is quicker.
        download(
            partial(_get, wheel.url),
            path,
            reporter,
            label=label,
            server="the engine's index",
            total_bytes=wheel.size_bytes,
            fail_if_offline=True,
        )
    if not _matches_checksum(path, wheel.url):
        path.unlink()
        raise EngineError("its download does not match the index's checksum")
    return path


def _matches_checksum(path: Path, url: httpx2.URL) -> bool:
    """Check the hash that a PEP 503 index may put in a link's fragment, as in `#sha256=HEX`."""
    for algorithm, expected in parse_qsl(url.fragment):
        if algorithm in HASH_ALGORITHMS:
            with path.open("rb") as data:
                return hashlib.file_digest(data, algorithm).hexdigest() == expected.lower()
    return True


@contextlib.contextmanager
def _get(url: httpx2.URL, headers: dict[str, str]) -> Iterator[httpx2.Response]:
    timeout = httpx2.Timeout(INDEX_TIMEOUT_S, read=READ_TIMEOUT_S)
    with (
        _client() as client,
        client.stream("GET", url, headers=headers, timeout=timeout) as response,
    ):
        if response.is_error:
            error_type = NoWheel if response.status_code == httpx2.codes.NOT_FOUND else EngineError
            raise error_type(f"its download is answered with {response.status_code}")
        yield response


def _client() -> httpx2.Client:
    try:
        return httpx2.Client(follow_redirects=True)
    except OSError as error:
        raise IndexUnreachable(
            f"the trusted certificates cannot be loaded ({error.strerror})",
            "check SSL_CERT_FILE and SSL_CERT_DIR",
        ) from None
    except (ImportError, ValueError) as error:
        raise IndexUnreachable(f"the proxy settings cannot be used: {error}") from None


@contextlib.contextmanager
def _translate_errors(error_type: type[EngineError], subject: str) -> Iterator[None]:
    """Reword HTTP errors without the URL, which for a mirror may hold a password."""
    try:
        yield
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol):
        raise error_type(
            f"{subject} has no http:// or https:// address; check {INDEX_ENV_VAR}"
        ) from None
    except httpx2.TimeoutException:
        raise error_type(f"{subject} does not answer") from None
    except httpx2.RequestError as error:
        if untrusted := certificate_error(error):
            raise error_type(untrusted.cause, untrusted.hint) from None
        raise error_type(f"{subject} cannot be reached ({error})") from None


def _best_link(listing: httpx2.Response) -> httpx2.URL:
    """Find the pinned version's wheel whose tag suits this machine best."""
    wheels: dict[Tag, httpx2.URL] = {}
    for link in re.findall(r"""href=["']([^"']+)""", listing.text):
        with contextlib.suppress(InvalidWheelFilename, httpx2.InvalidURL):
            url = listing.url.join(html.unescape(link))
            package, version, _, tags = parse_wheel_filename(PurePosixPath(url.path).name)
            if (package, str(version)) == (bindings.PACKAGE, bindings.VERSION):
                wheels |= dict.fromkeys(tags, url)
    for tag in sys_tags():
        # Only py3 wheels will do: every version of Python shares the installed folder.
        if tag.interpreter == "py3" and tag in wheels:
            return wheels[tag]
    others = ", ".join(sorted({tag.platform for tag in wheels}))
    raise NoWheel(
        f"its index has no wheel of version {bindings.VERSION} for this system"
        + (f", only for {others}" if others else "")
    )
