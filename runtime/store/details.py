"""What `list` and `show` say about a model."""

from contextlib import suppress

from msgspec import Struct, structs

from fireside.runtime.errors import FiresideError
from fireside.runtime.store.header import Header, read_header
from fireside.runtime.store.stored import StoredModel
from fireside.templates.prompt import Specials

TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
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


def summary(model: StoredModel) -> Summary:
    quant = model.quant
    if not quant:
        # One damaged file must not hide the rest of a list.
        with suppress(FiresideError):
            quant = read_header(model.path).quant
    vision, modified = model.projector is not None, int(model.modified)
    return Summary(model.name, model.size, quant, model.source, modified, str(model.path), vision)


def details(model: StoredModel) -> Details:
    from fireside.templates.environment import TemplateError
    from fireside.templates.render import ChatTemplate

    header = read_header(model.path, arrays=[TOKENS, TOKEN_TYPES])
    facts = Details(
        **structs.asdict(summary(model)),
        architecture=header.architecture,
        parameters=header.parameters,
        context=header.context,
        embeddings=header.embeds,
    )
    if facts.embeddings:
        return facts
    try:
        specials = _specials(header)
        texts = {header.template, header.tool_template}
        templates = {text: ChatTemplate(text, specials) for text in texts}
    except TemplateError as error:
        return structs.replace(facts, template_error=error.message)
    tools = "native" if templates[header.tool_template].native_tools else "generic"
    return structs.replace(facts, thinks=templates[header.template].thinks, tools=tools)


def _specials(header: Header) -> Specials:
    texts = dict(enumerate(map(str, header.arrays.get(TOKENS, []))))
    kinds = zip(texts.values(), header.arrays.get(TOKEN_TYPES, []), strict=False)
    return Specials(
        bos=texts.get(header.number("tokenizer.ggml.bos_token_id", -1), ""),
        eos=texts.get(header.number("tokenizer.ggml.eos_token_id", -1), ""),
        tokens=frozenset(text for text, kind in kinds if kind in (CONTROL, USER_DEFINED)),
    )
