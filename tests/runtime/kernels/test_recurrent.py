"""The parts of a hybrid's recurrent layer against float64, in graphs built as llama.cpp does."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from fireside.runtime.llama.graph import Graph

NUM_CELLS, FLOAT_BYTES = 5, 4


def reference_net(q, k, v, gate, beta, states):
    """Inputs are (sequence, token, head, size). Returns the outputs, and the states by token."""
    q, k = (np.tile(x, (v.shape[2] // x.shape[2], 1)).astype(np.float64) for x in (q, k))
    outputs, history = [], []
    for t in range(v.shape[1]):
        states = states * np.exp(gate[:, t, :, :, None].astype(np.float64))
        delta = beta[:, t] * (v[:, t] - np.einsum("shij,shj->shi", states, k[:, t]))
        states = states + delta[..., None] * k[:, t, :, None]
        outputs.append(np.einsum("shij,shj->shi", states, q[:, t]) / np.sqrt(v.shape[-1]))
        history.append(states)
    return np.stack(outputs, 1), history


def net_inputs(rng, sequences, tokens, heads, size):
    q, k = rng.normal(size=(2, sequences, tokens, heads // 2, size))
    v = rng.normal(size=(sequences, tokens, heads, size))
    gate, beta = rng.random((2, sequences, tokens, heads, 1))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    return [x.astype(np.float32) for x in (q, k, v, -gate, beta)]


@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (3, 16), (70, 48), (2, 256)])
def test_the_net_matches_float64(buffer_type, tokens, size):
    rng = np.random.default_rng(0)
    for threads in (1, 3):
        inputs = net_inputs(rng, 2, tokens, 4, size)
        states = rng.normal(size=(2, 4, size, size)).astype(np.float32)
        outputs, history = reference_net(*inputs, states)
        expected = np.append(outputs, history[-1])
        with Graph(threads) as graph:
            net = graph.op("gated_delta_net", *map(graph.tensor, [*inputs, states]), 1)
            np.testing.assert_allclose(graph.run(net, expected.shape), expected, atol=1e-5)


class Step(NamedTuple):
    # The row of the cache that each sequence starts from: snapshot * NUM_CELLS + cell.
    rows: list[int]
    # The sequences end in the cells from this one on.
    first_cell: int
    tokens: int
    snapshots: int


STEPS = {
    "in place": Step([1, 2, 3], 1, 1, 1),
    "swapped": Step([2, 1, 3], 1, 2, 1),
    "forked from a state that is then overwritten": Step([0, 0, 0], 0, 1, 1),
    "moved in": Step([4, 0], 1, 5, 1),
    "with drafts": Step([2, 3], 2, 3, 3),
    "after rollbacks": Step([2 * NUM_CELLS + 2, NUM_CELLS + 3, NUM_CELLS], 2, 3, 3),
    "shorter than the snapshots": Step([NUM_CELLS], 0, 2, 4),
    "too long to roll back": Step([2 * NUM_CELLS + 1, 2], 1, 9, 3),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("threads", [1, 4])
def test_the_net_updates_its_states_in_the_cache(buffer_type, step, threads):
    rng, heads, size = np.random.default_rng(1), 4, 32
    sequences, width = len(step.rows), heads * size * size
    inputs = net_inputs(rng, sequences, step.tokens, heads, size)
    before = rng.normal(size=(step.snapshots, NUM_CELLS, heads, size, size)).astype(np.float32)
    outputs, history = reference_net(*inputs, np.concatenate(before)[step.rows])
    # ggml's own copy would also write the snapshots of a step that cannot be rolled back.
    expected, num_kept = before.copy(), step.tokens if step.tokens <= step.snapshots else 1
    expected[:num_kept, step.first_cell : step.first_cell + sequences] = history[::-1][:num_kept]

    with Graph(threads) as graph:
        cache, row_bytes = graph.tensor(before.reshape(-1, width)), width * FLOAT_BYTES
        gathered = graph.op("get_rows", cache, graph.tensor(np.array(step.rows, np.int32)))
        states = graph.op("reshape_4d", gathered, size, size, heads, sequences)
        net = graph.op("gated_delta_net", *map(graph.tensor, inputs), states, step.snapshots)
        shape = width, sequences, min(step.tokens, step.snapshots), row_bytes
        new = graph.op("view_3d", net, *shape, sequences * row_bytes, outputs.size * FLOAT_BYTES)
        cells = graph.op(
            "view_3d", cache, *shape, NUM_CELLS * row_bytes, step.first_cell * row_bytes
        )
        graph.run(graph.op("cpy", new, cells), [0])
        np.testing.assert_allclose(graph.read(net, outputs.shape), outputs, atol=1e-5)
        np.testing.assert_allclose(graph.read(cache, before.shape), expected, atol=1e-5)


def test_the_nets_queries_and_keys_are_normalized(buffer_type):
    x = np.random.default_rng(4).normal(0, 0.1, (2, 5, 7, 48)).astype(np.float32)
    heads = x[:, :, 2:5].astype(np.float64)
    with Graph(4) as graph:
        view = graph.op(
            "view_4d", graph.tensor(x), 48, 3, 5, 2, *x.strides[2::-1], 2 * x.strides[2]
        )
        actual = graph.run(graph.op("rms_norm", view, 0.01), heads.shape)
    expected = heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + 0.01)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(("tokens", "channels"), [(1, 64), (2, 320), (37, 192)])
def test_the_convolution_matches_float64(buffer_type, tokens, channels):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(3, channels, 3 + tokens)).astype(np.float32)
    taps = rng.normal(size=(channels, 4)).astype(np.float32)
    expected = np.einsum("sctk,ck->stc", sliding_window_view(x, 4, 2), taps.astype(np.float64))
    for threads in (1, 2, 4):
        with Graph(threads) as graph:
            values = graph.op("transpose", graph.tensor(x[..., 3:].swapaxes(1, 2)))
            joined = graph.op("concat", graph.tensor(x[..., :3]), values, 0)
            convolution = graph.op("ssm_conv", joined, graph.tensor(taps))
            np.testing.assert_allclose(graph.run(convolution, expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize(("tokens", "snapshots"), [(1, 1), (6, 1), (2, 4), (7, 3)])
def test_the_convolutions_last_windows_are_saved_in_the_cache(buffer_type, tokens, snapshots):
    rng, sequences, channels = np.random.default_rng(3), 2, 10
    x = rng.normal(size=(sequences, channels, 3 + tokens)).astype(np.float32)
    before = rng.normal(size=(snapshots, NUM_CELLS, channels, 3)).astype(np.float32)
    expected, count = before.copy(), min(tokens, snapshots)
    for back in range(count):
        expected[back, 1 : 1 + sequences] = x[..., tokens - back : tokens - back + 3]

    with Graph(3) as graph:
        source, cache = graph.tensor(x), graph.tensor(before)
        snapshot_bytes, cell_bytes, window_bytes, _ = before.strides
        strides, first = x.strides[1::-1], (tokens + 1 - count) * FLOAT_BYTES
        if snapshots == 1:
            window = graph.op("view_3d", source, 3, channels, sequences, *strides, first)
            cells = graph.op("view_2d", cache, 3 * channels, sequences, cell_bytes, cell_bytes)
            store = graph.op("cpy", window, cells)
        else:
            shape = 3, count, channels, sequences
            windows = graph.op("view_4d", source, *shape, FLOAT_BYTES, *strides, first)
            shape, strides = (3, snapshots, *shape[2:]), (snapshot_bytes, window_bytes, cell_bytes)
            cells = graph.op("view_4d", cache, *shape, *strides, cell_bytes)
            order = graph.tensor(np.arange(count, dtype=np.int32)[::-1])
            store = graph.op("set_rows", cells, windows, order)
        graph.run(store, [0])
        assert np.array_equal(graph.read(cache, before.shape), expected)
