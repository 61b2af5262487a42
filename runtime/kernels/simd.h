// The vector types, and the few instructions that are spelled differently in AVX2 and AVX-512.
//
// All else is written with the compiler's vector operators, which work lane by lane: a + b, a & 15.
#pragma once

// GCC 12 warns of its own AVX-512 intrinsics, which leave an unused operand undefined on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// A vector that crosses a real call goes through memory, so the inner loops must have no calls.
#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE

#ifdef __AVX512BW__
#define INTRINSIC(name) _mm512_##name
using Register = __m512i;
using HalfRegister = __m256i;
#else
#define INTRINSIC(name) _mm256_##name
using Register = __m256i;
using HalfRegister = __m128i;
#endif

namespace fireside {

constexpr int LANES = sizeof(Register) / 4;
constexpr int CACHE_LINE = 64;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
// The same lanes as raw bits: four bytes, or two 16-bit numbers, in each.
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
// One 16-bit float for each lane.
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

template <class Body, int... I>
INLINE void unrolled(Body body, std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>{}), ...);
}

// A loop from 0 to N whose index is a constant in each pass, so that shifts and offsets fold away
// and small arrays stay in registers.
template <int N, class Body>
INLINE void unrolled(Body body) {
    unrolled(body, std::make_integer_sequence<int, N>{});
}

template <class T>
INLINE T load(const void *from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void *to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// Stores past the caches, which spares reading what is replaced. `to` is aligned to 32 bytes, as
// ggml's tensors are. Other threads may not see the result until _mm_sfence().
INLINE void stream(float *to, const Floats &value) {
    for (int i = 0; i < LANES; i += 8)
        _mm256_stream_ps(to + i, load<__m256>(reinterpret_cast<const float *>(&value) + i));
}

enum class Cache { L1 = 3, L2 = 2 };

// Prefetches a cache line. The address is an integer, since it need not be a valid one.
template <Cache INTO>
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void *>(address), 0, int(INTO));
}

INLINE Floats broadcast(float value) { return INTRINSIC(set1_ps)(value); }

// The four bytes at `from`, in every lane.
INLINE Words broadcast_word(const void *from) {
    return Words(INTRINSIC(set1_epi32)(load<int32_t>(from)));
}

INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats to_floats(Floats v) { return v; }
INLINE Floats to_floats(Halves v) { return INTRINSIC(cvtph_ps)(HalfRegister(v)); }
// LANES signed bytes, each in a lane of its own.
INLINE Ints widen_bytes(const void *from) {
    __m128i bytes = {};
    std::memcpy(&bytes, from, LANES);
    return Ints(INTRINSIC(cvtepi8_epi32)(bytes));
}
INLINE Halves low_halves(Words v) { return __builtin_convertvector(v, Halves); }

INLINE Floats max(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }

// a * b + c
INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }

INLINE bool any_above(Floats v, float limit) {
#ifdef __AVX512BW__
    return _mm512_cmp_ps_mask(v, broadcast(limit), _CMP_GT_OQ);
#else
    return _mm256_movemask_ps(Floats(v > limit));
#endif
}

// Each byte of `index`, from 0 to 15, picks one of the 16 bytes of `table` that it lies among.
// An index of 128 gives zero.
INLINE Words shuffle_bytes(Words table, Words index) {
    return Words(INTRINSIC(shuffle_epi8)(Register(table), Register(index)));
}

// Each byte of `index` picks an entry of a table of 16.
INLINE Words look_up(const uint8_t (&table)[16], Words index) {
#ifdef __AVX512BW__
    return shuffle_bytes(Words(_mm512_broadcast_i32x4(load<__m128i>(table))), index);
#else
    return shuffle_bytes(Words(_mm256_broadcastsi128_si256(load<__m128i>(table))), index);
#endif
}

template <uint32_t... LANE>
INLINE Words lane_numbers(std::integer_sequence<uint32_t, LANE...>) {
    return Words{LANE...};
}

// Rearranges each lane: byte i of `order` names the byte that goes to place i, or is 128 for zero.
INLINE Words pick_bytes(Words v, uint32_t order) {
    return shuffle_bytes(
        v, lane_numbers(std::make_integer_sequence<uint32_t, LANES>{}) % 4 * 0x04040404 + order);
}

// Adds 16-bit numbers, wrapping around.
INLINE Words add_shorts(Words a, Words b) {
    return Words(INTRINSIC(add_epi16)(Register(a), Register(b)));
}

// Unsigned bytes times signed bytes, with neighbours summed into 16 bits (vpmaddubsw).
INLINE Words multiply_bytes(Words u, Words s) {
    return Words(INTRINSIC(maddubs_epi16)(Register(u), Register(s)));
}

// Signed 16-bit numbers multiplied, with neighbours summed into 32 bits (vpmaddwd).
INLINE Ints multiply_shorts(Words a, Words b) {
    return Ints(INTRINSIC(madd_epi16)(Register(a), Register(b)));
}

INLINE Words abs_bytes(Words v) { return Words(INTRINSIC(abs_epi8)(Register(v))); }

// Negates each byte of `v` for which that of `sign` is negative.
INLINE Words negate_bytes(Words v, Words sign) {
#ifdef __AVX512BW__
    const __mmask64 negative = _mm512_movepi8_mask(Register(sign));
    return Words(_mm512_mask_sub_epi8(Register(v), negative, Register{}, Register(v)));
#else
    return Words(_mm256_sign_epi8(Register(v), Register(sign)));
#endif
}

// Unsigned bytes times signed bytes, with each lane's four products added to `sum` (vpdpbusd).
#if defined(__AVX512VNNI__)
constexpr bool VNNI = true;
INLINE Ints dot_bytes(Ints sum, Words u, Words s) {
    return Ints(_mm512_dpbusd_epi32(Register(sum), Register(u), Register(s)));
}
#elif defined(__AVXVNNI__)
constexpr bool VNNI = true;
INLINE Ints dot_bytes(Ints sum, Words u, Words s) {
    return Ints(_mm256_dpbusd_avx_epi32(Register(sum), Register(u), Register(s)));
}
#else
constexpr bool VNNI = false;
Ints dot_bytes(Ints sum, Words u, Words s);
#endif

// Stops the compiler from reordering a chain of sums, which it does at the cost of registers.
template <class Vector>
INLINE Vector in_order(Vector v) {
    asm("" : "+v"(v));
    return v;
}

} // namespace fireside
