"""What a name stands for: a stored model, with its preset, its adapter and its load options."""

from pathlib import Path

from msgspec import Struct, structs

from fireside.runtime.core.config import Config, Preset
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.core.requests import Target
from fireside.runtime.core.settings import LoadOptions, given, merged
from fireside.runtime.models.recipe import Recipe
from fireside.runtime.store.library import Library
from fireside.runtime.store.stored import Stamp, StoredModel


class Resolved(Struct, frozen=True):
    """All that a request needs from the disk, so that nothing after it has to look there."""

    stored: StoredModel
    stamp: Stamp | None = None
    preset: Preset = Preset()
    adapter: str = ""
    # Load options by who gave them, the strongest first. The preset's come after `served`.
    flags: LoadOptions = LoadOptions()
    served: LoadOptions = LoadOptions()
    defaults: LoadOptions = LoadOptions()
    # Whether the preset bears the model's name, and so speaks for all who use the model.
    own_preset: bool = False
    # The source of the chat template that `fireside serve` or the preset gives this model.
    template: str | None = None
    # The idle seconds after which the request wants the model unloaded; negative is never.
    keep_alive: float | None = None

    @property
    def ctx(self) -> int | None:
        """This request's own limit on its context."""
        return self.flags.ctx or self.served.ctx or self._from_preset.ctx

    @property
    def disk_cache(self) -> bool:
        """Whether this request's prompt may be cached on disk."""
        return merged(self.flags, self.served, self.preset.load, self.defaults).disk_cache != 0

    @property
    def recipe(self) -> Recipe:
        """What this request needs of the engine. The two limits above bind the request alone."""
        preset = self._from_preset
        usual_ctx = preset.ctx if self.own_preset else None
        asked = structs.replace(merged(self.flags, preset), ctx=usual_ctx)
        asked, served, defaults = (
            structs.replace(layer, disk_cache=layer.disk_cache or None)
            for layer in (asked, self.served, self.defaults)
        )
        return Recipe(self.stored, self.stamp, asked, served, defaults, self.ctx or 0)

    @property
    def _from_preset(self) -> LoadOptions:
        """The preset's options, less those that only repeat a default or that the server's beat."""
        own = {
            name: value
            for name, value in given(self.preset.load).items()
            if value != getattr(self.defaults, name) and getattr(self.served, name) is None
        }
        return structs.replace(LoadOptions(), **own)


def resolve(target: Target, config: Config, library: Library) -> Resolved:
    """Resolve a model's or a preset's name, either of which may end in `+ADAPTER`.

    This reads the disk, so a server calls it on a thread.
    """
    name, model, adapter = target.name, config.preset(target.name).model, ""
    try:
        stored = library.find(model)
    except NotFound:
        model, _, adapter = model.rpartition("+")
        if not model or not adapter:
            raise
        name = name.removesuffix(f"+{adapter}")
        stored = library.find(model)
    preset = structs.replace(config.preset(name, stored.modelfile.settings), model=model)
    return Resolved(
        stored,
        stored.stamp(),
        preset,
        adapter,
        flags=target.load,
        defaults=config.defaults.load,
        own_preset=name == preset.model and name in config.presets,
        template=_read_template(preset.template) if preset.template else None,
    )


def _read_template(path: str) -> str:
    subject = f"{path}, the `template` in config.toml,"
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FiresideError(f"{subject} cannot be read: {error.strerror}", "check it") from None
    except UnicodeDecodeError:
        raise FiresideError(f"{subject} is not UTF-8 text", "save it as UTF-8") from None
    if not source.strip():
        hint = "start from: fireside show MODEL --print-template"
        raise FiresideError(f"{subject} is empty", hint)
    return source
