// The tile loop: LANES rows of weights times the activations of a few tokens.
//
// Unpacking weights costs about as much as multiplying them, and fetching them from memory far
// more. So 32 weights of each row are unpacked into eight registers, and stay there while every
// token passes by. No token's arithmetic depends on the others, or on their number.
#pragma once

#include "activations.h"

namespace fireside {

// The most tokens in one pass. Their sums, and a block of their activations, fit the L1 cache.
constexpr int PASS_TOKENS = 32;
// How many weights of a row are in registers at once.
constexpr int SPAN = 32;
// The processor's own prefetcher stops at each page, and keeps too few reads in flight.
constexpr int PREFETCH_BYTES = 4096;
constexpr Cache PREFETCH_INTO = Cache::L1;

// Prefetches the part of a later tile that matches this span of this one.
template <class Quant>
INLINE void prefetch_ahead(const Quant &tile, int span) {
    constexpr int spans = Quant::SIZE / SPAN;
    constexpr int lines = (sizeof(Quant) + spans * CACHE_LINE - 1) / (spans * CACHE_LINE);
    // Counted from the tile's end, since a tile is not read in order: its scales come first.
    const uintptr_t ahead = uintptr_t(&tile + 1) + PREFETCH_BYTES + span * sizeof(Quant) / spans;
    unrolled<lines>([&](int line)
                        ALWAYS_INLINE { prefetch<PREFETCH_INTO>(ahead + line * CACHE_LINE); });
}

// The weights from k to k + SPAN of each row, unpacked.
template <class Quant, int k>
struct Span {
    using Sum = typename Dot<Quant>::Sum;
    static constexpr int GROUP = Quant::GROUP, GROUPS = SPAN / GROUP;

    Words q[SPAN / 4];
    decltype(Dot<Quant>::factor(Ints{})) factors[GROUPS];

    INLINE explicit Span(const Quant &tile) {
        prefetch_ahead(tile, k / SPAN);
        unrolled<SPAN / 4>([&](int i) ALWAYS_INLINE { q[i] = tile.q(k + 4 * i); });
        unrolled<GROUPS>([&](int g) ALWAYS_INLINE {
            if constexpr (Quant::SIZE > SPAN)
                factors[g] = Dot<Quant>::factor(tile.scale(k + g * GROUP));
            else
                factors[g] = Dot<Quant>::factor(Ints{} + 1);
        });
    }

    INLINE Sum times(const Activations<Quant> &x) const {
        const auto group = [&](int g) ALWAYS_INLINE {
            const int first = k + g * GROUP;
            return Dot<Quant>::scaled(q + g * GROUP / 4, x.q + first, x.start(first), factors[g]);
        };
        if constexpr (GROUPS == 2)
            return group(0) + group(1);
        else
            return group(0);
    }
};

// Adds one tile's contribution to each token's totals.
template <class Quant>
INLINE void add_tile(const Quant &tile, const Activations<Quant> *x, int tokens, Floats *totals) {
    const Floats d = tile.d();
    if constexpr (Quant::SIZE == SPAN) {
        const Span<Quant, 0> span(tile);
        for (int t = 0; t < tokens; t++)
            totals[t] = fma(to_floats(span.times(x[t])), d * x[t].d, totals[t]);
    } else {
        // Within a block all scales are integers, so the floats are applied once, at its end.
        typename Dot<Quant>::Sum sums[PASS_TOKENS];
        unrolled<Quant::SIZE / SPAN>([&](auto s) ALWAYS_INLINE {
            const Span<Quant, s * SPAN> span(tile);
            for (int t = 0; t < tokens; t++)
                sums[t] = s ? sums[t] + span.times(x[t]) : span.times(x[t]);
        });
        if constexpr (Quant::MINS) {
            const Floats minus_dmin = -tile.dmin();
            const Words mins[] = {tile.mins(0), tile.mins(1), tile.mins(2), tile.mins(3)};
            for (int t = 0; t < tokens; t++) {
                Ints offset = {};
                unrolled<4>([&](int i) ALWAYS_INLINE {
                    offset += multiply_shorts(mins[i], broadcast_word(x[t].sums + 2 * i));
                });
                const Floats block = fma(to_floats(sums[t]), d, to_floats(offset) * minus_dmin);
                totals[t] = fma(block, broadcast(x[t].d), totals[t]);
            }
        } else {
            for (int t = 0; t < tokens; t++)
                totals[t] = fma(to_floats(sums[t]), d * x[t].d, totals[t]);
        }
    }
}

// Sets totals[t] to the panel's product with token t, whose block b is number b * stride + t.
template <class Quant>
void multiply_panel(Floats *__restrict totals, const void *tiles, int64_t blocks,
                    const void *activations, int64_t stride, int tokens) {
    static_assert(sizeof(Quant) == LANES * Quant::BLOCK_BYTES);
    const auto *panel = static_cast<const Quant *>(tiles);
    const auto *x = static_cast<const Activations<Quant> *>(activations);
    // Knowing this, the compiler drops a test from each loop over tokens.
    if (tokens < 1)
        __builtin_unreachable();
    std::fill_n(totals, tokens, Floats{});
    for (int64_t b = 0; b < blocks; b++)
        add_tile(panel[b], x + b * stride, tokens, totals);
}

} // namespace fireside
