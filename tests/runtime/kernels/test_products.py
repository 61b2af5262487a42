"""Every quant's products, against float64 on weights that the gguf package dequantises."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

from fireside.runtime.llama.graph import Graph, call
from fireside.runtime.llama.kernels import QUANTS

# Where a block keeps its 16-bit floats, if not at its start alone. MXFP4 has a bare exponent.
FLOATS = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": []}
# Zeros, the least subnormal and normal numbers, and the largest.
EXTREME_HALVES = [0.0, -0.0, 6e-8, -6.1e-5, 65504, -65504]
EXTREME_EXPONENTS = [0, 1, 2, 64, 150]

each_quant = pytest.mark.parametrize("quant", QUANTS)


class Matrix:
    """Random bytes, so that every bit of a block counts, with scales that are finite."""

    def __init__(self, chance, quant, rows, blocks, extreme=False, fill=None):
        self.type = GGMLQuantizationType[quant]
        self.block, size = GGML_QUANT_SIZES[self.type]
        shape = (*rows, blocks)
        data = chance.integers(0, 256, (*shape, size), np.uint8)
        if fill is not None:
            data[:] = np.resize(np.array(fill, np.uint8), rows)[..., None, None]
        for at in FLOATS.get(quant, [0]):
            scales = chance.choice(EXTREME_HALVES, shape) if extreme else chance.normal(size=shape)
            data[..., at : at + 2] = scales.astype(np.float16)[..., None].view(np.uint8)
        if quant == "MXFP4":
            data[..., 0] = chance.choice(EXTREME_EXPONENTS if extreme else range(124, 130), shape)
        self.data = data.reshape(*rows, -1)
        self.values = dequantize(self.data, self.type).astype(np.float64)
        self.width = self.values.shape[-1]

    def tensor(self, graph, packing):
        return graph.tensor(self.data, int(self.type), packing)

    def times(self, x, packing, threads=1):
        with Graph(threads) as graph:
            product = graph.op("mul_mat", self.tensor(graph, packing), graph.tensor(x))
            return graph.run(product, (*x.shape[:-1], len(self.values)))

    def exact_input(self, chance, *rows):
        """Activations that rounding to bytes leaves as they are, so any error is the kernel's."""
        shape = (*rows, self.width // self.block)
        whole = chance.integers(-127, 128, (*shape, self.block))
        np.put_along_axis(whole, chance.integers(0, self.block, (*shape, 1)), -127, -1)
        scales = chance.uniform(0.001, 0.1, (*shape, 1))
        return (whole * scales).reshape(*rows, -1).astype(np.float32)


def assert_product(found, weights, x):
    """To within what float32 loses in sums of this size. Subnormal scales count as zero."""
    expected, size = x @ weights.T, np.abs(x) @ np.abs(weights.T)
    np.testing.assert_array_less(np.abs(found - expected), 2e-6 * size + 1e-23)


@each_quant
def test_any_shape_on_any_number_of_threads(packing, quant):
    chance = np.random.default_rng(1)
    shapes = [(1, 1, 1), (16, 1, 2), (15, 2, 3), (17, 3, 31), (48, 9, 32), (131, 2, 33)]
    shapes += [(40, 1, 600), *chance.integers(1, [300, 8, 100], (4, 3)).tolist()]
    for number, (rows, blocks, tokens) in enumerate(shapes):
        matrix = Matrix(chance, quant, [rows], blocks)
        x = matrix.exact_input(chance, tokens)
        assert_product(matrix.times(x, packing, threads=1 + number % 4), matrix.values, x)


@each_quant
def test_zero_and_extreme_scales(packing, quant):
    chance = np.random.default_rng(2)
    matrix = Matrix(chance, quant, [64], 1, extreme=True)
    scales = np.array([[0], [1e-12], [1e-42], [1], [1e12]], np.float32)
    x = matrix.exact_input(chance, len(scales)) * scales
    assert_product(matrix.times(x, packing), matrix.values, x.astype(np.float64))


@each_quant
def test_the_largest_sums_do_not_overflow(packing, quant):
    matrix = Matrix(np.random.default_rng(3), quant, [256], 2, fill=range(256))
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1]]
    x = np.array([np.resize(pattern, matrix.width) for pattern in signs], np.float32)
    # A weight here can be a small difference of two large terms, so its size is no bound.
    expected = x @ matrix.values.T
    np.testing.assert_allclose(matrix.times(x, packing), expected, atol=1e-6 * abs(expected).max())


