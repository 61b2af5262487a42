// How to read each of ggml's quants from a tile. ggml-common.h gives the blocks' layouts.
//
// Every quant has the form    weight = d * scale * (q - ZERO_POINT) - dmin * min.
// A block of SIZE weights shares the floats d and dmin, and a group of GROUP weights shares the
// small integers scale and min. A quant gives each as a vector, with a lane for each row:
//
//   q(k)       the unsigned bytes, at most Q_MAX, of weights k to k + 3
//   scale(k)   that of weight k's group, if a block has several groups
//   d()
//   dmin(), mins(i)   if it has MINS; the latter holds those of groups 2i and 2i + 1, in 16 bits
//
// k is always a constant, so what looks like index arithmetic compiles to a shift and a mask.
#pragma once

#include "ggml.h"
#include "tile.h"

namespace fireside {

// COUNT bits of every byte, moved from bit `from` to bit `to`, and zeros around them.
template <int COUNT>
INLINE Words bits(Words v, int from, int to = 0) {
    const uint32_t mask = 0x01010101 * (((1u << COUNT) - 1) << to);
    return (from > to ? v >> (from - to) : v << (to - from)) & mask;
}

// Several quants hold 32 weights in four words: the first 16 low in each byte, the others high.
template <class Quant>
INLINE Words nibbles(const Quant &tile, int first_word, int k) {
    return bits<4>(tile.word(first_word + k % 16 / 4), k % 32 / 16 * 4);
}

// The IQ4 quants' 16 levels, plus 128.
constexpr uint8_t IQ4_LEVELS[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};

// A block of 32 weights with one 16-bit float for a scale.
template <int BYTES>
struct SmallBlock : Tile<BYTES> {
    static constexpr int SIZE = 32, GROUP = 32;
    static constexpr bool MINS = false;
    INLINE Floats d() const { return to_floats(load<Halves>(this->scales())); }
};

struct Q4_0 : SmallBlock<18> {
    static constexpr ggml_type TYPE = GGML_TYPE_Q4_0;
    static constexpr int ZERO_POINT = 8, Q_MAX = 15;
    INLINE Words q(int k) const { return nibbles(*this, 0, k); }
};

struct Q5_0 : SmallBlock<22> {
    static constexpr ggml_type TYPE = GGML_TYPE_Q5_0;
    static constexpr int ZERO_POINT = 16, Q_MAX = 31;
    INLINE Words q(int k) const {
        // Bit k of word 0 is weight k's fifth. Give each byte its own bit, and carry that to bit 4.
        const Words own = pick_bytes(word(0), k / 8 * 0x01010101) >> k % 8 & 0x08040201;
        return nibbles(*this, 1, k) | bits<1>(own + 0x0f0f0f0f, 4, 4);
    }
};

struct Q8_0 : SmallBlock<34> {
    static constexpr ggml_type TYPE = GGML_TYPE_Q8_0;
    static constexpr int ZERO_POINT = 128, Q_MAX = 255;
    INLINE Words q(int k) const { return word(k / 4) ^ 0x80808080; }
};

struct IQ4_NL : SmallBlock<18> {
    static constexpr ggml_type TYPE = GGML_TYPE_IQ4_NL;
    static constexpr int ZERO_POINT = 128, Q_MAX = 241;
    INLINE Words q(int k) const { return look_up(IQ4_LEVELS, nibbles(*this, 0, k)); }
};

struct MXFP4 : Tile<17> {
    static constexpr ggml_type TYPE = GGML_TYPE_MXFP4;
    static constexpr int SIZE = 32, GROUP = 32, ZERO_POINT = 12, Q_MAX = 24;
    static constexpr bool MINS = false;
    // The 4-bit floats, doubled to make them whole, plus ZERO_POINT.
    static constexpr uint8_t LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
    INLINE Words q(int k) const { return look_up(LEVELS, nibbles(*this, 0, k)); }
    INLINE Floats d() const {
        // The scale is a bare exponent. Taking one from it halves the levels again.
        // The two that would be subnormal, and so very slow, become zero.
        __m128i packed = {};
        std::memcpy(&packed, scales(), LANES);
        const Words exponent =
            Words(INTRINSIC(cvtepu8_epi32)(_mm_subs_epu8(packed, _mm_set1_epi8(1))));
        return Floats(exponent << 23);
    }
};

// Q4_K and Q5_K begin alike: d and dmin in word 0, then eight scales and eight mins of six bits.
// The first four of each lie low in the bytes of words 1 and 2. The others have four bits in word 3
// and two in the top bits of words 1 and 2.
template <int BYTES>
struct BlockWithMins : Tile<BYTES> {
    static constexpr int SIZE = 256, ZERO_POINT = 0;
    static constexpr bool MINS = true;
    using Tile<BYTES>::word;

