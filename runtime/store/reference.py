"""Parses the name of a model on the hub: a short name, a repository, a quant, a file or a URL."""

import os
import re
from urllib.parse import parse_qsl, quote, unquote

from msgspec import Struct

from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.store import catalogue, quants
from fireside.runtime.store.header import shard_names

MAX_NAME_LENGTH = 1000
FORMS_HINT = "use a short name, OWNER/REPO, OWNER/REPO:QUANT, OWNER/REPO/FILE.gguf or a hub URL"

_HUB_NAME = r"(?![^/:]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_REFERENCE = re.compile(
    rf"(?!(?:www\.)?(?:hf|huggingface)\.co/)(?P<repo>{_HUB_NAME}/{_HUB_NAME})"
    r"(?:/(?:blob|resolve|raw|tree|commits?)/(?P<revision>[^/:]+))?"
    r"(?:[/:](?P<file>.+\.gguf)|/(?P<folder>[^:]+)|[:@](?P<quant>[\w.-]+))?",
    re.ASCII | re.IGNORECASE,
)
_OLLAMA = re.compile(
    r"(?:ollama://|(?:https?://)?(?:www\.|registry\.)?ollama\.(?:com|ai)/)(?:library/)?([^?#]*)",
    re.IGNORECASE,
)


class Reference(Struct, frozen=True):
    repo: str
    quant: str = ""
    # A path in the repository: of the first shard, if the model has several.
    file: str = ""
    revision: str = "main"

    def accepts(self, quant: str, file: str) -> bool:
        """Whether a model of this quant and first file is one that the reference may mean."""
        return self.quant in ("", quant) and self.file.lower() in ("", file.lower())

    def __str__(self) -> str:
        """Return the shortest spelling, which `parse` reads back."""
        if self.revision != "main":
            name = f"{self.repo}/tree/{quote(self.revision, safe='')}"
        else:
            name = self.repo if self.file else catalogue.short_name(self.repo) or self.repo
        if self.file:
            return f"{name}/{self.file}"
        return f"{name}:{self.quant}" if self.quant else name


def parse(text: str) -> Reference | None:
    """Parse a reference. None means a plain word that is not a short name."""
    if len(text) > MAX_NAME_LENGTH:
        raise InvalidRequest(f"a model's name has at most {MAX_NAME_LENGTH} characters", FORMS_HINT)
    if name := ollama_name(text):
        if found := _parse_short_name(name.lower()):
            return found
        raise InvalidRequest(
            f"fireside does not pull from Ollama's registry, and has no short name {name!r}",
            "find the model with `fireside search`; one that Ollama has pulled runs as it is",
        )
    name = _strip_hub_url(text.strip().removesuffix(":latest"))
    if "/" not in name:
        return _parse_short_name(name.lower())
    match = _REFERENCE.fullmatch(name.rstrip("/"))
    if not match:
        raise InvalidRequest(f"{text!r} is not a model's name", FORMS_HINT)
    file, revision = match["file"] or "", unquote(match["revision"] or "main")
    # The hub's page for a folder such as Q4_K_M/ stands for that quant.
    quant = (match["quant"] or quants.label(match["folder"] or "")).upper()
    paths_are_safe = is_safe_path(revision) and (not file or is_safe_path(file))
    if not paths_are_safe or (match["folder"] and not quant):
        raise InvalidRequest(f"{text!r} is not a model's name", FORMS_HINT)
    return Reference(match["repo"], quant, shard_names(file)[0], revision)


def ollama_name(text: str) -> str:
    """Extract the model's name from a URL of Ollama's registry. Other text gives ""."""
    match = _OLLAMA.match(text.strip())
    return match[1].rstrip("/").removesuffix("/tags").removesuffix(":latest") if match else ""


def is_safe_path(path: str) -> bool:
    """Whether a repository's `path` stays below the folder that it is joined to."""
    # On Windows a colon names a drive, or a hidden stream of another file.
    plain = path.isprintable() and "\\" not in path and not (system.IS_WINDOWS and ":" in path)
    return plain and not {"", ".", ".."} & set(path.split("/"))


def _strip_hub_url(text: str) -> str:
    mirror = os.environ.get("HF_ENDPOINT", "").partition("://")[2].rstrip("/")
    hosts = ["huggingface.co", "hf.co", *([mirror] if mirror else [])]
    start = rf"hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:{'|'.join(map(re.escape, hosts))})/"
    if not (match := re.match(rf"(?:{start})([^?#]*)\??([^#]*)", text, re.IGNORECASE)):
        return text
    path, query = match[1].rstrip("/"), dict(parse_qsl(match[2]))
    if text.lower().startswith("hf://"):
        path = re.sub(r"^([^/]+/[^/@]+)@", r"\1/tree/", path)
    # A revision such as refs%2Fpr%2F1 has to stay one segment.
    segments = [unquote(part).replace("/", "%2F") for part in path.split("/")]
    # The hub's pages show one file of the repository, at the page's revision, in a panel.
    panel_file = query.get("show_file_info") or query.get("show_tensors") or ""
    if panel_file.lower().endswith(".gguf"):
        segments = [*segments[:4], panel_file]
    return "/".join(segments)


def _parse_short_name(name: str) -> Reference | None:
    repos = catalogue.repos()
    # Ollama writes qwen3:8b-q8_0, and llama3.2:3b-instruct-fp16.
    quant = quants.label(name)
    stem = re.sub(rf"[:-]{re.escape(quant.lower())}$", "", name) if quant else name
    if stem not in repos and (suffix_match := re.fullmatch(r"(.+)(-instruct|-it)", stem)):
        repo_has_suffix = suffix_match[2] in repos.get(suffix_match[1], "").lower()
        stem = suffix_match[1] if repo_has_suffix else stem
    return Reference(repos[stem], quant.replace("FP16", "F16")) if stem in repos else None
