"""Every quant's products, against float64 on weights that the gguf package dequantizes."""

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

    def __init__(self, rng, quant, rows, blocks, extreme=False, fill=None):
        self.type = GGMLQuantizationType[quant]
        self.block, size = GGML_QUANT_SIZES[self.type]
        shape = (*rows, blocks)
        data = rng.integers(0, 256, (*shape, size), np.uint8)
        if fill is not None:
            data[:] = np.resize(np.array(fill, np.uint8), rows)[..., None, None]
        for at in FLOATS.get(quant, [0]):
            scales = rng.choice(EXTREME_HALVES, shape) if extreme else rng.normal(size=shape)
            data[..., at : at + 2] = scales.astype(np.float16)[..., None].view(np.uint8)
        if quant == "MXFP4":
            data[..., 0] = rng.choice(EXTREME_EXPONENTS if extreme else range(124, 130), shape)
        self.data = data.reshape(*rows, -1)
        self.values = dequantize(self.data, self.type).astype(np.float64)
        self.width = self.values.shape[-1]

    def tensor(self, graph, buffer_type):
        return graph.tensor(self.data, int(self.type), buffer_type)

    def times(self, x, buffer_type, threads=1):
        with Graph(threads) as graph:
            product = graph.op("mul_mat", self.tensor(graph, buffer_type), graph.tensor(x))
            return graph.run(product, (*x.shape[:-1], len(self.values)))

    def exact_input(self, rng, *rows):
        """Activations that rounding to bytes leaves as they are, so any error is the kernel's."""
        shape = (*rows, self.width // self.block)
        whole = rng.integers(-127, 128, (*shape, self.block))
        np.put_along_axis(whole, rng.integers(0, self.block, (*shape, 1)), -127, -1)
        scales = rng.uniform(0.001, 0.1, (*shape, 1))
        return (whole * scales).reshape(*rows, -1).astype(np.float32)


def assert_product(actual, weights, x):
    """To within what float32 loses in sums of this size. Subnormal scales count as zero."""
    expected, size = x @ weights.T, np.abs(x) @ np.abs(weights.T)
    np.testing.assert_array_less(np.abs(actual - expected), 2e-6 * size + 1e-23)


@each_quant
def test_products_match_float64_for_any_shape_on_any_number_of_threads(buffer_type, quant):
    rng = np.random.default_rng(1)
    shapes = [(1, 1, 1), (32, 1, 2), (15, 2, 3), (33, 3, 31), (48, 9, 32), (131, 2, 33)]
    shapes += [(40, 1, 600), *rng.integers(1, [300, 8, 100], (4, 3)).tolist()]
    for number, (rows, blocks, tokens) in enumerate(shapes):
        matrix = Matrix(rng, quant, [rows], blocks)
        x = matrix.exact_input(rng, tokens)
        assert_product(matrix.times(x, buffer_type, threads=1 + number % 4), matrix.values, x)


@each_quant
def test_products_are_right_with_zero_and_extreme_scales(buffer_type, quant):
    rng = np.random.default_rng(2)
    matrix = Matrix(rng, quant, [64], 1, extreme=True)
    scales = np.array([[0], [1e-12], [1e-42], [1], [1e12]], np.float32)
    x = matrix.exact_input(rng, len(scales)) * scales
    assert_product(matrix.times(x, buffer_type), matrix.values, x.astype(np.float64))


@each_quant
def test_the_largest_sums_do_not_overflow(buffer_type, quant):
    matrix = Matrix(np.random.default_rng(3), quant, [256], 2, fill=range(256))
    signs = [[1], [-1], [1, -1], [1, 1, -1, -1]]
    x = np.array([np.resize(pattern, matrix.width) for pattern in signs], np.float32)
    # A weight here can be a small difference of two large terms, so its size is no bound.
    expected = x @ matrix.values.T
    np.testing.assert_allclose(
        matrix.times(x, buffer_type), expected, atol=1e-6 * abs(expected).max()
    )


@each_quant
def test_activations_are_rounded_to_the_nearest_of_255_steps_in_each_block(buffer_type, quant):
    rng = np.random.default_rng(4)
    matrix = Matrix(rng, quant, [32], 4)
    x = rng.standard_t(3, (20, matrix.width)).astype(np.float32)
    steps = np.abs(x).reshape(20, -1, matrix.block).max(-1).repeat(matrix.block, -1) / 127
    spread = np.sqrt(steps**2 / 12 @ matrix.values.T**2)
    errors = (matrix.times(x, buffer_type) - x @ matrix.values.T) / spread
    assert 0.8 < np.sqrt(np.mean(errors**2)) < 1.2


@each_quant
def test_a_token_gets_the_same_bits_whatever_shares_its_step(buffer_type, quant):
    rng = np.random.default_rng(5)
    matrix = Matrix(rng, quant, [50], 3)
    x = rng.normal(size=(70, matrix.width)).astype(np.float32)
    x[0], x[1] = np.nan, np.inf
    together = matrix.times(x, buffer_type, threads=3)
    for token in (2, 40, 69):
        assert np.array_equal(matrix.times(x[token], buffer_type), together[token])


def test_an_input_may_have_gaps_and_more_dimensions(buffer_type):
    rng = np.random.default_rng(6)
    matrix = Matrix(rng, "Q4_K", [32], 2)
    x = matrix.exact_input(rng, 2, 3, 5)
    with Graph(2) as graph:
        permuted = graph.op("permute", graph.tensor(x), 0, 2, 1, 3)
        actual = graph.run(
            graph.op("mul_mat", matrix.tensor(graph, buffer_type), permuted), (2, 5, 3, 32)
        )
    assert_product(actual, matrix.values, x.swapaxes(1, 2))


@each_quant
def test_expert_products_match_float64(buffer_type, quant):
    rng = np.random.default_rng(7)
    # Tokens, experts, how many each token uses, and the inputs that a token has.
    cases = [(1, 8, 3, 1), (5, 40, 4, 4), (90, 3, 2, 1), (37, 6, 2, 2), (2, 1, 1, 1)]
    for number, (tokens, count, used, inputs) in enumerate(cases):
        experts = Matrix(rng, quant, [count, 32 + 7 * number], 2)
        x = experts.exact_input(rng, tokens, inputs)
        ranks = np.argsort(rng.random((tokens, count))).astype(np.int32)
        # An id of -1 skips its slot. With one expert, every slot is skipped.
        ranks[ranks == 0] = -1
        with Graph(1 + number % 4) as graph:
            # The first few of each token's ranking, as a model takes them.
            ids = graph.op("view_2d", graph.tensor(ranks), used, tokens, ranks.strides[0], 0)
            product = graph.op(
                "mul_mat_id", experts.tensor(graph, buffer_type), graph.tensor(x), ids
            )
            actual = graph.run(product, (tokens, used, experts.values.shape[1]))
        for (token, slot), expert in np.ndenumerate(ranks[:, :used]):
            weights = experts.values[expert] * (expert >= 0)
            assert_product(actual[token, slot], weights, x[token, slot % inputs])


@each_quant
@pytest.mark.parametrize("use", ["rows", "view", "copy"])
def test_a_packed_weight_can_be_put_to_any_other_use(buffer_type, quant, use):
    rng = np.random.default_rng(8)
    matrix = Matrix(rng, quant, [41], 2)
    x = matrix.exact_input(rng, 3)
    with Graph() as graph:
        weights = matrix.tensor(graph, buffer_type)
        if use == "rows":
            rows = graph.op("get_rows", weights, graph.tensor(np.array([40, 3], np.int32)))
            # In one graph with a product, as an embedding is with the output that is tied to it.
            actual = graph.run(graph.op("mul_mat", weights, rows), (2, 41))
            expected = matrix.values[[40, 3]] @ matrix.values.T
        elif use == "view":
            stride = matrix.data.strides[0]
            view = graph.op("view_2d", weights, matrix.width, 20, stride, 5 * stride)
            actual = graph.run(graph.op("mul_mat", view, graph.tensor(x)), (3, 20))
            expected = x @ matrix.values[5:25].T
        else:
            actual, expected = np.empty_like(matrix.data), matrix.data
            call("backend_tensor_get", weights, actual.ctypes.data, 0, actual.nbytes)
            assert np.array_equal(actual, expected)
    # ggml's own kernels have run, which round the scales of activations to 16 bits.
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("factors_shape", [(7, 3, 1), (7, 1, 1), (3, 1), (48,)])
def test_each_experts_output_is_scaled_by_its_own_weight(buffer_type, factors_shape):
    rng = np.random.default_rng(9)
    rows, factors = (rng.normal(size=s).astype(np.float32) for s in [(7, 3, 48), factors_shape])
    with Graph(4) as graph:
        product = graph.op("mul", graph.tensor(rows), graph.tensor(factors))
        assert np.array_equal(graph.run(product, rows.shape), rows * factors)
