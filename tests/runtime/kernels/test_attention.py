"""Attention against float64."""

import numpy as np
import pytest

from fireside.runtime.llama.graph import Graph, call

# Sequences, tokens, heads, KV heads, cells, and the sizes of a key and a value.
SHAPES = [
    (1, 1, 4, 4, 32, 64, 64),
    (1, 1, 8, 2, 1024, 128, 128),
    (3, 2, 9, 3, 768, 64, 64),
    (1, 7, 5, 5, 96, 80, 96),
    (1, 150, 2, 2, 256, 64, 32),
    (2, 45, 8, 1, 64, 256, 256),
    (1, 2, 130, 1, 64, 576, 512),
]


def reference_attention(q, k, v, mask, scale, sinks=None):
    """q is (sequence, head, token, size); k and v have cells for tokens; the mask has one head."""
    k, v = (x.astype(np.float64).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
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
        qkv = [graph.op("permute", graph.tensor(x.swapaxes(1, 2)), 0, 2, 1, 3) for x in (q, k, v)]
        if cell_lists is None:
            op = graph.op("flash_attn_ext", *qkv, graph.tensor(mask), scale, 0.0, 0.0)
        else:
            lists = graph.tensor(cell_lists)
            op = graph.op("flash_attn_ext_rows", *qkv, graph.tensor(mask), lists, scale, 0.0, 0.0)
        if sinks is not None:
            call("flash_attn_ext_add_sinks", op, graph.tensor(sinks))
        return graph.run(op, (len(q), q.shape[2], q.shape[1], v.shape[-1]))


def random_inputs(rng, shape):
    sequences, tokens, heads, kv_heads, cells, key, value = shape
    q = rng.normal(size=(sequences, heads, tokens, key)).astype(np.float32)
    k, v = (rng.normal(size=(sequences, kv_heads, cells, size)) for size in (key, value))
    # Each token sees a window with holes, whose cells have a small bias. A window may be empty.
    first, end = np.sort(rng.integers(0, cells + 1, (2, sequences, 1, tokens, 1)), axis=0)
    seen = (first <= np.arange(cells)) & (np.arange(cells) < end)
    seen &= rng.random(seen.shape) < 0.9
    mask = np.where(seen, rng.normal(size=seen.shape), -np.inf)
    return q, k.astype(np.float16), v.astype(np.float16), mask.astype(np.float16)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_float64_for_any_shape_on_any_number_of_threads(buffer_type, shape):
    rng = np.random.default_rng(1)
    for threads, scale in zip((1, 2, 3, 4), (0.1, 1.0, 0.02, 0.3), strict=True):
        inputs = random_inputs(rng, shape)
        sinks = rng.normal(0, 3, shape[2]).astype(np.float32) if threads > 2 else None
        actual = attend(*inputs, scale, threads, sinks)
        # ggml's own rounds the queries of a small step to 16 bits, and would fail this.
        np.testing.assert_allclose(actual, reference_attention(*inputs, scale, sinks), atol=1e-4)


@pytest.mark.parametrize("threads", [1, 4])
def test_sequences_that_share_a_cache_see_only_their_own_cells(buffer_type, threads):
    rng = np.random.default_rng(2)
    q, k, v, mask = random_inputs(rng, (3, 2, 6, 2, 512, 64, 64))
    lists = rng.permutation(3 * 512).reshape(3, 512).astype(np.int32)
    unseen = np.isinf(mask).all((1, 2))
    shared_k, shared_v = np.full((2, 1, 2, 3 * 512, 64), np.nan, np.float16)
    for cache, own in [(shared_k, k), (shared_v, v)]:
        cache[0][:, lists[~unseen]] = own.swapaxes(0, 1)[:, ~unseen]
    lists[unseen & (lists % 2 == 0)] = -1
    actual = attend(q, shared_k, shared_v, mask, 0.2, threads, cell_lists=lists)
    np.testing.assert_allclose(actual, reference_attention(q, k, v, mask, 0.2), atol=1e-4)


def test_a_token_that_sees_nothing_gets_zeros(buffer_type):
    q, k, v, mask = random_inputs(np.random.default_rng(3), SHAPES[1])
    assert not attend(q, k, v, np.full_like(mask, -np.inf), 1.0, 2).any()
