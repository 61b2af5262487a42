"""One repository on the Hugging Face hub: its files, their checksums and their bytes."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.store.header import Header, fetch_header, merge_headers
from fireside.runtime.store.hub.errors import HUB, check_settings, translate_errors
from fireside.runtime.store.manifest import File
from fireside.runtime.store.reference import is_safe_path
from fireside.runtime.store.retry import with_retries
from fireside.runtime.store.variants import RepoContents, Variant

Result = TypeVar("Result")
# A SHA-256 for large files, and Git's SHA-1 for small ones.
CHECKSUM_PATTERN = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class Repository:
    """A repository at one commit, so that a push during a pull cannot mix two versions."""

    def __init__(self, name: str, revision: str, notify: Callable[[str], None]) -> None:
        """Fetch the list of files. `notify` gets a message before each retry."""
        check_settings()
        self._notify, self._revision = notify, revision
        listing = partial(
            hf.model_info,
            name,
            revision=None if revision == "main" else revision,
            files_metadata=True,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        with translate_errors(name):
            info = with_retries(listing, notify, HUB, fail_if_offline=True)
        # Take the hub's letter case. A renamed repository keeps the name that the user knows.
        self.name = info.id if info.id.lower() == name.lower() else name
        self.commit = info.sha or revision
        self._sizes = {file.rfilename: file.size for file in info.siblings or []}
        # Returns a file's size and checksum, asking the hub only once.
        self.file = cache(self._fetch_metadata)
        self.paths = [path for path in self._sizes if is_safe_path(path)]
        self.contents = RepoContents(self.paths, self.size)

    def size(self, path: str) -> int:
        # Mirrors may leave sizes out of the listing.
        return self._sizes[path] or self.file(path).size

    def has_all_shards(self, variant: Variant) -> bool:
        return all(path in self._sizes for path in variant.paths)

    def variant_bytes(self, variant: Variant) -> int:
        if missing := [path for path in variant.paths if path not in self._sizes]:
            raise NotFound(f"{self.name} lacks the part {missing[0]}", "pull another quant")
        return sum(map(self.size, variant.paths))

    def _fetch_metadata(self, path: str) -> File:
        # Some mirrors know a checksum only by branch. The bytes still come from the commit, so a
        # push in between fails the check.
        for revision in (self.commit, self._revision):
            url = hf.hf_hub_url(self.name, path, revision=revision)
            found = self._request(partial(hf.get_hf_file_metadata, url))
            if found.size is not None and found.etag and CHECKSUM_PATTERN.fullmatch(found.etag):
                return File(path, found.size, found.etag)
        raise FiresideError(
            f"the hub gives no size and checksum for {path}", "check HF_ENDPOINT and any proxy"
        )

    def read(self, path: str, max_bytes: int) -> bytes:
        """Fetch the start of a file."""

        def read_prefix() -> bytes:
            headers = {"Accept-Encoding": "identity", "Range": f"bytes=0-{max_bytes - 1}"}
            with self.stream(path, headers) as response:
                return read_at_most(response, max_bytes)

        return self._request(read_prefix)

    def header(self, shards: list[str], arrays: Collection[str] = ()) -> Header:
        """Fetch a model's header from the start of each of its shards."""
        return merge_headers(
            [
                fetch_header(Path(shard), self.size(shard), partial(self.read, shard), arrays)
                for shard in shards
            ]
        )

    def stream(self, path: str, headers: dict[str, str]) -> AbstractContextManager[httpx2.Response]:
        url = hf.hf_hub_url(self.name, path, revision=self.commit)
        return get(url, headers, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def _request(self, send: Callable[[], Result]) -> Result:
        """Call `send`, retrying transient failures and translating permanent ones."""
        with translate_errors(self.name):
            return with_retries(send, self._notify, HUB)


@contextmanager
def get(url: str, headers: dict[str, str], timeout_s: float) -> Iterator[httpx2.Response]:
    # The client drops the token when it follows a redirect to another host.
    headers = build_hf_headers() | headers
    with hf.get_session().stream("GET", url, headers=headers, timeout=timeout_s) as response:
        hf.hf_raise_for_status(response)
        yield response


def read_at_most(response: httpx2.Response, max_bytes: int) -> bytes:
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) >= max_bytes:
            break
    return bytes(data[:max_bytes])
