"""Resolves a name to a stored model, its preset, its adapter and its load options.

This reads the disk, so a server calls it on a thread.
"""

from pathlib import Path

from msgspec import Struct, structs

from fireside.runtime.core.config import Config, Preset
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.core.requests import Target
from fireside.runtime.core.settings import LoadOptions, difference, merged
from fireside.runtime.models.spec import ModelSpec, for_all_callers
from fireside.runtime.store.library import Library
from fireside.runtime.store.stored import FileStamp, StoredModel

NO_FLAGS = LoadOptions()


class ResolvedTarget(Struct, frozen=True):
    """All that a request needs from the disk, so that nothing after it has to look there."""

    # What the request needs of the engine. Its overrides are the preset's load options.
    spec: ModelSpec
    preset: Preset = Preset()
    adapter: str = ""
    # Whether the config allows this request's prompt to be cached on disk.
    disk_cache: bool = True
    # The source of the chat template that `fireside serve` or the preset gives this model.
    template: str | None = None
    # The idle seconds after which the request wants the model unloaded; negative is never.
    keep_alive_s: float | None = None

    @property
    def stored(self) -> StoredModel:
        return self.spec.stored

    @property
    def stamp(self) -> FileStamp | None:
        return self.spec.stamp

    @property
    def ctx(self) -> int | None:
        """The request's own limit on its context. The engine must have at least this much."""
        return self.spec.min_ctx or None


def resolve(
    target: Target, config: Config, library: Library, serve_flags: LoadOptions = NO_FLAGS
) -> ResolvedTarget:
    stored, adapter = find_model(target.name, config, library)
    name = target.name.removesuffix(f"+{adapter}") if adapter else target.name
    preset = config.preset(name, stored.modelfile.settings)
    configured = merged(serve_flags, config.defaults.load)
    options = merged(serve_flags, preset.load)
    overrides = difference(options, configured)
    ctx = target.ctx or serve_flags.ctx or overrides.ctx or 0
    # Only a preset that bears the model's own name sets the context for everyone.
    if not (name in config.preset_tables and name == preset.model):
        overrides = structs.replace(overrides, ctx=None)
    return ResolvedTarget(
        ModelSpec(
            stored, stored.stamp(), for_all_callers(configured), for_all_callers(overrides), ctx
        ),
        preset,
        adapter,
        disk_cache=options.disk_cache != 0,
        template=_read_template(preset.template) if preset.template else None,
    )


def find_model(name: str, config: Config, library: Library) -> tuple[StoredModel, str]:
    """Find the model and the adapter's name for `MODEL`, `PRESET`, or either with `+ADAPTER`."""
    model = config.preset(name).model
    try:
        return library.find(model), ""
    except NotFound:
        model, _, adapter = model.rpartition("+")
        if not model or not adapter:
            raise
        return library.find(model), adapter


def _read_template(path: str) -> str:
    def error(problem: str, hint: str) -> FiresideError:
        return FiresideError(f"the `template` in config.toml {problem}", hint, private=path)

    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise error(f"cannot be read ({cause.strerror})", "check it") from None
    except UnicodeDecodeError:
        raise error("is not UTF-8 text", "save it as UTF-8") from None
    if not source.strip():
        raise error("is empty", "start from: fireside show MODEL --print-template")
    return source
