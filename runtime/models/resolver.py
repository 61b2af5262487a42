"""Resolves a name to a stored model, its preset, its adapter and its load options.

This reads the disk, so a server does it on the thread of a `NameResolver`.
"""

import asyncio
import copy
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, structs

from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError, InvalidRequest, NotFound
from fireside.runtime.core.model_name import ModelName
from fireside.runtime.core.presets import Preset
from fireside.runtime.core.requests import LoadRequest, Target
from fireside.runtime.core.settings import LoadOptions, difference, merged
from fireside.runtime.kernels.build import missing_build
from fireside.runtime.models.spec import ModelSpec, without_cache_opt_out, without_folder
from fireside.runtime.store.library import Library
from fireside.runtime.store.stored import FileStamp, StoredModel

Result = TypeVar("Result")

# The flags of `fireside serve MODEL` that are about MODEL, and not about the machine.
PER_MODEL_OPTIONS = ("ctx", "gpu_layers", "mmproj", "lora", "draft")

log = logging.getLogger("fireside")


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
        """The most tokens that this request may use, and so the least that its engine needs."""
        return self.spec.min_ctx or None


def resolve(
    target: Target, config: config.Config, library: Library, serve_flags: LoadOptions = NO_FLAGS
) -> ResolvedTarget:
    stored, adapter = _find_model(target.name, config, library)
    name = target.name.removesuffix(f"+{adapter}") if adapter else target.name
    preset = config.preset(name, stored.modelfile.settings)
    configured = merged(serve_flags, config.defaults.load)
    options = merged(serve_flags, preset.load)
    # The preset's values that differ from the config, except those that the command has set.
    overrides = difference(options, configured)
    overrides = structs.replace(overrides, **dict.fromkeys(target.options_set_by_command))
    ctx = target.ctx or serve_flags.ctx or overrides.ctx or 0
    # Only a preset that bears the model's own name sets the context for everyone.
    if not (name in config.preset_tables and name == preset.model):
        overrides = structs.replace(overrides, ctx=None)
    return ResolvedTarget(
        ModelSpec(
            stored,
            stored.stamp(),
            without_cache_opt_out(configured),
            without_cache_opt_out(overrides),
            ctx,
            awaits_kernels=bool(missing_build()),
        ),
        preset,
        adapter,
        disk_cache=options.disk_cache != 0,
        template=_read_template(preset.template) if preset.template else None,
    )


def _find_model(name: str, config: config.Config, library: Library) -> tuple[StoredModel, str]:
    """Find the model and the adapter's name for `MODEL`, `PRESET`, or either with `+ADAPTER`."""
    preset, _, adapter = name.partition("+")
    # It would be appended to the preset's path, where Windows resolves `..` without looking.
    if preset in config.preset_tables and {"/", "\\"} & set(adapter):
        raise NotFound("an adapter's name has no slash", "write PRESET+ADAPTER")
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


class ServeOptions(Struct, frozen=True):
    """The arguments of `fireside serve` that concern models. `model` is the default model."""

    model: str | None = None
    load: LoadOptions = LoadOptions()
    template: str | None = None
    catch_all: bool = False
    disk_cache: bool = True
    keep_alive: float | None = None


