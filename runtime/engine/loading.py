"""Loading a model with all that goes with it: projector, adapters and draft model."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from fireside.runtime import VERSION, machine
from fireside.runtime.engine.archive import Archive
from fireside.runtime.engine.backend import Feed
from fireside.runtime.engine.cache import PrefixCache
from fireside.runtime.engine.drafters.ngrams import NgramDrafter
from fireside.runtime.engine.drafters.small_model import DraftModel
from fireside.runtime.engine.scheduler import Scheduler
from fireside.runtime.engine.speculation import Drafter
from fireside.runtime.engine.wire import Load
from fireside.runtime.errors import InvalidRequest
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.embedder import Embedder
from fireside.runtime.llama.fit import fit
from fireside.runtime.llama.library import ENGINE_VERSION
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.plan import Plan
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.settings import LoadOptions
from fireside.runtime.store.header import read_header
from fireside.templates.events import Notice, Progress

# An embedding model's work space grows with its context, so it gets no more unless asked.
EMBEDDING_CTX = 2048
# A draft model's cache can cost as much for each token as the large one's.
DRAFT_CTX = 8192


class LoadedModel:
    """Either `embedder` or `scheduler` is set, by the kind of model."""

    def __init__(self, load: Load, notify: Callable[[Progress | Notice], None]) -> None:
        path, options = Path(load.path), load.options
        header = read_header(path)
        if header.architecture == "clip":
            raise InvalidRequest(
                f"{path.name} is an image projector, not a model",
                "pass it as --mmproj, beside the model that it belongs to",
            )
        embeds = header.embeds
        if embeds:
            # Past its trained context, a table of positions has no row and the library aborts.
            ctx = min(options.ctx or EMBEDDING_CTX, header.context or 512)
            options = structs.replace(options, ctx=ctx)
        self.plan, notices = fit(path, options, _reserved(options), compromise=load.compromise)
        for notice in notices:
            notify(notice)

        self.name = load.name
        self.trained_ctx = header.context or self.plan.ctx
        self._model = Model(path, self.plan, progress=lambda done: notify(Progress("load", done)))
        self.vocabulary = Vocabulary(self._model.pointer, header.template or "")
        self.embedder = Embedder(self._model, self.plan, self.vocabulary) if embeds else None
        self.projector = None
        if options.mmproj:
            from fireside.runtime.llama.vision import Projector

            self.projector = Projector(options.mmproj, self._model, _local(self.plan))
        self._draft_model = self._load_draft(Path(options.draft), notify) if options.draft else None
        self.scheduler = None if embeds else self._scheduler(load)

    def _scheduler(self, load: Load) -> Scheduler:
        options = load.options
        adapters = {
            name: self._model.load_adapter(file) for name, file in (options.lora or {}).items()
        }
        context = Context(self._model, self.plan, adapters)
        _warm_up(context)
        ram = machine.total_memory() // 10 if options.ram_cache is None else options.ram_cache * 1e9
        disk = None if options.disk_cache is None else int(options.disk_cache * 1e9)
        archive = None if disk == 0 else Archive(self._state_key(load), disk)
        cache = PrefixCache(context, int(ram), archive)
        return Scheduler(context, cache, self._drafters, self.vocabulary.banned)

    def _drafters(self, slot: int, seeded: bool) -> list[Drafter]:
        # A draft model's use follows the clock, and a seeded reply must not.
        if self._draft_model and not seeded:
            return [NgramDrafter(), self._draft_model.drafter(slot)]
        return [NgramDrafter()]

    def _load_draft(self, path: Path, notify: Callable[[Notice], None]) -> DraftModel | None:
        plan = structs.replace(_local(self.plan), pool=min(self.plan.ctx, DRAFT_CTX))
        model = Model(path, plan)
        theirs, ours = Vocabulary(model.pointer), self.vocabulary
        # Models of one family pad their vocabularies to different sizes.
        size = min(theirs.size, ours.size)
        differing = sum(theirs.piece(token) != ours.piece(token) for token in range(size))
        if differing + abs(theirs.size - ours.size) > size // 500:
            raise InvalidRequest(
                f"{path.name} cannot draft for {self.name}: their vocabularies differ "
                f"({theirs.size:,} and {ours.size:,} tokens, {differing:,} of them unlike)",
                "pass --draft a smaller model of the same family",
            )
        if model.recurrent or self._model.recurrent:
            model.close()
            notify(Notice("--draft is not used: a recurrent state cannot be rolled back", True))
            return None
        context = Context(model, plan)
        _warm_up(context)
        return DraftModel(context, size)

    def _state_key(self, load: Load) -> str:
        """A name for all that decides what a saved state holds, but for its tokens and adapter."""
        options = load.options
        roles = {"": load.path, "+": options.mmproj, **(options.lora or {})}
        stats = {role: (file, Path(file).stat()) for role, file in roles.items() if file}
        files = sorted((role, file, s.st_size, s.st_mtime_ns) for role, (file, s) in stats.items())
        kinds = sorted({name.rstrip("0123456789") for name in self.plan.devices})
        identity = (VERSION, ENGINE_VERSION, files, self.plan.kv_type, kinds)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]


def _reserved(options: LoadOptions) -> int:
    """The bytes to leave for a projector, adapters and a draft model."""
    extras = [options.mmproj, options.draft, *(options.lora or {}).values()]
    # As much again as their weights, for work space.
    size = 2 * sum(sum(read_header(Path(file)).tensors.values()) for file in extras if file)
    if options.draft:
        header = read_header(Path(options.draft))
        width = header.number(f"{header.architecture}.embedding_length")
        # A key and a value of 16-bit floats, which are seldom wider than the model.
        size += DRAFT_CTX * header.layers * width * 4
    return size


def _local(plan: Plan) -> Plan:
    """All on the first local GPU, if there is one: every hop to a worker costs time."""
    local = tuple(name for name in plan.devices if not name.startswith("RPC"))[:1]
    return structs.replace(
        plan, devices=local, split=(), gpu_layers=999 * len(local), cpu_experts=0
    )


def _warm_up(context: Context) -> None:
    """Bring the weights into memory now, so that the first step is not mistaken for a slow one."""
    context.decode([Feed(0, 0, [0], 1)])
    context.cut(0, 0)
