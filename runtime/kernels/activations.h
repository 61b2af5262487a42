// A token's activations, rounded to bytes one block at a time, as ggml rounds them.
#pragma once

#include <cfloat>

#include "dot.h"

namespace fireside {

template <class Quant>
struct Activations {
    static constexpr int SIZE = Quant::SIZE, GROUP = Quant::GROUP;

    // activation = d * q
    int8_t q[SIZE];
    float d;
    // What the weights' offsets multiply. That is the same for every row, so it is summed here
    // once. For a quant with mins it is the sum of every 32, and for others each group's
    // Dot::start.
    std::conditional_t<Quant::MINS, int16_t[SIZE / 32], int32_t[SIZE / GROUP]> sums;

    INLINE int32_t start(int k) const { return Quant::MINS ? 0 : sums[k / GROUP]; }

    // A block can be as short as two AVX-512 vectors, so this uses AVX2 everywhere.
    void quantize(const float *from) {
        const float amax = max_abs(from);
        d = amax / ACTIVATION_MAX;
        const __m256 inverse = _mm256_set1_ps(d >= FLT_MIN ? ACTIVATION_MAX / amax : 0);
        for (int k = 0; k < SIZE; k += 32) {
            const __m256i bytes = round_to_bytes(from + k, inverse);
            store(q + k, bytes);
            store_sums(k, bytes);
        }
    }

  private:
    static INLINE float max_abs(const float *from) {
        __m256 amax = {};
        for (int k = 0; k < SIZE; k += 8)
            amax = _mm256_max_ps(amax,
                                 _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load<__m256>(from + k)));
        amax = _mm256_max_ps(amax, _mm256_permute2f128_ps(amax, amax, 1));
        amax = _mm256_max_ps(amax, _mm256_permute_ps(amax, 0b01001110));
        return std::max(amax[0], amax[1]);
    }

    static INLINE __m256i round_to_bytes(const float *from, __m256 inverse) {
        const auto eight = [&](int i) {
            return _mm256_cvtps_epi32(load<__m256>(from + 8 * i) * inverse);
        };
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(1)),
                                                 _mm256_packs_epi32(eight(2), eight(3)));
        // Packing works within each half of a register, which leaves the words out of order.
        return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    }

    INLINE void store_sums(int k, __m256i bytes) {
        __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
        pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0b01001110));
        pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0b10110001));
        // Each half now begins with the sums of the even and the odd pairs of its 16 bytes.
        using Shorts = int16_t __attribute__((vector_size(32)));
        const Shorts s = Shorts(pairs);
        if constexpr (Quant::MINS) {
            sums[k / 32] = s[0] + s[1] + s[8] + s[9];
        } else if constexpr (GROUP == 32) {
            sums[k / 32] = Dot<Quant>::start(s[0] + s[8], s[1] + s[9]);
        } else {
            sums[k / 16] = Dot<Quant>::start(s[0], s[1]);
            sums[k / 16 + 1] = Dot<Quant>::start(s[8], s[9]);
        }
    }
};

// Rounds `blocks` blocks of one token, and stores them `stride` blocks apart.
template <class Quant>
void quantize_blocks(void *to, const float *from, int64_t blocks, int64_t stride) {
    for (int64_t b = 0; b < blocks; b++)
        static_cast<Activations<Quant> *>(to)[b * stride].quantize(from + b * Quant::SIZE);
}

} // namespace fireside
