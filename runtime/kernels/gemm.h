// A small product of float matrices that are already in the cache, for attention.
#pragma once

#include "simd.h"

namespace fireside {

// The block of results that stays in registers is this many rows of two vectors.
constexpr int GEMM_ROWS = LANES == 16 ? 8 : 6;
constexpr int GEMM_COLUMNS = 2 * LANES;

// c += a b, for dense matrices: a is ROWS x inner, b is inner x columns.
template <int ROWS>
void gemm(float *c, const float *a, const float *b, int64_t inner, int64_t columns) {
    // A sum must wait for the one before it, so few rows are split into several chains of sums.
    constexpr int CHAINS = ROWS < 4 ? 4 / ROWS : 1;
    for (int64_t column = 0; column < columns; column += GEMM_COLUMNS) {
        Floats sums[CHAINS][ROWS][2];
        unrolled<CHAINS * ROWS * 2>(
            [&](int i) ALWAYS_INLINE { sums[i / 2 / ROWS][i / 2 % ROWS][i % 2] = Floats{}; });
        for (int64_t k = 0; k < inner; k += CHAINS)
            unrolled<CHAINS>([&](int chain) ALWAYS_INLINE {
                const float *row = b + (k + chain) * columns + column;
                const Floats left = load<Floats>(row), right = load<Floats>(row + LANES);
                unrolled<ROWS>([&](int r) ALWAYS_INLINE {
                    const Floats factor = broadcast(a[r * inner + k + chain]);
                    sums[chain][r][0] = fma(factor, left, sums[chain][r][0]);
                    sums[chain][r][1] = fma(factor, right, sums[chain][r][1]);
                });
            });
        unrolled<ROWS * 2>([&](int i) ALWAYS_INLINE {
            float *to = c + i / 2 * columns + column + i % 2 * LANES;
            Floats sum = load<Floats>(to);
            unrolled<CHAINS>([&](int chain) ALWAYS_INLINE { sum += sums[chain][i / 2][i % 2]; });
            store(to, sum);
        });
    }
}

// Covers `rows` with register blocks, calling visit(first row, the block's height as a constant).
template <int ROWS = GEMM_ROWS, class Visit>
INLINE void for_each_row_block(int64_t rows, Visit visit, int64_t first = 0) {
    for (; first + ROWS <= rows; first += ROWS)
        visit(first, std::integral_constant<int, ROWS>{});
    if constexpr (ROWS > 1)
        for_each_row_block<(ROWS > 4 ? 4 : ROWS / 2)>(rows, visit, first);
}

} // namespace fireside
