"""Tiny GGUF models that make the real engine say a chosen reply."""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType

from fireside.templates.rendering.template import CHATML

BOS, EOS = "<s>", "</s>"
CONTROL = re.compile(r"<[|｜][^\s<>]+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
USER_DEFINED = re.compile(r"</?(?:think|tool_call|tool_response)>")
BEST_LOGIT = 100.0
# When a grammar bans the scripted token, these logits steer the reply to an end.
FALLBACK_LOGITS = {EOS: 24.0, '"': 21.0, "}": 18.0, "]": 15.0, ",": 12.0, "7": 9.0}
HEAD_DIM = 64


def scripted_model(
    path,
    script,
    template=CHATML,
    *,
    second=None,
    margin=50.0,
    cues=None,
    context=4096,
    metadata=None,
    tags=None,
    add_bos=False,
):
    """Write a model whose next token depends only on the last one, and return its path.

    `script` is the reply, as a list of pieces of one token each, or as a text to be cut into
    words. It starts after any token that is not itself a piece, and is followed by `EOS`:

        ["<think>", "add", "</think>", "\\n\\n", "Seven"]

    A prompt that ends in a piece goes on from there, so a template that turns thinking off with
    `</think>\\n\\n` gets "Seven". A piece has one successor, so it may occur only once, except
    last, where it loops: `["<think>", "hm", "hm"]` thinks for ever. A piece may be `bytes` of
    length one. A dict gives several chains, each keyed by the piece it follows, "" for the start:

        {"": ["<think>", "hm", "hm"], "</think>": ["\\n\\n", "Seven"]}

    second:   {piece: its second-best successor}, taken when the best is banned. By default it is
              the piece after the next.
    margin:   the best successor's lead in logits. Near 0, sampling picks between the two.
    cues:     {text: reply}, said instead of the script when that text is anywhere in the prompt.
              `{"<tool_response>": ["Sunny"]}` ends a tool loop. It is read through attention,
              so it also shows whose cache a request saw.
    template: Jinja source, or None for a model without one. Its role markers become control tokens.
    tags:     the user-defined tokens; by default the think and call tags of template and script.
    metadata: more GGUF keys, such as {"general.sampling.temp": 0.6}.

    All other text is one token a byte.
    """
    chains = script if isinstance(script, dict) else {"": script}
    chains = {start: _pieces(chain) for start, chain in chains.items()}
    cues = {cue: _pieces(reply) for cue, reply in (cues or {}).items()}
    best = _successors([[start, *chain] for start, chain in chains.items()] + list(cues.values()))
    second = {piece: best.get(after, EOS) for piece, after in best.items()} | (second or {})
    pieces = [*best, *second, *second.values()]
    # SentencePiece reaches a long piece only by merging shorter ones.
    pieces += [start[:n] for start in chains if not _is_marker(start) for n in range(2, len(start))]
    text = " ".join([template or CHATML, *(piece for piece in pieces if isinstance(piece, str))])
    tags = USER_DEFINED.findall(text) if tags is None else tags
    vocabulary = _vocabulary(pieces, CONTROL.findall(text), [*tags, *cues])

    writer = GGUFWriter(path, "llama")
    _add_tensors(writer, list(vocabulary), best, second, margin, cues)
    _add_vocabulary(writer, vocabulary, add_bos)
    writer.add_context_length(context)
    if template is not None:
        writer.add_chat_template(template)
    adders = {str: writer.add_string, bool: writer.add_bool}
    adders |= {int: writer.add_int32, float: writer.add_float32}
    for key, value in (metadata or {}).items():
        adders[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _is_marker(text):
    return isinstance(text, bytes) or CONTROL.fullmatch(text) or USER_DEFINED.fullmatch(text)


def _pieces(reply):
    """Cut a text at markers and before spaces, joining words where a piece would repeat."""
    if not isinstance(reply, str):
        return list(reply)
    pieces = []
    for part in re.split(f"({CONTROL.pattern}|{USER_DEFINED.pattern})", reply):
        words = []
        for word in re.findall(r"\s*\S+\s*$|\s*\S+|\s+", part):
            if words and words[-1] in pieces + words[:-1]:
                words[-1] += word
            else:
                words.append(word)
        while len(words) > 1 and words[-1] in pieces + words[:-1]:
            words[-2:] = ["".join(words[-2:])]
        pieces += words
    if len(set(pieces)) < len(pieces):
        raise ValueError(f"a piece repeats in {pieces}: give the pieces as a list")
    return pieces


def _successors(chains):
    best = {}
    for chain in chains:
        for piece, after in pairwise(chain):
            if best.setdefault(piece, after) != after:
                raise ValueError(f"{piece!r} has two successors: join it to a neighbour")
    return {chain[-1]: EOS for chain in chains} | best


def _vocabulary(pieces, controls, tags):
    """Each token's type, in the order of their ids."""
    types = {"<unk>": TokenType.UNKNOWN, BOS: TokenType.CONTROL, EOS: TokenType.CONTROL}
    types |= {bytes([byte]): TokenType.BYTE for byte in range(256)}
    types |= dict.fromkeys(controls, TokenType.CONTROL)
    types |= dict.fromkeys(tags, TokenType.USER_DEFINED)
    for piece in [" ", *FALLBACK_LOGITS, *pieces]:
        if piece:
            types.setdefault(piece, TokenType.NORMAL)
    return types


def _add_vocabulary(writer, types, add_bos):
    def spelling(token):
        if isinstance(token, bytes):
            return f"<0x{token[0]:02X}>"
        return token.replace(" ", "▁") if types[token] == TokenType.NORMAL else token

    writer.add_tokenizer_model("llama")
    writer.add_token_list([spelling(token) for token in types])
    writer.add_token_scores([0.0] * len(types))
    writer.add_token_types(list(types.values()))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(add_bos)
    writer.add_add_space_prefix(False)


def _add_tensors(writer, tokens, best, second, margin, cues):
    """One dimension for each piece, and one attention head that looks for each cue."""
    ids = {token: id for id, token in enumerate(tokens)}
    states = {piece: n for n, piece in enumerate(dict.fromkeys(["", *best, *second, *cues]))}
    heads = max(1, len(cues))
    width = -(-(len(states) + len(cues)) // (HEAD_DIM * heads)) * HEAD_DIM * heads
    embeddings = np.zeros((len(tokens), width), np.float16)
    embeddings[range(len(tokens)), [states.get(token, 0) for token in tokens]] = 1
    output = np.zeros_like(embeddings)
    for piece, state in states.items():
        for token, logit in FALLBACK_LOGITS.items():
            output[ids[token], state] = logit
        output[ids[second.get(piece, EOS)], state] = BEST_LOGIT - margin
        output[ids[best.get(piece, best.get("", EOS))], state] = BEST_LOGIT

    query, key, value = np.zeros((3, HEAD_DIM * heads, width), np.float32)
    mix = np.zeros((width, HEAD_DIM * heads), np.float32)
    for n, (cue, reply) in enumerate(cues.items()):
        # A head's last dimension is the one that RoPE hardly turns.
        row, seen = HEAD_DIM * (n + 1) - 1, len(states) + n
        query[row, :] = key[row, states[cue]] = 16
        value[row, states[cue]] = mix[seen, row] = 1
        # The start state and the cue each give 0.7 of the best logit. So the cue's reply wins only
        # at the start of a reply, where both apply.
        output[ids[reply[0]], [0, states[cue], seen]] = 0.7 * BEST_LOGIT

    norm = np.full(width, width**-0.5, np.float32)
    tensors = {
        "token_embd": embeddings,
        "output_norm": norm,
        "output": output,
        "blk.0.attn_norm": norm,
        "blk.0.attn_q": query,
        "blk.0.attn_k": key,
        "blk.0.attn_v": value,
        "blk.0.attn_output": mix,
        "blk.0.ffn_norm": norm,
        "blk.0.ffn_gate": np.zeros((32, width), np.float32),
        "blk.0.ffn_up": np.zeros((32, width), np.float32),
        "blk.0.ffn_down": np.zeros((width, 32), np.float32),
    }
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.add_file_type(1)
    writer.add_block_count(1)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(32)
    writer.add_head_count(heads)
    writer.add_head_count_kv(heads)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_dimension_count(HEAD_DIM)
    writer.add_rope_freq_base(1e9)
    writer.add_layer_norm_rms_eps(1e-9)