    INLINE Floats d() const { return to_floats(low_halves(word(0))); }
    INLINE Floats dmin() const { return to_floats(low_halves(word(0) >> 16)); }
    INLINE Ints scale(int k) const {
        return Ints(pick_bytes(four(0, k / 128), 0x80808000 + k / 32 % 4));
    }
    INLINE Words mins(int i) const {
        return pick_bytes(four(1, i / 2), i % 2 ? 0x80038002 : 0x80018000);
    }
    // The first or the last four, of the scales (0) or the mins (1), as bytes.
    INLINE Words four(int which, bool last) const {
        const Words own = word(1 + which);
        return last ? bits<4>(word(3), 4 * which) | bits<2>(own, 6, 4) : bits<6>(own, 0);
    }
    // 64 weights fill eight words: the first 32 low in each byte, the others high.
    INLINE Words low_bits(int first_word, int k) const {
        return bits<4>(word(first_word + k / 64 * 8 + k % 32 / 4), k % 64 / 32 * 4);
    }
};

struct Q4_K : BlockWithMins<144> {
    static constexpr ggml_type TYPE = GGML_TYPE_Q4_K;
    static constexpr int GROUP = 32, Q_MAX = 15;
    INLINE Words q(int k) const { return low_bits(4, k); }
};

struct Q5_K : BlockWithMins<176> {
    static constexpr ggml_type TYPE = GGML_TYPE_Q5_K;
    // 32 weights share a scale, but their products would overflow a 16-bit sum.
    static constexpr int GROUP = VNNI ? 32 : 16, Q_MAX = 31;
    INLINE Words q(int k) const {
        return low_bits(12, k) | bits<1>(word(4 + k % 32 / 4), k / 32, 4);
    }
};

// 32 words of low nibbles, 16 words of two more bits, 16 signed scales, and d.
struct Q6_K : Tile<210, 208> {
    static constexpr ggml_type TYPE = GGML_TYPE_Q6_K;
    static constexpr int SIZE = 256, GROUP = 16, ZERO_POINT = 32, Q_MAX = 63;
    static constexpr bool MINS = false;
    INLINE Words q(int k) const {
        const Words low = word(k / 128 * 16 + k % 64 / 4),
                    high = word(32 + k / 128 * 8 + k % 32 / 4);
        return bits<4>(low, k % 128 / 64 * 4) | bits<2>(high, k % 128 / 32 * 2, 4);
    }
    INLINE Ints scale(int k) const {
        return Ints(word(48 + k / 64) << (24 - k / 16 % 4 * 8)) >> 24;
    }
    INLINE Floats d() const { return to_floats(load<Halves>(scales())); }
};

// d, the scales' two high bits, their four low bits, and then the weights.
struct IQ4_XS : Tile<136> {
    static constexpr ggml_type TYPE = GGML_TYPE_IQ4_XS;
    static constexpr int SIZE = 256, GROUP = 32, ZERO_POINT = 128, Q_MAX = 241;
    static constexpr bool MINS = false;
    INLINE Words q(int k) const { return look_up(IQ4_LEVELS, nibbles(*this, 2 + k / 32 * 4, k)); }
    INLINE Ints scale(int k) const {
        const int group = k / 32;
        return Ints((word(1) >> 4 * group & 15) | (word(0) >> (12 + 2 * group) & 48)) - 32;
    }
    INLINE Floats d() const { return to_floats(low_halves(word(0))); }
};

} // namespace fireside
