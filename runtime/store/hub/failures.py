"""One repository on the Hugging Face hub, and plain words for each way that the hub can fail."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fireside.runtime.errors import FiresideError, NotFound
from fireside.runtime.store.manifest import File
from fireside.runtime.store.reference import is_safe

AGAIN = "pull again, which keeps what was fetched"
TOKEN = "set HF_TOKEN to a token from huggingface.co/settings/tokens"

# Or the library tells the hub which program called us, and keeps a file on that in HF_HOME.
constants.HF_HUB_DISABLE_TELEMETRY = True


class Repository:
    """A repository at one commit, so that a push during a pull cannot mix two versions."""

    def __init__(self, name: str, revision: str) -> None:
        _check_settings()
        with explained(name):
            info = hf.model_info(
                name,
                revision=None if revision == "main" else revision,
                files_metadata=True,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
            )
        # The hub's own letter case. A renamed repository keeps the name that the user knows.
        self.name = info.id if info.id.lower() == name.lower() else name
        self.commit = info.sha or revision
        self._sizes = {file.rfilename: file.size for file in info.siblings or []}
        self.paths = [path for path in self._sizes if is_safe(path)]
        self.unsafe = [path for path in self._sizes if not is_safe(path)]

    def size(self, path: str) -> int:
        # Mirrors may leave sizes out of the listing.
        return self._sizes[path] or self.file(path).size

    def file(self, path: str) -> File:
        with explained(self.name):
            found = hf.get_hf_file_metadata(self._url(path))
        # A SHA-256 for large files, and Git's SHA-1 for small ones.
        if found.size is None or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", found.etag or ""):
            raise FiresideError(
                f"the hub gives no size and checksum for {path}", "check HF_ENDPOINT and any proxy"
            )
        return File(path, found.size, found.etag or "")

    def read(self, path: str, limit: int) -> bytes:
        """The first `limit` bytes of a file."""
        data = bytearray()
        with explained(self.name), self.stream(path, f"0-{limit - 1}") as response:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= limit:
                    break
        return bytes(data[:limit])

    @contextmanager
    def stream(self, path: str, byte_range: str = "") -> Iterator[httpx2.Response]:
        # The client drops the token when it follows a redirect to another host.
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range}"
        with hf.get_session().stream(
            "GET", self._url(path), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf.hf_raise_for_status(response)
            yield response

    def _url(self, path: str) -> str:
        return hf.hf_hub_url(self.name, path, revision=self.commit)


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise FiresideError(
            f"cannot pull {repo} while HF_HUB_OFFLINE is set", "unset it, or see `fireside list`"
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refusal(repo, error) from None
    except httpx2.HTTPError as error:
        raise _unreachable(error) from None
    except (ValueError, KeyError):
        raise FiresideError(
            f"{_host()} does not answer as a model hub does for {repo}",
            "check the name, HF_ENDPOINT and any proxy",
        ) from None


def _check_settings() -> None:
    """Name a wrong setting now. Later it would pass for a fault of the network."""
    token = hf.get_token() or ""
    # The client would quote such a token in its error.
    if not (token.isascii() and token.isprintable()):
        raise FiresideError("your token for the hub has a character that no token has", TOKEN)
    if not constants.ENDPOINT.lower().startswith(("http://", "https://")):
        raise FiresideError("HF_ENDPOINT is not a URL", "start it with https://, or unset it")
    try:
        hf.get_session()
    except ImportError:
        raise FiresideError(
            "a SOCKS proxy is set, and needs the package socksio",
            f"run: {shlex.quote(sys.executable)} -m pip install socksio",
        ) from None
    except (ValueError, httpx2.InvalidURL):
        raise FiresideError(
            "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY or NO_PROXY holds an address that cannot be read",
            "write a proxy as http://HOST:PORT or socks5://HOST:PORT",
        ) from None
    except OSError as error:
        raise FiresideError(
            f"cannot load the trusted certificates: {error.strerror}",
            "check SSL_CERT_FILE and SSL_CERT_DIR",
        ) from None


def _refusal(repo: str, error: errors.HfHubHTTPError) -> FiresideError:
    status, page = error.response.status_code, f"huggingface.co/{repo}"
    gated = isinstance(error, errors.GatedRepoError)
    # Such as that a request for access awaits review, or that an allowance is used up.
    words = error.response.headers.get("X-Error-Message", "")[:300]
    said = f": {words}" if words else ""
    if status == 401 and hf.get_token():
        return FiresideError(f"the hub rejected your token for {repo}", TOKEN)
    if status == 401 and gated:
        return FiresideError(f"{repo} is gated, and needs a token", TOKEN)
    # To a caller with no token, the hub does not say whether a repository exists.
    if status == 401:
        return NotFound(f"{repo} does not exist, or needs a token", f"check the name, or {TOKEN}")
    if isinstance(error, errors.DisabledRepoError):
        return FiresideError(f"the hub has disabled {repo}", "pull another repository")
    if isinstance(error, errors.EgressLimitError):
        return FiresideError(
            f"your allowance for downloads from the hub is used up{said}", f"later, {AGAIN}"
        )
    if status == 403:
        return FiresideError(
            f"the hub denies you access to {repo}{said}",
            f"accept its terms at {page}, and let your token read gated repositories",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(f"{repo} has no such revision", f"see {page}")
    if status == 404:
        return NotFound(f"the hub has no {repo}, or not the file asked for", "check the name")
    if status == 429:
        headers = error.response.headers
        wait = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        seconds = wait[1] if wait else headers.get("Retry-After", "")
        when = f"in {seconds} s" if seconds.isdigit() else "in a few minutes"
        return FiresideError(
            "the hub is limiting your requests", f"pull again {when}; HF_TOKEN raises the limit"
        )
    return FiresideError(f"the hub answered with status {status} for {repo}{said}", AGAIN)


def _unreachable(error: Exception) -> FiresideError:
    proxies, scheme = getproxies(), urlsplit(constants.ENDPOINT).scheme
    proxy = proxies.get(scheme) or proxies.get("all")
    cause = str(error) or type(error).__name__
    if proxy and not proxy_bypass(_host()):
        # The part before @ is a password.
        return FiresideError(
            f"cannot reach {_host()} through the proxy {proxy.rpartition('@')[2]}: {cause}",
            f"check {scheme.upper()}_PROXY and NO_PROXY",
        )
    return FiresideError(
        f"the connection to {_host()} failed: {cause}", f"check the network and {AGAIN}"
    )


def _host() -> str:
    return urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]
