// Online softmax, over scores that arrive a block at a time, as flash attention needs it.
#pragma once

#include <algorithm>
#include <cfloat>

#include "simd.h"

namespace fireside {

// Scores are kept in base 2, where the exponential is cheapest.
constexpr float LOG2_E = 1.44269504f;

// 2 to the power x, for x up to 0, with a relative error under 3e-7.
INLINE Floats exp2(Floats x) {
    // Adding this rounds to a whole number, and leaves that number in the lowest bits.
    constexpr float ROUNDER = 0x1.8p23f;
    const Floats shifted = x + ROUNDER, fraction = x - (shifted - ROUNDER);
    Floats power = broadcast(1.3276472e-3f);
    for (float coefficient : {9.6755413e-3f, 5.5507133e-2f, 0.24022120f, 0.69314697f, 1.0000001f})
        power = fma(power, fraction, broadcast(coefficient));
    // What is too small to matter becomes zero, since subnormal numbers are very slow.
    return x < -60.0f ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
}

// One query's bound on its scores, and sum of weights. A key's weight is 2^(score - max_score).
struct Softmax {
    // The bound is set this far above a score that passes it, so that few later ones do.
    static constexpr float HEADROOM = 4;

    // A sum in each lane, which spares adding across lanes until the end.
    Floats totals = {};
    float max_score = -FLT_MAX;

    // Turns COUNT scores into weights, in place. If one passes the bound, all earlier sums
    // are rescaled to match: the totals, and the `size` weighted values at `values`.
    template <int COUNT>
    INLINE void update(float *scores, float *values, int64_t size) {
        Floats highest = load<Floats>(scores);
        for (int i = LANES; i < COUNT; i += LANES)
            highest = max(highest, load<Floats>(scores + i));
        if (any_above(highest, max_score)) {
            const float previous_max = max_score;
            for (int lane = 0; lane < LANES; lane++)
                max_score = std::max(max_score, highest[lane] + HEADROOM);
            const Floats rescale = exp2(broadcast(previous_max - max_score));
            totals *= rescale;
            for (int64_t i = 0; i < size; i += LANES)
                store(values + i, load<Floats>(values + i) * rescale);
        }
        for (int i = 0; i < COUNT; i += LANES) {
            const Floats weights = exp2(load<Floats>(scores + i) - max_score);
            store(scores + i, weights);
            totals += weights;
        }
    }
};

} // namespace fireside
