// Small products of float matrices, for attention. The right-hand one is read through a function,
// read(row, column), which returns the GEMM_COLUMNS values from there on.
#pragma once

#include "quads.h"

namespace fireside {

// The block of results that stays in registers is this many rows of two vectors.
constexpr int GEMM_ROWS = LANES == 16 ? 8 : 6;
constexpr int GEMM_COLUMNS = 2 * LANES;
// For `gemm_transposed`, it is at most this many rows, which share each conversion of b to floats.
constexpr int TRANSPOSED_ROWS = 4;

struct VectorPair {
    Floats left, right;
};

// c += a b, where a is ROWS x inner and b is inner x columns.
template <int ROWS, class Read>
INLINE void gemm(float *c, const float *a, Read read_b, int64_t inner, int64_t columns) {
    for (int64_t column = 0; column < columns; column += GEMM_COLUMNS) {
        Floats sums[ROWS][2];
        unrolled<ROWS * 2>([&](int i) ALWAYS_INLINE { sums[i / 2][i % 2] = Floats{}; });
        for (int64_t k = 0; k < inner; k++) {
            const VectorPair b = read_b(k, column);
            unrolled<ROWS>([&](int r) ALWAYS_INLINE {
                const Floats factor = broadcast(a[r * inner + k]);
                sums[r][0] = fma(factor, b.left, sums[r][0]);
                sums[r][1] = fma(factor, b.right, sums[r][1]);
            });
        }
        unrolled<ROWS * 2>([&](int i) ALWAYS_INLINE {
            float *to = c + i / 2 * columns + column + i % 2 * LANES;
            store(to, load<Floats>(to) + sums[i / 2][i % 2]);
        });
    }
}

// The same, for a b that is stored as columns x inner. Each result ends with a sum across lanes,
// which for a few rows is cheaper than transposing b.
template <int ROWS, class Read>
INLINE void gemm_transposed(float *c, const float *a, Read read_b, int64_t inner, int64_t columns) {
    // The columns that are summed at once. AVX2 has the registers for eight sums.
    constexpr int COLUMNS = LANES == 8 && ROWS > 2 ? 2 : 4;
    for (int64_t column = 0; column < columns; column += LANES) {
        Floats quads[ROWS][LANES / 4];
        for (int quad = 0; quad < LANES / 4; quad++) {
            Floats sums[ROWS][4];
            unrolled<ROWS * 4>([&](int i) ALWAYS_INLINE { sums[i / 4][i % 4] = Floats{}; });
            const auto add = [&](int j, int64_t k) ALWAYS_INLINE {
                const VectorPair b = read_b(column + 4 * quad + j, k);
                unrolled<ROWS>([&](int r) ALWAYS_INLINE {
                    const float *row = a + r * inner + k;
                    sums[r][j] = fma(load<Floats>(row), b.left, sums[r][j]);
                    sums[r][j] = fma(load<Floats>(row + LANES), b.right, sums[r][j]);
                });
            };
            unrolled<4 / COLUMNS>([&](int part) ALWAYS_INLINE {
                for (int64_t k = 0; k < inner; k += GEMM_COLUMNS)
                    unrolled<COLUMNS>([&](int j) ALWAYS_INLINE { add(part * COLUMNS + j, k); });
            });
            unrolled<ROWS>([&](int r) ALWAYS_INLINE { quads[r][quad] = sum_quads(sums[r]); });
        }
        for (int r = 0; r < ROWS; r++) {
            float *to = c + r * columns + column;
            store(to, load<Floats>(to) + fold_quads(quads[r]));
        }
    }
}

// Covers `rows` with register blocks, calling visit(first row, the block's height as a constant).
template <int ROWS, class Visit>
INLINE void for_each_row_block(int64_t rows, Visit visit, int64_t first = 0) {
    for (; first + ROWS <= rows; first += ROWS)
        visit(first, std::integral_constant<int, ROWS>{});
    if constexpr (ROWS > 1)
        for_each_row_block<(ROWS > 4 ? 4 : ROWS / 2)>(rows, visit, first);
}

} // namespace fireside