@each_quant
def test_activations_are_rounded_to_the_nearest_of_255_steps_in_each_block(packing, quant):
    chance = np.random.default_rng(4)
    matrix = Matrix(chance, quant, [32], 4)
    x = chance.standard_t(3, (20, matrix.width)).astype(np.float32)
    steps = np.abs(x).reshape(20, -1, matrix.block).max(-1).repeat(matrix.block, -1) / 127
    spread = np.sqrt(steps**2 / 12 @ matrix.values.T**2)
    errors = (matrix.times(x, packing) - x @ matrix.values.T) / spread
    assert 0.8 < np.sqrt(np.mean(errors**2)) < 1.2


@each_quant
def test_a_token_gets_the_same_bits_whatever_shares_its_step(packing, quant):
    chance = np.random.default_rng(5)
    matrix = Matrix(chance, quant, [50], 3)
    x = chance.normal(size=(70, matrix.width)).astype(np.float32)
    x[0], x[1] = np.nan, np.inf
    together = matrix.times(x, packing, threads=3)
    for token in (2, 40, 69):
        assert np.array_equal(matrix.times(x[token], packing), together[token])


def test_an_input_may_have_gaps_and_more_dimensions(packing):
    chance = np.random.default_rng(6)
    matrix = Matrix(chance, "Q4_K", [32], 2)
    x = matrix.exact_input(chance, 2, 3, 5)
    with Graph(2) as graph:
        permuted = graph.op("permute", graph.tensor(x), 0, 2, 1, 3)
        found = graph.run(
            graph.op("mul_mat", matrix.tensor(graph, packing), permuted), (2, 5, 3, 32)
        )
    assert_product(found, matrix.values, x.swapaxes(1, 2))


@each_quant
def test_experts(packing, quant):
    chance = np.random.default_rng(7)
    # Tokens, experts, how many each token uses, and the inputs that a token has.
    cases = [(1, 8, 3, 1), (5, 40, 4, 4), (90, 3, 2, 1), (37, 6, 2, 2), (2, 1, 1, 1)]
    for number, (tokens, count, used, inputs) in enumerate(cases):
        experts = Matrix(chance, quant, [count, 32 + 7 * number], 2)
        x = experts.exact_input(chance, tokens, inputs)
        ranks = np.argsort(chance.random((tokens, count))).astype(np.int32)
        # An id of -1 skips its slot. With one expert, every slot is skipped.
        ranks[ranks == 0] = -1
        with Graph(1 + number % 4) as graph:
            # The first few of each token's ranking, as a model takes them.
            ids = graph.op("view_2d", graph.tensor(ranks), used, tokens, ranks.strides[0], 0)
            product = graph.op("mul_mat_id", experts.tensor(graph, packing), graph.tensor(x), ids)
            found = graph.run(product, (tokens, used, experts.values.shape[1]))
        for (token, slot), expert in np.ndenumerate(ranks[:, :used]):
            weights = experts.values[expert] * (expert >= 0)
            assert_product(found[token, slot], weights, x[token, slot % inputs])


@each_quant
@pytest.mark.parametrize("use", ["rows", "view", "copy"])
def test_a_packed_weight_can_be_put_to_any_other_use(packing, quant, use):
    chance = np.random.default_rng(8)
    matrix = Matrix(chance, quant, [41], 2)
    x = matrix.exact_input(chance, 3)
    with Graph() as graph:
        weights = matrix.tensor(graph, packing)
        if use == "rows":
            rows = graph.op("get_rows", weights, graph.tensor(np.array([40, 3], np.int32)))
            # In one graph with a product, as an embedding is with the output that is tied to it.
            found = graph.run(graph.op("mul_mat", weights, rows), (2, 41))
            expected = matrix.values[[40, 3]] @ matrix.values.T
        elif use == "view":
            stride = matrix.data.strides[0]
            view = graph.op("view_2d", weights, matrix.width, 20, stride, 5 * stride)
            found = graph.run(graph.op("mul_mat", view, graph.tensor(x)), (3, 20))
            expected = x @ matrix.values[5:25].T
        else:
            found, expected = np.empty_like(matrix.data), matrix.data
            call("backend_tensor_get", weights, found.ctypes.data, 0, found.nbytes)
            assert np.array_equal(found, expected)
    # ggml's own kernels have run, which round the scales of activations to 16 bits.
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
