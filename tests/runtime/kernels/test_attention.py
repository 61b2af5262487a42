"""Attention against float64."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from fireside.runtime.ipc.plan import MAX_DRAFT_ROWS
from fireside.runtime.llama.graph import Graph, call

Q8_0 = GGMLQuantizationType.Q8_0

# Sequences, tokens, heads, KV heads, cells, and the sizes of a key and a value.
SHAPES = [
    (1, 1, 4, 4, 32, 64, 64),
    (1, 1, 8, 2, 1024, 128, 128),
    (3, 2, 9, 3, 768, 64, 64),
    (1, 7, 5, 5, 91, 160, 96),
    (1, 150, 2, 2, 256, 64, 32),
    (1, 300, 8, 2, 333, 128, 128),
    (2, 45, 8, 1, 64, 256, 256),
    (1, 2, 130, 1, 64, 576, 512),
]


@pytest.fixture(params=["f16", "q8_0"])
def to_cache(request):
    """Round keys or values as this type of cache stores them."""
    if request.param == "f16":
        return lambda x: x.astype(np.float16)
    return lambda x: quants.quantize(x.astype(np.float32), Q8_0)


def values_of(cache):
    return quants.dequantize(cache, Q8_0) if cache.dtype == np.uint8 else cache


def reference_attention(q, k, v, mask, scale, sinks=None):
    """q is (sequence, head, token, size); k and v have cells for tokens; the mask has one head."""
    k, v = (values_of(x).astype(np.float64).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * scale + mask
    top = np.maximum(scores.max(-1, keepdims=True), -1e4)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += np.exp(np.minimum(sinks[:, None, None] - top, 700))
    return (weights @ v / np.maximum(total, 1e-300)).swapaxes(1, 2)


def attend(q, k, v, mask, scale, threads, sinks=None, cell_lists=None):
    with Graph(threads) as graph:
        # As in a model, the heads of a token or a cell lie together.
        qkv = [
            graph.tensor(x.swapaxes(1, 2), int(Q8_0) if x.dtype == np.uint8 else None)
            for x in (q, k, v)
        ]
        inputs = [graph.op("permute", tensor, 0, 2, 1, 3) for tensor in qkv]
        inputs.append(0 if mask is None else graph.tensor(mask))
        if cell_lists is None:
            op = graph.op("flash_attn_ext", *inputs, scale, 0.0, 0.0)
        else:
            op = graph.op("flash_attn_ext_rows", *inputs, graph.tensor(cell_lists), scale, 0.0, 0.0)
        if sinks is not None:
            call("flash_attn_ext_add_sinks", op, graph.tensor(sinks))
        return graph.run(op, (len(q), q.shape[2], q.shape[1], values_of(v).shape[-1]))


def random_inputs(rng, shape, to_cache):
    sequences, tokens, heads, kv_heads, cells, key, value = shape
    q = rng.normal(size=(sequences, heads, tokens, key)).astype(np.float32)
    k, v = (rng.normal(size=(sequences, kv_heads, cells, size)) for size in (key, value))
    # Each token sees a window with holes, whose cells have a small bias. A window may be empty.
    first, end = np.sort(rng.integers(0, cells + 1, (2, sequences, 1, tokens, 1)), axis=0)
    seen = (first <= np.arange(cells)) & (np.arange(cells) < end)
    seen &= rng.random(seen.shape) < 0.9
    mask = np.where(seen, rng.normal(size=seen.shape), -np.inf)
    return q, to_cache(k), to_cache(v), mask.astype(np.float16)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_float64_on_any_number_of_threads(buffer_type, to_cache, shape):
    rng = np.random.default_rng(1)
    for threads, scale in zip((1, 2, 3, 4), (0.1, 1.0, 0.02, 0.3), strict=True):
        inputs = random_inputs(rng, shape, to_cache)
        sinks = rng.normal(0, 3, shape[2]).astype(np.float32) if threads > 2 else None
        actual = attend(*inputs, scale, threads, sinks)
        # ggml's own rounds the queries of a small step to 16 bits, and would fail this.
        np.testing.assert_allclose(actual, reference_attention(*inputs, scale, sinks), atol=1e-4)


@pytest.mark.parametrize("threads", [1, 4])
def test_sequences_that_share_a_cache_see_only_their_own_cells(buffer_type, to_cache, threads):
    rng = np.random.default_rng(2)
    q, k, v, mask = random_inputs(rng, (3, 2, 6, 2, 512, 64, 64), to_cache)
    lists = rng.permutation(3 * 512).reshape(3, 512).astype(np.int32)
    unseen = np.isinf(mask).all((1, 2))
    # In either type of cache, these bits are NaNs.
    shared_k, shared_v = np.full((2, 1, 2, 3 * 512, k[0, 0, 0].nbytes), 255, np.uint8).view(k.dtype)
    for cache, own in [(shared_k, k), (shared_v, v)]:
        cache[0][:, lists[~unseen]] = own.swapaxes(0, 1)[:, ~unseen]
    lists[unseen & (lists % 2 == 0)] = -1
    actual = attend(q, shared_k, shared_v, mask, 0.2, threads, cell_lists=lists)
    np.testing.assert_allclose(actual, reference_attention(q, k, v, mask, 0.2), atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 3, 77])
def test_a_prompt_sees_its_past_and_an_image_sees_all_of_itself(buffer_type, to_cache, tokens):
    q, k, v, _ = random_inputs(np.random.default_rng(4), (1, tokens, 4, 2, 205, 64, 64), to_cache)
    causal = np.triu(np.full((tokens, 205), -np.inf, np.float16), 206 - tokens)
    for mask, bias in [(causal, causal), (None, 0)]:
        actual = attend(q, k, v, mask, 0.2, 2)
        np.testing.assert_allclose(actual, reference_attention(q, k, v, bias, 0.2), atol=1e-4)


@pytest.mark.parametrize("kv_heads", [1, 6])
def test_a_draft_changes_no_bit_of_a_tokens_result(buffer_type, to_cache, kv_heads):
    tokens, cells = 1 + MAX_DRAFT_ROWS, 4608 + 16
    shape = 1, tokens, 6, kv_heads, cells, 128, 128
    q, k, v, _ = random_inputs(np.random.default_rng(5), shape, to_cache)
    mask = np.triu(np.full((tokens, cells), -np.inf, np.float16), cells - tokens + 1)
    together = attend(q, k, v, mask, 0.2, 2)
    for token, threads in [(0, 1), (21, 3), (tokens - 1, 2)]:
        own, seen = slice(token, token + 1), slice(cells - tokens + token + 1)
        alone = attend(q[:, :, own], k[:, :, seen], v[:, :, seen], mask[own, seen], 0.2, threads)
        assert np.array_equal(alone, together[:, own])


def test_a_token_that_sees_nothing_gets_zeros(buffer_type, to_cache):
    q, k, v, mask = random_inputs(np.random.default_rng(3), SHAPES[1], to_cache)
    assert not attend(q, k, v, np.full_like(mask, -np.inf), 1.0, 2).any()
