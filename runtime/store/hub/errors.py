"""Translates failures of the hub, and bad settings for reaching it, into errors for users."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors

from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.store.certificates import certificate_error
from fireside.runtime.store.retry import retry_after_s

HUB = "the hub"
RETRY_HINT = "try again; a pull keeps what it has fetched"
TOKEN_HINT = "set HF_TOKEN to a token from huggingface.co/settings/tokens"

# With telemetry on, the library tells the hub which program called us, and notes that in HF_HOME.
constants.HF_HUB_DISABLE_TELEMETRY = True


class AccessDenied(FiresideError):
    """The hub or a mirror will not serve this repository, though it may serve others."""


@contextmanager
def translate_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise FiresideError(
            f"HF_HUB_OFFLINE is set, so the hub is not asked for {repo}",
            "unset it, or see `fireside list`",
        ) from None
    except errors.HfHubHTTPError as error:
        raise _status_error(repo, error) from None
    except httpx2.HTTPError as error:
        raise certificate_error(error) or _connection_error(error) from None
    except (ValueError, KeyError):
        raise FiresideError(
            f"{_host()} does not answer as a model hub does for {repo}",
            "check the name, HF_ENDPOINT and any proxy",
        ) from None


def check_settings() -> None:
    """Reject a bad token, endpoint or proxy now, before it looks like a network failure."""
    token = hf.get_token() or ""
    # The HTTP client would refuse such a token with an error that prints it.
    if not (token.isascii() and token.isprintable()):
        raise FiresideError("your token for the hub has a character that no token has", TOKEN_HINT)
    if not constants.ENDPOINT.lower().startswith(("http://", "https://")):
        raise FiresideError("HF_ENDPOINT is not a URL", "start it with https://, or unset it")
    try:
        hf.get_session()
    except ImportError:
        raise FiresideError(
            "a SOCKS proxy is set, and needs the package socksio",
            f"run: {system.quote(sys.executable)} -m pip install socksio",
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


def _status_error(repo: str, error: errors.HfHubHTTPError) -> FiresideError:
    status, page = error.response.status_code, f"huggingface.co/{repo}"
    gated = isinstance(error, errors.GatedRepoError)
    # The hub's own explanation, such as that a request for access awaits review.
    explanation = error.response.headers.get("X-Error-Message", "")[:300]
    detail = f": {explanation}" if explanation else ""
    if status == 401 and hf.get_token():
        return FiresideError(f"the hub rejected your token for {repo}", TOKEN_HINT)
    if status == 401 and gated:
        return AccessDenied(f"{repo} is gated, and needs a token", TOKEN_HINT)
    # To a caller with no token, the hub does not say whether a repository exists.
    if status == 401:
        return NotFound(
            f"{repo} does not exist, or needs a token", f"check the name, or {TOKEN_HINT}"
        )
    if isinstance(error, errors.DisabledRepoError):
        return AccessDenied(f"the hub has disabled {repo}", "pull another repository")
    if isinstance(error, errors.EgressLimitError):
        return FiresideError(
            f"your allowance for downloads from the hub is used up{detail}", f"later, {RETRY_HINT}"
        )
    if status == 403:
        return AccessDenied(
            f"the hub denies you access to {repo}{detail}",
            f"accept its terms at {page}, and let your token read gated repositories",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(f"{repo} has no such revision", f"see {page}")
    if status == 404:
        return NotFound(f"the hub has no {repo}, or not the file asked for", "check the name")
    if status == 429:
        seconds = retry_after_s(error.response)
        when = f"in {seconds} s" if seconds else "in a few minutes"
        return FiresideError(
            "the hub is limiting your requests", f"try again {when}; HF_TOKEN raises the limit"
        )
    return FiresideError(f"the hub answered with status {status} for {repo}{detail}", RETRY_HINT)


def _connection_error(error: Exception) -> FiresideError:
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
        f"the connection to {_host()} failed: {cause}", f"check the network and {RETRY_HINT}"
    )


def _host() -> str:
    return urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]
