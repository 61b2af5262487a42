"""Turns tokenizer.json into GGUF keys, if llama.cpp would tokenize in exactly the same way."""

from typing import Any

from gguf import TokenType

from fireside.runtime.store.convert.source import Checkpoint, expect, require

LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each pre-tokenizer, with whether a word in the vocabulary skips BPE merges.
PRE_TOKENIZERS = {
    (("digits", "words"), False): "smollm",
    # For Granite, llama.cpp's converter names `refact`, which splits whitespace before a digit
    # differently from tokenizer.json. This follows tokenizer.json.
    (("words",), False): "gpt-2",
    ((LLAMA3_REGEX, "bytes"), True): "llama-bpe",
}


def bpe_metadata(source: Checkpoint, vocab_size: int, config_bos_id: int | None) -> dict[str, Any]:
    tokenizer, settings = _read(source)
    model = tokenizer["model"]
    require(model["type"] == "BPE", f"its tokenizer is {model['type']}, not BPE")
    extras = ["byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"]
    plain = not tokenizer.get("normalizer") and not any(map(model.get, extras))
    require(plain, "its tokenizer is not plain byte-level BPE")
    steps = tuple(map(_split_step, _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    pre_tokenizer = PRE_TOKENIZERS.get((steps, bool(model.get("ignore_merges"))))
    require(pre_tokenizer, "its tokenizer splits words in a way that the engine has no match for")

    tokens, types = _tokens(tokenizer, vocab_size)
    before, after = _special_prefix_and_suffix(tokenizer)
    declared = [settings.get("eos_token"), *_generation_eos_tokens(source, tokens)]
    eos_tokens: list[str] = list(dict.fromkeys(_content(token) for token in declared if token))
    require(1 <= len(eos_tokens) <= 3, f"it has {len(eos_tokens)} tokens that end a reply")
    require(after in ([], eos_tokens[:1]), "its tokenizer appends unusual tokens to a text")
    bos_token = before[0] if before else _content(settings.get("bos_token"))
    if not bos_token and config_bos_id is not None:
        bos_token = tokens[config_bos_id]
    special_tokens = dict(zip(["eos", "eot", "eom"], eos_tokens, strict=False))
    special_tokens["bos"] = bos_token or eos_tokens[0]
    keys = {
        "model": "gpt2",
        "pre": pre_tokenizer,
        "tokens": tokens,
        "token_type": types,
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
        "add_bos_token": bool(before),
        "add_eos_token": bool(after),
        **{f"{role}_token_id": tokens.index(text) for role, text in special_tokens.items()},
    }
    return _with_key_prefix(keys) | _template(source, settings)


def wordpiece_metadata(source: Checkpoint, vocab_size: int, num_token_types: int) -> dict[str, Any]:
    tokenizer, _ = _read(source)
    model, normalizer = tokenizer["model"], tokenizer["normalizer"]
    expect(model, type="WordPiece", continuing_subword_prefix="##")
    expect(normalizer, type="BertNormalizer", clean_text=True, handle_chinese_chars=True)
    expect(tokenizer["pre_tokenizer"], type="BertPreTokenizer")
    tokens, types = _tokens(tokenizer, vocab_size)
    (first,), (last,) = _special_prefix_and_suffix(tokenizer)
    strip = normalizer["strip_accents"]
    # "seperator" is llama.cpp's spelling.
    special_tokens = {"bos": first, "seperator": last, "unknown": model["unk_token"]}
    keys = {
        "model": "bert",
        "tokens": list(map(_mark_word_start, tokens, types)),
        "token_type": types,
        "token_type_count": num_token_types,
        "normalizer.lowercase": normalizer["lowercase"],
        "normalizer.strip_accents": normalizer["lowercase"] if strip is None else strip,
        **{f"{role}_token_id": tokens.index(text) for role, text in special_tokens.items()},
    }
    return _with_key_prefix(keys)


def _mark_word_start(text: str, token_type: int) -> str:
    """Respell a piece. WordPiece marks the continuations of words, and llama.cpp their starts."""
    if token_type != TokenType.NORMAL:
        return text
    return text.removeprefix("##") if text.startswith("##") else f"▁{text}"


def _read(source: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    tokenizer = source.json("tokenizer.json")
    require(tokenizer, "it has no tokenizer.json")
    return tokenizer, source.json("tokenizer_config.json")


def _tokens(tokenizer: dict[str, Any], vocab_size: int) -> tuple[list[str], list[int]]:
    """Return a text and a type for each row of the embedding table."""
    known = {n: (text, TokenType.NORMAL) for text, n in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        expect(added, lstrip=False, rstrip=False, single_word=False)
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    require(
        max(known) < vocab_size <= 2 * len(known), "its tokenizer and weights differ in vocabulary"
    )
    rows = [known.get(n) or (f"[PAD{n}]", TokenType.UNUSED) for n in range(vocab_size)]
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


def _special_prefix_and_suffix(tokenizer: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the tokens that the tokenizer puts before and after a text."""
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "BertProcessing":
            return [step["cls"][0]], [step["sep"][0]]
        if step["type"] == "TemplateProcessing":
            names = [part.get("SpecialToken", {}).get("id") for part in step["single"]]
            text_index = names.index(None)
            require(text_index <= 1, "its tokenizer puts several tokens before a text")
            return names[:text_index], names[text_index + 1 :]
        expect(step, type="ByteLevel")
    return [], []


def _generation_eos_tokens(source: Checkpoint, tokens: list[str]) -> list[str]:
    eos_tokens = source.json("generation_config.json").get("eos_token_id") or []
    return [tokens[n] for n in (eos_tokens if isinstance(eos_tokens, list) else [eos_tokens])]


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _template(source: Checkpoint, settings: dict[str, Any]) -> dict[str, str]:
    template = (
        source.text("chat_template.jinja")
        or source.json("chat_template.json").get("chat_template")
        or settings.get("chat_template")
    )
    if not isinstance(template, list):
        template = [{"name": "default", "template": template}]
    return {
        f"tokenizer.chat_template.{each['name']}".removesuffix(".default"): each["template"]
        for each in template
        if each["template"]
    }


def _with_key_prefix(keys: dict[str, Any]) -> dict[str, Any]:
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
