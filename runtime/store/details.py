"""What `list` and `show` say about a model."""

from contextlib import suppress

from msgspec import Struct, structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.header import Header, read_header
from fireside.runtime.store.manifest import Manifest
from fireside.runtime.store.stored import StoredModel
from fireside.templates.prompt import SpecialTokens

TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
# GGUF's types of special token.
CONTROL, USER_DEFINED = 3, 4


class Summary(Struct):
    name: str
    size: int
    quant: str
    source: str
    modified: int
    path: str
    vision: bool


class Details(Summary):
    architecture: str
    parameters: int
    context: int
    embeddings: bool
    thinks: bool = False
    # "native", "generic", or None for a model that cannot chat.
    tools: str | None = None
    template_error: str | None = None
    reranks: bool = False
    # Whether it has a draft head, in its own file or in `head_path`.
    draft_head: bool = False
    head_path: str | None = None


def summary(model: StoredModel) -> Summary:
    quant = model.quant
    if not quant:
        # One damaged file must not hide the rest of a list.
        with suppress(FiresideError):
            quant = read_header(model.path).quant
    vision, modified = model.projector is not None, int(model.modified)
    return Summary(model.name, model.size, quant, model.source, modified, str(model.path), vision)


def details(model: StoredModel, header: Header | None = None) -> Details:
    """Describe a stored model. A `header` that was read already must hold its vocabulary."""
    header = header or read_header(model.path, arrays=[TOKENS, TOKEN_TYPES])
    return _details(summary(model), header, str(model.head or ""))


def planned_details(planned: Manifest, header: Header) -> Details:
    """Describe the model that a pull would store. Its paths are those in the repository."""
    size, vision = sum(file.size for file in planned.all_files), planned.projector is not None
    info = Summary(planned.name, size, planned.quant, "hub", 0, planned.repo, vision)
    return _details(info, header, planned.head.path if planned.head else "")


def _details(base: Summary, header: Header, head: str) -> Details:
    from fireside.templates.errors import TemplateError
    from fireside.templates.rendering.template import ChatTemplate

    info = Details(
        **structs.asdict(base),
        architecture=header.architecture,
        parameters=header.num_parameters,
        context=header.context_length,
        embeddings=header.embeds,
        draft_head=bool(header.head_kind or head),
        head_path=head if head and not header.head_kind else None,
        reranks=header.reranks,
    )
    if info.embeddings:
        return info
    try:
        specials = _specials(header)
        texts = {header.template, header.tool_template}
        templates = {text: ChatTemplate(text, specials) for text in texts}
    except TemplateError as error:
        return structs.replace(info, template_error=error.message)
    tools = "native" if templates[header.tool_template].native_tools else "generic"
    return structs.replace(info, thinks=templates[header.template].thinks, tools=tools)


def _specials(header: Header) -> SpecialTokens:
    texts, token_types = header.arrays.get(TOKENS, []), header.arrays.get(TOKEN_TYPES, [])

    def text_of(role: str) -> str:
        token = header.get_int(f"tokenizer.ggml.{role}_token_id", -1)
        return str(texts[token]) if 0 <= token < len(texts) else ""

    pairs = zip(texts, token_types, strict=False)
    special = frozenset(str(text) for text, kind in pairs if kind in (CONTROL, USER_DEFINED))
    return SpecialTokens(bos=text_of("bos"), eos=text_of("eos"), tokens=special)
