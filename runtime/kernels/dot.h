// The dot product of a group of weights with a token's activations: all that VNNI changes.
//
// x86 multiplies unsigned bytes by signed ones. The weights are the unsigned side, stored as
// q = weight + ZERO_POINT, so the sum starts from -ZERO_POINT * (the activations' sum) and not from
// 0. Each variant below has:
//
//   start(even, odd)      that first value, from the sums of the activations' even and odd pairs
//   add(sum, q, x)        a group's sum so far, plus four more products for each row
//   factor(scale)         a group's integer scale, in the form that `scaled` takes
//   scaled(sum, factor)   a whole group's sum times its scale
#pragma once

#include <algorithm>

#include "simd.h"

namespace fireside {

// Activations are rounded to whole numbers of at most this size.
constexpr int ACTIVATION_MAX = 127;

// With VNNI, one instruction multiplies four pairs in each lane and adds them to a 32-bit sum.
template <class Quant>
struct VnniDot {
    using Sum = Floats;
    static int32_t start(int even, int odd) { return -Quant::ZERO_POINT * (even + odd); }
    static INLINE Floats factor(Ints scale) { return to_floats(scale); }
    static INLINE Ints add(Ints sum, Words q, Words x) { return dot_bytes(sum, q, x); }
    static INLINE Sum scaled(Ints sum, Floats factor) { return to_floats(sum) * factor; }
};

// Without it, products come out as two 16-bit sums in each lane, and widening them costs as much
// again. So a whole group is summed in 16 bits, and the one multiplication that widens it applies
// the scale too. The sums may wrap around on the way: only the result has to fit, and taking
// ZERO_POINT off halves it.
template <class Quant>
struct ShortDot {
    static constexpr int MAX_WEIGHT = std::max(Quant::ZERO_POINT, Quant::Q_MAX - Quant::ZERO_POINT);
    static_assert(Quant::GROUP / 2 * MAX_WEIGHT * ACTIVATION_MAX <= INT16_MAX);

    using Sum = Ints;
    static int32_t start(int even, int odd) {
        return uint16_t(-Quant::ZERO_POINT * even) | uint32_t(-Quant::ZERO_POINT * odd) << 16;
    }
    static INLINE Words factor(Ints scale) { return pick_bytes(Words(scale), 0x01000100); }
    static INLINE Ints add(Ints sum, Words q, Words x) {
        return Ints(in_order(add_shorts(Words(sum), multiply_bytes(q, x))));
    }
    static INLINE Sum scaled(Ints sum, Words factor) { return multiply_shorts(Words(sum), factor); }
};

// With weights of eight bits, even two products can overflow 16 bits. They cannot if the unsigned
// side is the weight's magnitude, so its sign moves to the activation, and each pair is widened.
template <class Quant>
struct SignedDot {
    static_assert(Quant::ZERO_POINT == 128);

    using Sum = Floats;
    static int32_t start(int, int) { return 0; }
    static INLINE Floats factor(Ints scale) { return to_floats(scale); }
    static INLINE Ints add(Ints sum, Words q, Words x) {
        const Words weights = q ^ 0x80808080;
        const Words pairs = multiply_bytes(abs_bytes(weights), negate_bytes(x, weights));
        return in_order(sum + multiply_shorts(pairs, Words{} + 0x00010001));
    }
    static INLINE Sum scaled(Ints sum, Floats factor) { return to_floats(sum) * factor; }
};

template <class Quant>
using Dot =
    std::conditional_t<VNNI, VnniDot<Quant>,
                       std::conditional_t<(Quant::Q_MAX < 128), ShortDot<Quant>, SignedDot<Quant>>>;

} // namespace fireside