class NameResolver:
    def __init__(self, options: ServeOptions) -> None:
        self.default_name = public_name(options.model or "")
        self._options = options
        # Only this thread touches the fields below, once the server runs.
        self._thread = ThreadPoolExecutor(1)
        self._config = config.Config()
        self._config_error = ""
        self._refresh()
        # The default model alone and with each adapter, by the names that clients see.
        self._default_names: dict[str, Target] = {}
        self._catch_all = options.catch_all
        self._launch: LoadRequest | None = None
        if options.model:
            default = resolve(Target(options.model), self._config, self._library)
            base = options.model.removesuffix(f"+{default.adapter}")
            adapters = merged(options.load, default.preset.load).lora or {}
            names = [options.model, base, *(f"{base}+{adapter}" for adapter in adapters)]
            self._default_names = {public_name(name): Target(name) for name in names}

    def for_agent(self, launch: LoadRequest) -> "NameResolver":
        """Copy this for a launched agent, whose model is the default and answers unknown names."""
        other, target = copy.copy(self), launch.target
        other._launch = launch
        other.default_name = name = public_name(target.name)
        # The new default is listed first, and replaces any other target of its name.
        other._default_names = {name: target} | self._default_names | {name: target}
        other._catch_all = True
        return other

    async def for_client(self, name: str, keep_alive_s: float | None = None) -> ResolvedTarget:
        """Resolve a name from an API client, who may not give a path."""
        resolved = await self._run(lambda: self._for_client(name))
        return structs.replace(resolved, keep_alive_s=keep_alive_s)

    async def for_command(self, target: Target) -> ResolvedTarget:
        """Resolve a name from one of fireside's own commands, which may give a path."""
        return await self._run(lambda: self._resolve(target))

    async def listing(self) -> dict[str, ResolvedTarget | None]:
        """Every name that a client may give, the default first; None if its model is missing."""
        return await self._run(self._listing)

    async def _run(self, lookup: Callable[[], Result]) -> Result:
        called_at = time.perf_counter()

        def refresh_and_look_up() -> Result:
            # Requests that came together share one reading of the disk, begun after they all came.
            if self._refreshed_at <= called_at:
                self._refresh()
            return lookup()

        return await asyncio.wrap_future(self._thread.submit(refresh_and_look_up))

    def _refresh(self) -> None:
        self._refreshed_at = time.perf_counter()
        self._library = Library()
        try:
            self._config, self._config_error = config.read(), ""
        except FiresideError as error:
            if str(error) != self._config_error:
                log.warning("warning: the last good settings stay in force: %s", error)
            self._config_error = str(error)

    def _names(self) -> list[str]:
        names = list(self._default_names)
        names += [model.name for model in self._library.models]
        for name, preset in self._config.presets.items():
            names += [name, *(f"{name}+{adapter}" for adapter in preset.load.lora or {})]
        return [name for name in dict.fromkeys(names) if not ModelName(name).is_path]

    def _listing(self) -> dict[str, ResolvedTarget | None]:
        found: dict[str, ResolvedTarget | None] = dict.fromkeys(self._names())
        for name in found:
            with suppress(FiresideError):
                found[name] = self._resolve(self._target(name))
        return found

    def _for_client(self, name: str) -> ResolvedTarget:
        try:
            return self._resolve(self._target(name))
        except (NotFound, InvalidRequest) as error:
            if self.default_name and self._catch_all:
                return self._resolve(self._default_names[self.default_name])
            known = ", ".join(self._names()) or "none; run `fireside pull MODEL`"
            error.hint = f"you asked for {name[:100]!r}; the known models: {known}"
            raise

    def _target(self, name: str) -> Target:
        """Turn a client's name for a model into the one that a command would give."""
        # Ollama's clients may add this tag to any name.
        name = name.removesuffix(":latest")
        if target := self._default_names.get(name or self.default_name):
            return target
        if not name:
            raise InvalidRequest("the request names no model")
        if ModelName(name).is_path:
            raise NotFound("a request cannot name a model by its path")
        return Target(name)

    def _resolve(self, target: Target) -> ResolvedTarget:
        """Resolve with the server's flags: all for its default model, the machine's for others."""
        flags, template = self._options.load, self._options.template
        if self._options.model and not self._is_same_model(self._options.model, target.name):
            flags, template = structs.replace(flags, **dict.fromkeys(PER_MODEL_OPTIONS)), None
        if not self._options.disk_cache:
            flags = structs.replace(flags, disk_cache=0.0)
        resolved = resolve(target, self._config, self._library, flags)
        if self._launch:
            resolved = _with_launch_flags(resolved, target, self._launch)
        return structs.replace(resolved, template=template or resolved.template)

    def _is_same_model(self, *names: str) -> bool:
        try:
            paths = {_find_model(name, self._config, self._library)[0].path for name in names}
        except NotFound:
            return False
        return len(paths) == 1


def _with_launch_flags(
    resolved: ResolvedTarget, target: Target, launch: LoadRequest
) -> ResolvedTarget:
    """An agent makes no `load` calls, so the flags of its `launch` act as a preset would."""
    if launch.options.disk_cache == 0:
        resolved = structs.replace(resolved, disk_cache=False)
    if target != launch.target:
        return resolved
    return structs.replace(resolved, spec=resolved.spec.with_flags(launch.options))


def public_name(name: str) -> str:
    """A model's name as clients see it: a file is known without its folder and extension."""
    return without_folder(name).replace(".gguf", "") if ModelName(name).is_path else name
