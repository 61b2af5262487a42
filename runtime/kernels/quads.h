// Moving and summing floats across lanes. A quad is four neighbouring lanes, within which x86
// shuffles most cheaply.
#pragma once

#include "simd.h"

namespace fireside {

// Loads four floats from each of LANES rows. Quad j of quads[i] is from row 4j + i.
INLINE void load_quads(const float *rows, int64_t stride, Floats (&quads)[4]) {
    unrolled<4>([&](int i) ALWAYS_INLINE {
        const auto two = [&](int j) ALWAYS_INLINE {
            const float *row = rows + (4 * j + i) * stride;
            return _mm256_set_m128(load<__m128>(row + 4 * stride), load<__m128>(row));
        };
#ifdef __AVX512BW__
        quads[i] = _mm512_insertf32x8(_mm512_castps256_ps512(two(0)), two(2), 1);
#else
        quads[i] = two(0);
#endif
    });
}

// Afterwards lane j of each quad of v[i] holds what lane i of that quad of v[j] did.
INLINE void transpose_quads(Floats (&v)[4]) {
    unrolled<2>([&](int) ALWAYS_INLINE {
        const Floats a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = INTRINSIC(unpacklo_ps)(a, c), v[1] = INTRINSIC(unpackhi_ps)(a, c);
        v[2] = INTRINSIC(unpacklo_ps)(b, d), v[3] = INTRINSIC(unpackhi_ps)(b, d);
    });
}

// Sets to[column][row] to from[row][column], for LANES rows and a multiple of four columns.
INLINE void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int64_t columns) {
    for (int64_t column = 0; column < columns; column += 4) {
        Floats v[4];
        load_quads(from + column, from_stride, v);
        transpose_quads(v);
        unrolled<4>([&](int i) ALWAYS_INLINE { store(to + (column + i) * to_stride, v[i]); });
    }
}

// Lane i of each quad of the result is the sum of that quad of v[i], for i up to 3.
INLINE Floats sum_quads(const Floats *v) {
    const auto pairs = [](Floats a, Floats b) ALWAYS_INLINE {
        return INTRINSIC(unpacklo_ps)(a, b) + INTRINSIC(unpackhi_ps)(a, b);
    };
    return pairs(pairs(v[0], v[2]), pairs(v[1], v[3]));
}

// Quad i of the result is the sum of all quads of v[i].
INLINE Floats fold_quads(const Floats (&v)[LANES / 4]) {
#ifdef __AVX512BW__
    const auto pairs = [](Floats a, Floats b) ALWAYS_INLINE {
        return _mm512_shuffle_f32x4(a, b, 0b10001000) + _mm512_shuffle_f32x4(a, b, 0b11011101);
    };
    return pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
#else
    return _mm256_permute2f128_ps(v[0], v[1], 0x20) + _mm256_permute2f128_ps(v[0], v[1], 0x31);
#endif
}

INLINE float sum_lanes(Floats v) {
    __m128 quad = {};
    for (int i = 0; i < LANES; i += 4)
        quad += load<__m128>(reinterpret_cast<const float *>(&v) + i);
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Lane i of the result is the sum of all lanes of v[i].
INLINE Floats sum_each(const Floats (&v)[LANES]) {
    Floats quads[LANES / 4];
    unrolled<LANES / 4>([&](int i) ALWAYS_INLINE { quads[i] = sum_quads(v + 4 * i); });
    return fold_quads(quads);
}

} // namespace fireside
