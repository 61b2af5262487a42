"""Fetch the wheel that the bindings' author has built for a back end, from an index of theirs."""

import contextlib
import hashlib
import html
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl

import httpx2
from packaging.tags import Tag, sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.units import size
from fireside.runtime.install.site import Site
from fireside.runtime.store.download import download

SETTING = "FIRESIDE_ENGINE_INDEX"
INDEXES = "https://abetlen.github.io/llama-cpp-python/whl"
CUDA_WHEELS = (132, 130, 125, 124, 123, 122, 121, 118)
CUDA_LIBRARIES = "cuda-toolkit[cudart,cublas]"
# PEP 503 allows any of these. SHAKE is left out because its digest has no fixed length.
HASH_ALGORITHMS = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}
# Seconds of silence to bear: from an index, and in the middle of a download.
PATIENCE, STALL = 5.0, 20.0


class Unreachable(EngineError):
    """The indexes do not answer, so no other back end's is worth asking."""


def variant(backend: str) -> str:
    """The name of the back end's index."""
    return _cuda_variant() if backend == "cuda" else {"rocm": "rocm72"}.get(backend, backend)


def name(backend: str) -> str:
    # The best tag names the processor's family and the version of the system's libraries.
    return f"{variant(backend)}-{bindings.VERSION}-{next(iter(sys_tags())).platform}"


def wheel(site: Site, backend: str) -> Path:
    base = (os.environ.get(SETTING) or INDEXES).rstrip("/")
    page = f"{base}/{variant(backend)}/{bindings.PACKAGE}/"
    with _explained(Unreachable, "its index"), _client() as client:
        listing = client.get(page, timeout=PATIENCE)
        if listing.is_error:
            raise EngineError(f"its index answers {listing.status_code} {listing.reason_phrase}")
        url = _best_link(listing)
        path = site.scratch / f"{backend}.whl"
        with _explained(EngineError, "its download"):
            _download(site, client, url, path)
    _verify(path, url)
    return path


def _verify(path: Path, url: httpx2.URL) -> None:
    """Check the hash that a PEP 503 index may put in a link's fragment, as in `#sha256=HEX`."""
    for algorithm, expected in parse_qsl(url.fragment):
        if algorithm in HASH_ALGORITHMS:
            with path.open("rb") as data:
                if hashlib.file_digest(data, algorithm).hexdigest() != expected.lower():
                    raise EngineError("its download does not match the index's checksum")


def add_libraries(site: Site, backend: str, folder: Path) -> None:
    """A CUDA wheel leaves some to the toolkit, and a machine with only a driver has none."""
    if backend != "cuda":
        return
    site.notify("fetching NVIDIA's runtime and cuBLAS")
    label, target = "Fetching NVIDIA's libraries", site.scratch / "nvidia"
    site.progress(label)

    def watch(line: str) -> None:
        if fetched := re.match(r"Progress (\d+) of ([1-9]\d*)", line):
            site.progress(label, int(fetched[1]), int(fetched[2]))

    wanted = f"{CUDA_LIBRARIES}=={variant(backend)[2:4]}.*"
    options = ["--no-user", "--only-binary", ":all:", "--progress-bar", "raw"]
    site.pip("install", *options, "--target", target, wanted, watch=watch)
    # Each of the engine's libraries looks for those that it needs beside itself.
    beside = {folder / "llama_cpp/lib", *(path.parent for path in folder.rglob("libggml-cuda*"))}
    for library in target.glob("nvidia/*/lib/lib*.so.*"):
        for place in beside:
            (place / library.name).hardlink_to(library)


def _client() -> httpx2.Client:
    try:
        return httpx2.Client(follow_redirects=True)
    except (ImportError, OSError, ValueError) as error:
        raise Unreachable(f"the proxy or certificate settings cannot be used: {error}") from None


@contextlib.contextmanager
def _explained(kind: type[EngineError], subject: str) -> Iterator[None]:
    """No message holds an address, which for a mirror may hold a password."""
    try:
        yield
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol):
        raise kind(f"{subject} has no http:// or https:// address; check {SETTING}") from None
    except httpx2.TimeoutException:
        raise kind(f"{subject} does not answer") from None
    except httpx2.RequestError as error:
        raise kind(f"{subject} cannot be reached ({error})") from None


def _best_link(listing: httpx2.Response) -> httpx2.URL:
    """The pinned version's wheel whose tag suits this machine best."""
    wheels: dict[Tag, httpx2.URL] = {}
    for link in re.findall(r"""href=["']([^"']+)""", listing.text):
        with contextlib.suppress(InvalidWheelFilename, httpx2.InvalidURL):
            url = listing.url.join(html.unescape(link))
            package, version, _, tags = parse_wheel_filename(PurePosixPath(url.path).name)
            if (package, str(version)) == (bindings.PACKAGE, bindings.VERSION):
                wheels |= dict.fromkeys(tags, url)
    for tag in sys_tags():
        # The folder is shared with other versions of Python.
        if tag.interpreter == "py3" and tag in wheels:
            return wheels[tag]
    others = ", ".join(sorted({tag.platform for tag in wheels}))
    raise EngineError(
        f"its index has no wheel of version {bindings.VERSION} for this system"
        + (f", only for {others}" if others else "")
    )


def _download(site: Site, client: httpx2.Client, url: httpx2.URL, path: Path) -> None:
    @contextlib.contextmanager
    def open_stream(headers: dict[str, str]) -> Iterator[httpx2.Response]:
        timeout = httpx2.Timeout(PATIENCE, read=STALL)
        with client.stream("GET", url, headers=headers, timeout=timeout) as response:
            if response.is_error:
                raise EngineError(f"its download is answered with {response.status_code}")
            if "Range" not in headers:
                length = response.headers.get("Content-Length")
                amount = f" ({size(int(length))})" if length else ""
                site.notify(f"fetching the prebuilt engine, once{amount}")
            yield response

    # Wheels lie on another host than their index. If that host is blocked, compiling is quicker.
    download(
        open_stream,
        path,
        site,
        label="Fetching the engine",
        server="the engine's index",
        is_first=True,
    )


def _cuda_variant() -> str:
    """The newest that the driver and the GPUs can run."""
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d)", hardware.nvidia())
    driver = int(found[1] + found[2]) if found else 0
    capabilities = re.findall(r"\d+\.\d", " ".join(hardware.nvidia_gpus("compute_cap")))
    # CUDA 13 dropped the GPUs before Turing, though their driver offers it.
    if any(float(capability) < 7.5 for capability in capabilities):
        driver = min(driver, 129)
    return f"cu{next((wheel for wheel in CUDA_WHEELS if wheel <= driver), CUDA_WHEELS[-1])}"
