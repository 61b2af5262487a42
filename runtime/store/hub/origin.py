"""Opens the repository to pull from: the one named, or else its makers' own, to convert."""

from collections.abc import Callable

from fireside.runtime.core.errors import NotFound
from fireside.runtime.store import catalogue, library
from fireside.runtime.store.hub.failures import AccessDenied
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.reference import Reference


def open_repository(wanted: Reference, say: Callable[[str], None]) -> Repository:
    original = catalogue.original_repo(wanted.repo)
    # A file or a revision means nothing in another repository.
    if not original or wanted.file or wanted.revision != "main":
        return Repository(wanted.repo, wanted.revision, say)
    # Converting a model that is already stored would give one name two copies.
    if library.pick(library.own_models(), str(wanted)):
        return Repository(wanted.repo, "main", say)
    try:
        published = Repository(wanted.repo, "main", say)
        # A mirror may list a repository and still refuse its files.
        for variant in published.contents.variants[:1]:
            published.file(variant.paths[0])
    except (NotFound, AccessDenied) as error:
        say(f"{error.message}; using the makers' weights instead, from {original}")
        return Repository(original, "main", say)
    return published
