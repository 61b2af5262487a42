"""Turns tokenizer.json into GGUF keys, where the engine would cut text in just the same way."""

from typing import Any

from gguf import TokenType

from fireside.runtime.store.convert.source import Original, expect, require

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each pre-tokenizer, with whether a word in the vocabulary skips BPE merges.
SPLITTERS = {
    (("digits", "words"), False): "smollm",
    (("words",), False): "gpt-2",
    ((LLAMA3_WORDS, "bytes"), True): "llama-bpe",
}


def byte_pairs(source: Original, size: int, config_bos_id: int | None) -> dict[str, Any]:
    tokenizer, settings = _read(source)
    model = tokenizer["model"]
    require(model["type"] == "BPE", f"its tokenizer is {model['type']}, not BPE")
    extras = ["byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"]
    plain = not tokenizer.get("normalizer") and not any(map(model.get, extras))
    require(plain, "its tokenizer is not plain byte-level BPE")
    steps = tuple(map(_split_step, _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    splitter = SPLITTERS.get((steps, bool(model.get("ignore_merges"))))
    require(splitter, "its tokenizer splits words in a way that the engine has no match for")

    tokens, types = _tokens(tokenizer, size)
    before, after = _wrapping(tokenizer)
    stated = [settings.get("eos_token"), *_generation_ends(source, tokens)]
    ends: list[str] = list(dict.fromkeys(_content(token) for token in stated if token))
    require(1 <= len(ends) <= 3, f"it has {len(ends)} tokens that end a reply")
    require(after in ([], ends[:1]), "its tokenizer appends unusual tokens to a text")
    start = before[0] if before else _content(settings.get("bos_token"))
    if not start and config_bos_id is not None:
        start = tokens[config_bos_id]
    named = dict(zip(["eos", "eot", "eom"], ends, strict=False)) | {"bos": start or ends[0]}
    keys = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens,
        "token_type": types,
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
        "add_bos_token": bool(before),
        "add_eos_token": bool(after),
        **{f"{role}_token_id": tokens.index(text) for role, text in named.items()},
    }
    return _prefixed(keys) | _template(source, settings)


def word_pieces(source: Original, size: int, segments: int) -> dict[str, Any]:
    tokenizer, _ = _read(source)
    model, normalizer = tokenizer["model"], tokenizer["normalizer"]
    expect(model, type="WordPiece", continuing_subword_prefix="##")
    expect(normalizer, type="BertNormalizer", clean_text=True, handle_chinese_chars=True)
    expect(tokenizer["pre_tokenizer"], type="BertPreTokenizer")
    tokens, types = _tokens(tokenizer, size)
    (first,), (last,) = _wrapping(tokenizer)
    strip = normalizer["strip_accents"]
    # "seperator" is the engine's spelling.
    named = {"bos": first, "seperator": last, "unknown": model["unk_token"]}
    keys = {
        "model": "bert",
        # The engine marks the pieces that start a word, and WordPiece those that do not.
        "tokens": [
            text if kind != TokenType.NORMAL else text[2:] if text[:2] == "##" else f"▁{text}"
            for text, kind in zip(tokens, types, strict=True)
        ],
        "token_type": types,
        "token_type_count": segments,
        "normalizer.lowercase": normalizer["lowercase"],
        "normalizer.strip_accents": normalizer["lowercase"] if strip is None else strip,
        **{f"{role}_token_id": tokens.index(text) for role, text in named.items()},
    }
    return _prefixed(keys)


def _read(source: Original) -> tuple[dict[str, Any], dict[str, Any]]:
    tokenizer = source.json("tokenizer.json")
    require(tokenizer, "it has no tokenizer.json")
    return tokenizer, source.json("tokenizer_config.json")


def _tokens(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """A text and a type for each of the embedding table's `size` rows."""
    known = {n: (text, TokenType.NORMAL) for text, n in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        expect(added, lstrip=False, rstrip=False, single_word=False)
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    require(max(known) < size <= 2 * len(known), "its tokenizer and weights differ in vocabulary")
    rows = [known.get(n) or (f"[PAD{n}]", TokenType.UNUSED) for n in range(size)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return stage.get(key, [stage]) if stage else []


def _split_step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Split", "behavior": "Isolated", "invert": False}:
            return str(step["pattern"].get("Regex"))
    return "unknown"


def _wrapping(tokenizer: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The tokens that the tokenizer puts before and after a text."""
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "BertProcessing":
            return [step["cls"][0]], [step["sep"][0]]
        if step["type"] == "TemplateProcessing":
            names = [part.get("SpecialToken", {}).get("id") for part in step["single"]]
            at = names.index(None)
            require(at <= 1, "its tokenizer puts several tokens before a text")
            return names[:at], names[at + 1 :]
        expect(step, type="ByteLevel")
    return [], []


def _generation_ends(source: Original, tokens: list[str]) -> list[str]:
    ends = source.json("generation_config.json").get("eos_token_id") or []
    return [tokens[n] for n in (ends if isinstance(ends, list) else [ends])]


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _template(source: Original, settings: dict[str, Any]) -> dict[str, str]:
    template = (
        source.text("chat_template.jinja")
        or source.json("chat_template.json").get("chat_template")
        or settings.get("chat_template")
    )
    named = template if isinstance(template, list) else [{"name": "default", "template": template}]
    return {
        f"tokenizer.chat_template.{each['name']}".removesuffix(".default"): each["template"]
        for each in named
        if each["template"]
    }


def _prefixed(keys: dict[str, Any]) -> dict[str, Any]:
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
