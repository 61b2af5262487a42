"""Loading a model with all that goes with it: projector, adapters and draft model."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.settings import EMBEDDING_CTX, LoadOptions
from fireside.runtime.engine import predictors
from fireside.runtime.engine.cache.disk_tier import DiskTier
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.scheduling.scheduler import Scheduler
from fireside.runtime.engine.sight import Sight, weights_in
from fireside.runtime.engine.speculation.ngrams import NgramDrafter
from fireside.runtime.engine.speculation.predicted import PredictedDrafter
from fireside.runtime.engine.speculation.rule import Speculation
from fireside.runtime.ipc.messages import Grew, Load
from fireside.runtime.llama.backend import Predictor
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.embedder import Embedder
from fireside.runtime.llama.library import ENGINE_VERSION
from fireside.runtime.llama.measure import Extras, check_fit, fit
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.placement.explain import unused_head
from fireside.runtime.store.header import Header, read_header
from fireside.templates.events import Notice, Progress

# The release in which the layout of a saved state last changed. Raising it orphans cached prompts.
STATE_LAYOUT = "0.1.0"


class LoadedModel:
    """Either `embedder` or `scheduler` is set, by the kind of model."""

    def __init__(self, load: Load, notify: Callable[[Progress | Notice | Grew], None]) -> None:
        path, options = Path(load.path), load.options
        header = read_header(path)
        embeds = header.embeds
        load = _for_its_kind(load, header)
        self._head, warnings = predictors.find_head(load, header)
        self.plan, notices = fit(
            path,
            load.options,
            _extras(options, self._head),
            least_ctx=load.least_ctx,
            others=load.others,
            idle=load.idle,
        )
        for notice in [*warnings, *notices]:
            notify(notice)

        self.name, self.header, self.reranks = load.name, header, header.reranks
        self.trained_ctx = header.context or self.plan.ctx
        self._model = Model(path, self.plan, progress=lambda done: notify(Progress("load", done)))
        self.vocabulary = Vocabulary(self._model.pointer, header.template or "")
        self.embedder = Embedder(self._model, self.plan, header) if embeds else None
        self.sight = None
        if projector := options.mmproj or load.projector:
            local = predictors.local(self.plan)
            self.sight = Sight(projector, self._model, local, load.others, notify)
            if options.mmproj:
                self.sight.check()
        self.scheduler = None if embeds else self._scheduler(load, notify)

    def _scheduler(self, load: Load, notify: Callable[[Notice], None]) -> Scheduler:
        options = load.options
        adapters = {
            name: self._model.load_adapter(file) for name, file in (options.lora or {}).items()
        }
        context = Context(self._model, self.plan, adapters)
        predictor = self._predictor(load, context, notify)
        context.warm_up()
        ram = (
            hardware.total_memory() // 10 if options.ram_cache is None else options.ram_cache * 1e9
        )
        disk = None if options.disk_cache is None else int(options.disk_cache * 1e9)
        disk_tier = None if disk == 0 else DiskTier(self._state_key(load), disk)
        cache = PrefixCache(context, int(ram), disk_tier)
        speculation = Speculation(
            NgramDrafter(), PredictedDrafter(predictor) if predictor else None
        )
        return Scheduler(context, cache, speculation, self.vocabulary.banned)

    def _predictor(
        self, load: Load, context: Context, notify: Callable[[Notice], None]
    ) -> Predictor | None:
        draft = load.options.draft
        if self._head and self.plan.head:
            try:
                return predictors.load_head(self._head, self._model, context, self.plan)
            except FiresideError as error:
                if draft:
                    raise
                notify(unused_head(error))
                self.plan = structs.replace(self.plan, head=False)
        elif draft and not self._head:
            if small := predictors.load_small_model(
                Path(draft), self.name, self.vocabulary, self.plan
            ):
                return small
            notify(Notice("--draft is not used: its recurrent state cannot be rolled back", True))
        return None

    def _state_key(self, load: Load) -> str:
        """A name for all that decides what a saved state holds, but for its tokens and scope."""
        options = load.options
        roles = {"": load.path, **(options.lora or {})}
        if (projector := options.mmproj or load.projector) and Path(projector).exists():
            roles["+"] = projector
        if self._head and self.plan.head:
            roles["+head"] = str(self._head.path)
        stats = {role: (file, Path(file).stat()) for role, file in roles.items()}
        files = sorted((role, file, s.st_size, s.st_mtime_ns) for role, (file, s) in stats.items())
        kinds = sorted({name.rstrip("0123456789") for name in self.plan.devices})
        identity: list[object] = [STATE_LAYOUT, ENGINE_VERSION, files, self.plan.kv_type, kinds]
        # LongRoPE, as in Phi, picks its factors by the pool's size, and keys are saved rotated.
        if "rope_factors_long.weight" in self.header.tensors:
            identity.append(self.plan.pool)
        return hashlib.sha256(repr(tuple(identity)).encode()).hexdigest()[:24]


def check(load: Load) -> None:
    """Raise the errors of `load` that show in files' headers, or would on an empty machine too."""
    path = Path(load.path)
    header = read_header(path)
    load = _for_its_kind(load, header)
    head, _ = predictors.find_head(load, header)
    check_fit(path, load.options, _extras(load.options, head), load.least_ctx)


def _for_its_kind(load: Load, header: Header) -> Load:
    """`load` with the context that this kind of model can take."""
    if header.architecture == "clip":
        raise InvalidRequest(
            f"{Path(load.path).name} is an image projector, not a model",
            "pass it as --mmproj, beside the model that it belongs to",
        )
    if header.is_head:
        raise InvalidRequest(
            f"{Path(load.path).name} is a draft head, not a model",
            "pass it as --draft, beside the model that it belongs to",
        )
    if not header.embeds:
        return load
    # Past its trained context, a table of positions has no row and the library aborts.
    most = header.context or 512
    options = structs.replace(load.options, ctx=min(load.options.ctx or EMBEDDING_CTX, most))
    return structs.replace(load, options=options, least_ctx=min(load.least_ctx, most))


def _extras(options: LoadOptions, head: predictors.HeadFile | None) -> Extras:
    """What the fit must leave room for. A projector waits for an image, but must be one."""
    if options.mmproj:
        weights_in(options.mmproj)
    small_model = None if head else options.draft
    files = [small_model, *(options.lora or {}).values()]
    # As much again as their weights, for work space.
    size = 2 * sum(sum(read_header(Path(file)).tensors.values()) for file in files if file)
    if small_model:
        header = read_header(Path(small_model))
        # A key and a value of 16-bit floats, which are seldom wider than the model.
        size += predictors.DRAFT_CTX * header.layers * header.width * 4
    return Extras(size, head.path if head else None)
