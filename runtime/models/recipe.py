"""What an engine is loaded from, and how a new request's options combine with those in force."""

from msgspec import Struct, structs

from fireside.runtime.core.settings import LoadOptions, given, merged
from fireside.runtime.store.stored import Stamp, StoredModel


class Recipe(Struct, frozen=True):
    stored: StoredModel
    stamp: Stamp | None = None
    # Options from flags and presets. They stay with the model until it is stopped.
    asked: LoadOptions = LoadOptions()
    # What fills the gaps in `asked`: the flags of `fireside serve`, then the top of config.toml.
    served: LoadOptions = LoadOptions()
    defaults: LoadOptions = LoadOptions()
    # The largest context that a caller has needed. `options.ctx` is the usual one, for everybody.
    least_ctx: int = 0

    @property
    def options(self) -> LoadOptions:
        projector = str(self.stored.projector) if self.stored.projector else None
        adapters = (self.served.lora or {}) | (self.asked.lora or {})
        first = LoadOptions(lora=adapters or None)
        return merged(first, self.asked, self.served, self.defaults, LoadOptions(mmproj=projector))

    def outdates(self, old: "Recipe") -> list[str]:
        """Why `old` should be replaced when it is next idle, in words."""
        has_new_projector = self.stored.projector not in (None, old.stored.projector)
        changes = ["its file"] if self.stamp != old.stamp or has_new_projector else []
        changes += ["its draft head"] if self.stored.head not in (None, old.stored.head) else []
        changes += [f"`{name}` in config.toml" for name in self._edited(old)]
        return changes + [f"the server's `{name}`" for name in self._overridden(old)]

    def over(self, old: "Recipe") -> "Recipe":
        """This recipe, with all of `old` that it does not replace."""
        edited = self._edited(old)
        # An edit of config.toml is newer than any flag that was given before it.
        kept = structs.replace(old.asked, **dict.fromkeys(edited + self._overridden(old)))
        adapters = (kept.lora or {}) | (self.asked.lora or {})
        projector = self.stored.projector or old.stored.projector
        head = self.stored.head or old.stored.head
        return structs.replace(
            self,
            # A model that is named by its path comes without the files stored beside it.
            stored=structs.replace(self.stored, projector=projector, head=head),
            asked=merged(LoadOptions(lora=adapters or None), self.asked, kept),
            least_ctx=max(self.least_ctx, 0 if "ctx" in edited else old.least_ctx),
        )

    def _edited(self, old: "Recipe") -> list[str]:
        """The defaults that differ from `old`'s, where this recipe leaves them to count."""
        now, before = given(self.defaults), given(old.defaults)
        changed = [name for name in now | before if now.get(name) != before.get(name)]
        return [name for name in changed if name not in given(merged(self.asked, self.served))]

    def _overridden(self, old: "Recipe") -> list[str]:
        """The server's options that a command replaced in `old`, and this recipe does not."""
        served = given(structs.replace(self.served, lora=None))
        replaced = [n for n, value in given(old.asked).items() if served.get(n, value) != value]
        return [name for name in replaced if getattr(self.asked, name) is None]
