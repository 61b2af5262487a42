"""Opens the repository to pull from: the GGUF one, or if that is refused, its safetensors one."""

from collections.abc import Callable

from fireside.runtime.core.errors import NotFound
from fireside.runtime.store import catalogue, library
from fireside.runtime.store.hub.errors import AccessDenied
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.reference import Reference


def open_repository(ref: Reference, notify: Callable[[str], None]) -> Repository:
    fallback_repo = catalogue.original_repo(ref.repo)
    # A file or a revision means nothing in another repository.
    if not fallback_repo or ref.file or ref.revision != "main":
        return Repository(ref.repo, ref.revision, notify)
    # Converting a model that is already stored would give one name two copies.
    if library.find_among(library.pulled_models(), str(ref)):
        return Repository(ref.repo, "main", notify)
    try:
        published = Repository(ref.repo, "main", notify)
        # A mirror may list a repository and still refuse its files.
        for variant in published.contents.variants[:1]:
            published.file(variant.paths[0])
    except (NotFound, AccessDenied) as error:
        notify(f"{error.message}; using the makers' weights instead, from {fallback_repo}")
        return Repository(fallback_repo, "main", notify)
    return published
