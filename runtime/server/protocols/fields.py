"""Sorts each field of a request, on every route: obeyed, harmless, rejected or warned about."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, structs

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import Bias, ChatRequest, Token
from fireside.runtime.core.settings import Sampling, merged
from fireside.runtime.server.http.body import EMPTY, Json, convert, reject_unsupported
from fireside.runtime.server.protocols.thinking import THINKING_FIELDS, apply_thinking_options

# Unsupported fields that would change the reply, each with its neutral value or values.
UNSUPPORTED: Json = {
    # OpenAI's
    "audio": None,
    "best_of": 1,
    "echo": False,
    "function_call": "none",
    "functions": None,
    "modalities": ["text"],
    "moderation": None,
    "n": 1,
    "response_format": {"type": "text"},
    "web_search_options": None,
    # Anthropic's
    "container": None,
    "mcp_servers": None,
    # llama-server's and Ollama's
    "adaptive_target": (-1, -0.01),
    "dynatemp_range": 0,
    "embd_normalize": 2,
    "grammar": None,
    "grammar_lazy": False,
    "grammar_triggers": None,
    "ignore_eos": False,
    "json_schema": None,
    "lora": None,
    "min_keep": (0, 1),
    "mirostat": 0,
    "n_cmpl": 1,
    "n_indent": 0,
    "n_probs": 0,
    "post_sampling_probs": False,
    "reasoning_budget_message": None,
    "reasoning_format": ("auto", "deepseek"),
    "return_tokens": False,
    "t_max_predict_ms": (-1, 0),
    "tfs_z": 1,
    "top_n_sigma": (-1, 0),
    "typical_p": 1,
    "xtc_probability": 0,
    # vLLM's
    "add_generation_prompt": True,
    "allowed_token_ids": None,
    "bad_words": None,
    "chat_template": None,
    "continue_final_message": False,
    "documents": None,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logits_processors": None,
    "logprob_token_ids": None,
    "min_tokens": 0,
    "mm_processor_kwargs": {},
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "repetition_detection": None,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "structural_tag": None,
    "structured_outputs": {},
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
    "watermarking": False,
}

# Fields that have no bearing on the answer.
HARMLESS = {
    # Accounts and tracing
    *("client_metadata", "inference_geo", "metadata", "request_id", "safety_identifier"),
    *("service_tier", "session_id", "store", "user"),
    # Caching, speed and streaming
    *("backend_sampling", "cache_control", "cache_prompt", "draft_model", "draft_num_predict"),
    *("id_slot", "n_cache_reuse", "prediction", "priority", "prompt_cache_key"),
    *("prompt_cache_options", "prompt_cache_retention", "return_progress", "speed"),
    *("sse_ping_interval", "stream_interval", "stream_options", "t_max_prompt_ms"),
    "timings_per_token",
    # Loading
    *("f16_kv", "keep_alive", "low_vram", "main_gpu", "num_batch", "num_ctx", "num_gpu"),
    *("num_thread", "numa", "ttl", "use_mlock", "use_mmap"),
    # How to cut a prompt that does not fit, which is refused instead
    *("context_management", "n_discard", "n_keep", "num_keep", "shift", "truncate"),
    "truncation_side",
    # Parameters of the unsupported features above
    *("adaptive_decay", "dynatemp_exponent", "early_stopping", "guided_decoding_backend"),
    *("mirostat_eta", "mirostat_tau", "spaces_between_special_tokens", "xtc_threshold"),
}

# A message's keys that clients send back from a reply, or that are about caching.
HARMLESS_MESSAGE_KEYS = {
    *("annotations", "cache_control", "id", "parsed", "phase", "provider_specific_fields"),
    *("status", "type"),
}

# Our samplers in their order, by llama-server's names, each with the settings that turn it off.
SAMPLERS = {
    "penalties": Sampling(repeat_penalty=1, presence_penalty=0, frequency_penalty=0),
    "dry": Sampling(dry_multiplier=0),
    "top_k": Sampling(top_k=0),
    "top_p": Sampling(top_p=1),
    "min_p": Sampling(min_p=0),
    "temperature": Sampling(temperature=1),
}
# These may be listed in `samplers` to no effect, since the fields that enable them are rejected.
INACTIVE_SAMPLERS = {"adaptive_p", "tfs_z", "top_n_sigma", "typ_p", "typical_p", "xtc"}

MAX_FIELDS_IN_WARNING = 30


class TokenOptions(Struct):
    """The sampling fields that every route reads, besides those of `Sampling`."""

    logit_bias: dict[Token, Bias] = {}
    stop_token_ids: Annotated[list[Token], Meta(max_length=1000)] = []
    samplers: Annotated[list[str], Meta(max_length=100)] = []
    # vLLM's name for `repeat_penalty`.
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None


def apply_chat_options(
    chat: ChatRequest, fields: Json, handled: Iterable[str], *, thinking_is_opt_in: bool = False
) -> ChatRequest:
    """Apply both the sampling and the thinking options in `fields`."""
    chat = apply_sampling_options(chat, fields, [*handled, *THINKING_FIELDS])
    return apply_thinking_options(chat, fields, opt_in=thinking_is_opt_in)


def apply_sampling_options(chat: ChatRequest, fields: Json, handled: Iterable[str]) -> ChatRequest:
    """Return `chat` with the sampling options in `fields`, and check the remaining fields.

    `handled` names the fields that the route itself reads.
    """
    options = convert(fields, TokenOptions)
    handled = [*handled, *Sampling.__struct_fields__, *TokenOptions.__struct_fields__]
    warnings = [*chat.warnings, *check_other_fields(fields, handled)]
    layers = [_sampling(fields), Sampling(repeat_penalty=options.repetition_penalty)]
    if "infill" in options.samplers:
        # Editors' plug-ins send this list, and its other entries make sense only with this one.
        warnings.append("`samplers` was ignored, since there is no `infill` sampler")
    elif options.samplers:
        layers = [*_disabling_layers(options.samplers), *layers]
    return structs.replace(
        chat,
        sampling=merged(*layers),
        logit_bias=options.logit_bias,
        stop_tokens=options.stop_token_ids,
        warnings=warnings,
    )


def check_other_fields(fields: Json, handled: Iterable[str]) -> list[str]:
    """Of the fields not in `handled`, reject unsupported ones and warn about unknown ones."""
    known = HARMLESS.union(handled)
    other = {name: value for name, value in fields.items() if name not in known}
    reject_unsupported(other, UNSUPPORTED)
    return _key_warnings([other], UNSUPPORTED, "fields")


def _key_warnings(objects: Iterable[Json], known: Iterable[str], what: str) -> list[str]:
    """A warning that names the keys of `objects` that hold something and are not `known`."""
    present = {name for each in objects for name, value in each.items() if value not in EMPTY}
    names = [f"`{name[:60]}`" for name in sorted(present.difference(known))]
    if len(names) > MAX_FIELDS_IN_WARNING:
        names[MAX_FIELDS_IN_WARNING:] = [f"and {len(names) - MAX_FIELDS_IN_WARNING:,} more"]
    return [f"these {what} were ignored: {', '.join(names)}"] if names else []


def message_key_warnings(messages: Iterable[Json], struct_type: type[Struct]) -> list[str]:
    return _key_warnings(
        messages, [*struct_type.__struct_fields__, *HARMLESS_MESSAGE_KEYS], "keys of messages"
    )


def _disabling_layers(samplers: list[str]) -> list[Sampling]:
    """The settings that turn off every sampler that is not listed."""
    active = [name for name in samplers if name not in INACTIVE_SAMPLERS]
    if active != [name for name in SAMPLERS if name in active]:
        raise InvalidRequest(
            "`samplers` has an order or a sampler that is not supported",
            f"list any of these, in this order: {', '.join(SAMPLERS)}",
        )
    return [off for name, off in SAMPLERS.items() if name not in active]


def _sampling(fields: Json) -> Sampling:
    values = {name: fields.get(name) for name in Sampling.__struct_fields__}
    # For other servers' clients, -1 means a random seed, and no limit on top_k.
    for name, replacement in [("seed", None), ("top_k", 0)]:
        if values[name] in (-1, "-1"):
            values[name] = replacement
    # llama-server treats a base below 1 as its default, so its clients send 0.
    if isinstance(base := values["dry_base"], int | float) and base < 1:
        values["dry_base"] = None
    return convert(values, Sampling)
