"""Fetches a backend's prebuilt wheel from the indexes of the bindings' author, or a mirror."""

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

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.units import size
from fireside.runtime.install.context import BuildContext
from fireside.runtime.store.download import download

INDEX_ENV_VAR = "FIRESIDE_ENGINE_INDEX"
DEFAULT_INDEX_URL = "https://abetlen.github.io/llama-cpp-python/whl"
CUDA_VERSIONS = (132, 130, 125, 124, 123, 122, 121, 118)
CUDA_LIBRARIES = "cuda-toolkit[cudart,cublas]"
# PEP 503 allows any of these. SHAKE is left out because its digest has no fixed length.
HASH_ALGORITHMS = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}
INDEX_TIMEOUT_S = 5.0
# For a stall in the middle of a download.
READ_TIMEOUT_S = 20.0


class IndexUnreachable(EngineError):
    """The indexes do not answer, so those of the other backends are not tried."""


def index_name(backend: str) -> str:
    if backend == "cuda":
        return _cuda_index_name()
    return "rocm72" if backend == "rocm" else backend


def build_name(backend: str) -> str:
    # The most specific wheel tag names the CPU architecture and the version of the C library.
    return f"{index_name(backend)}-{bindings.VERSION}-{next(iter(sys_tags())).platform}"


def fetch_wheel(context: BuildContext, backend: str) -> Path:
    base = (os.environ.get(INDEX_ENV_VAR) or DEFAULT_INDEX_URL).rstrip("/")
    page = f"{base}/{index_name(backend)}/{bindings.PACKAGE}/"
    with _translate_errors(IndexUnreachable, "its index"), _client() as client:
        listing = client.get(page, timeout=INDEX_TIMEOUT_S)
        if listing.is_error:
            raise EngineError(f"its index answers {listing.status_code} {listing.reason_phrase}")
        url = _best_link(listing)
        path = context.scratch / f"{backend}.whl"
        with _translate_errors(EngineError, "its download"):
            _download(context, client, url, path)
    _verify(path, url)
    return path


def _verify(path: Path, url: httpx2.URL) -> None:
    """Check the hash that a PEP 503 index may put in a link's fragment, as in `#sha256=HEX`."""
    for algorithm, expected in parse_qsl(url.fragment):
        if algorithm in HASH_ALGORITHMS:
            with path.open("rb") as data:
                if hashlib.file_digest(data, algorithm).hexdigest() != expected.lower():
                    raise EngineError("its download does not match the index's checksum")


def add_cuda_libraries(context: BuildContext, backend: str, folder: Path) -> None:
    """Add cudart and cuBLAS, which a CUDA wheel omits and a machine with only a driver lacks."""
    if backend != "cuda":
        return
    context.notify("fetching NVIDIA's runtime and cuBLAS")
    label, target = "Fetching NVIDIA's libraries", context.scratch / "nvidia"
    context.progress(label)

    def on_line(line: str) -> None:
        if fetched := re.match(r"Progress (\d+) of ([1-9]\d*)", line):
            context.progress(label, int(fetched[1]), int(fetched[2]))

    requirement = f"{CUDA_LIBRARIES}=={index_name(backend)[2:4]}.*"
    options = ["--no-user", "--only-binary", ":all:", "--progress-bar", "raw"]
    context.pip("install", *options, "--target", target, requirement, on_line=on_line)
    # Each of llama.cpp's shared libraries looks for its dependencies in its own folder.
    library_dirs = {
        folder / "llama_cpp/lib",
        *(path.parent for path in folder.rglob("libggml-cuda*")),
    }
    for library in target.glob("nvidia/*/lib/lib*.so.*"):
        for library_dir in library_dirs:
            (library_dir / library.name).hardlink_to(library)


def _client() -> httpx2.Client:
    try:
        return httpx2.Client(follow_redirects=True)
    except (ImportError, OSError, ValueError) as error:
        raise IndexUnreachable(
            f"the proxy or certificate settings cannot be used: {error}"
        ) from None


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
    raise EngineError(
        f"its index has no wheel of version {bindings.VERSION} for this system"
        + (f", only for {others}" if others else "")
    )


def _download(context: BuildContext, client: httpx2.Client, url: httpx2.URL, path: Path) -> None:
    @contextlib.contextmanager
    def open_stream(headers: dict[str, str]) -> Iterator[httpx2.Response]:
        timeout = httpx2.Timeout(INDEX_TIMEOUT_S, read=READ_TIMEOUT_S)
        with client.stream("GET", url, headers=headers, timeout=timeout) as response:
            if response.is_error:
                raise EngineError(f"its download is answered with {response.status_code}")
            if "Range" not in headers:
                length = response.headers.get("Content-Length")
                amount = f" ({size(int(length))})" if length else ""
                context.notify(f"fetching the prebuilt engine, once{amount}")
            yield response

    # Wheels lie on another host than their index. If that host is blocked, compiling is quicker.
    download(
        open_stream,
        path,
        context,
        label="Fetching the engine",
        server="the engine's index",
        fail_if_offline=True,
    )


def _cuda_index_name() -> str:
    """Choose the newest CUDA version that the driver and the GPUs can run."""
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d)", gpu_driver.run_nvidia_smi())
    driver = int(found[1] + found[2]) if found else 0
    capabilities = re.findall(r"\d+\.\d", " ".join(gpu_driver.nvidia_gpus("compute_cap")))
    # CUDA 13 dropped the GPUs before Turing, though their driver offers it.
    if any(float(capability) < 7.5 for capability in capabilities):
        driver = min(driver, 129)
    return f"cu{next((each for each in CUDA_VERSIONS if each <= driver), CUDA_VERSIONS[-1])}"
