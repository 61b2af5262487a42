// The tile loop: a panel of weights times the activations of a few tokens.
//
// Unpacking weights costs about as much as multiplying them, and fetching them from memory far
// more. So 32 weights of each row are unpacked into registers, and stay there while every
// token passes by. No token's arithmetic depends on the others, or on their number.
#pragma once

#include "activations.h"
#include "tile.h"

namespace fireside {

// The most tokens in one pass. Their sums, and a block of their activations, fit the L1 cache.
constexpr int PASS_TOKENS = 32;
// AVX2 is a tenth faster with the instructions of several tokens interleaved.
constexpr int INTERLEAVED_TOKENS = LANES == 8 && !VNNI ? 4 : 1;
// How many weights of a row are in registers at once.
constexpr int SPAN = 32;
// The processor's own prefetcher stops at each page, and keeps too few reads in flight.
constexpr int PREFETCH_BYTES = 8192;
constexpr Cache PREFETCH_INTO = Cache::L1;

// A token's results for a panel.
using Totals = Floats[TILES];

// Prefetches the part of a later block of the panel that matches this span of this one.
template <class Quant>
INLINE void prefetch_ahead(const Quant *tiles, int span) {
    constexpr int part = TILES * sizeof(Quant) / (Quant::SIZE / SPAN);
    // Counted from the block's end, since a tile is not read in order: its scales come first.
    const uintptr_t ahead = uintptr_t(tiles + TILES) + PREFETCH_BYTES + span * part;
    unrolled<(part + CACHE_LINE - 1) / CACHE_LINE>(
        [&](int line) ALWAYS_INLINE { prefetch<PREFETCH_INTO>(ahead + line * CACHE_LINE); });
}

// The weights from k to k + SPAN of each row, unpacked.
template <class Quant, int k>
struct Span {
    static constexpr int GROUP = Quant::GROUP, GROUPS = SPAN / GROUP;

    Words q[SPAN / 4];
    decltype(Dot<Quant>::factor(Ints{})) factors[GROUPS];

    INLINE void unpack(const Quant &tile) {
        unrolled<SPAN / 4>([&](int i) ALWAYS_INLINE { q[i] = tile.q(k + 4 * i); });
        unrolled<GROUPS>([&](int g) ALWAYS_INLINE {
            if constexpr (Quant::SIZE > SPAN)
                factors[g] = Dot<Quant>::factor(tile.scale(k + g * GROUP));
            else
                factors[g] = Dot<Quant>::factor(Ints{} + 1);
        });
    }

    // Calls use(token, group, their product) for each group, and TOKENS tokens from `first`.
    template <int TOKENS, class Use>
    INLINE void times(const Activations<Quant> *x, int first, Use use) const {
        x += first;
        unrolled<GROUPS>([&](int g) ALWAYS_INLINE {
            Ints sums[TOKENS];
            unrolled<TOKENS>([&](int t)
                                 ALWAYS_INLINE { sums[t] = Ints{} + x[t].start(k + g * GROUP); });
            unrolled<GROUP / 4 * TOKENS>([&](int n) ALWAYS_INLINE {
                const int i = g * GROUP / 4 + n / TOKENS, t = n % TOKENS;
                sums[t] = Dot<Quant>::add(sums[t], q[i], broadcast_word(x[t].q + k + 4 * i));
            });
            unrolled<TOKENS>([&](int t) ALWAYS_INLINE {
                use(first + t, g, Dot<Quant>::scaled(sums[t], factors[g]));
            });
        });
    }
};

// Adds to each token's totals its product with one block of a panel, if that is a single span.
template <class Quant, int TOKENS>
INLINE void add_small_block(const Quant *tiles, const Activations<Quant> *x, int tokens,
                            Totals *totals) {
    prefetch_ahead(tiles, 0);
    Span<Quant, 0> spans[TILES];
    Floats d[TILES];
    unrolled<TILES>([&](int i) ALWAYS_INLINE { spans[i].unpack(tiles[i]), d[i] = tiles[i].d(); });
    for (int first = 0; first < tokens; first += TOKENS)
        unrolled<TILES>([&](int i) ALWAYS_INLINE {
            spans[i].template times<TOKENS>(x, first, [&](int t, int, auto product) ALWAYS_INLINE {
                totals[t][i] = fma(to_floats(product), d[i] * x[t].d, totals[t][i]);
            });
        });
}

// The same for a block of several spans. Within it all scales are integers, so the floats are
// applied once, at its end. `next` are the activations to be used after these.
template <class Quant, int TOKENS>
INLINE void add_large_block(const Quant *tiles, const Activations<Quant> *x,
                            const Activations<Quant> *next, int tokens, Totals *totals) {
    typename Dot<Quant>::Sum sums[PASS_TOKENS][TILES];
    unrolled<Quant::SIZE / SPAN>([&](auto s) ALWAYS_INLINE {
        // Spans share words. Unless the address looks new, GCC keeps copies of them on the stack.
        asm volatile("" : "+r"(tiles));
        prefetch_ahead(tiles, s);
        Span<Quant, s * SPAN> spans[TILES];
        unrolled<TILES>([&](int i) ALWAYS_INLINE { spans[i].unpack(tiles[i]); });
        for (int first = 0; first < tokens; first += TOKENS) {
            if (s * CACHE_LINE < sizeof *next)
                unrolled<TOKENS>([&](int t) ALWAYS_INLINE {
                    prefetch<Cache::L1>(uintptr_t(next + first + t) + s * CACHE_LINE);
                });
            unrolled<TILES>([&](int i) ALWAYS_INLINE {
                const auto add = [&](int t, int group, auto product) ALWAYS_INLINE {
                    sums[t][i] = s == 0 && group == 0 ? product : sums[t][i] + product;
                };
                spans[i].template times<TOKENS>(x, first, add);
            });
        }
    });
    unrolled<TILES>([&](int i) ALWAYS_INLINE {
        const Quant &tile = tiles[i];
        const Floats d = tile.d();
        if constexpr (Quant::MINS) {
            const Floats minus_dmin = -tile.dmin();
            const Words mins[] = {tile.mins(0), tile.mins(1), tile.mins(2), tile.mins(3)};
            for (int t = 0; t < tokens; t++) {
                Ints offset = {};
                unrolled<4>([&](int j) ALWAYS_INLINE {
                    offset += multiply_shorts(mins[j], broadcast_word(x[t].sums + 2 * j));
                });
                const Floats block = fma(to_floats(sums[t][i]), d, to_floats(offset) * minus_dmin);
                totals[t][i] = fma(block, broadcast(x[t].d), totals[t][i]);
            }
        } else {
            for (int t = 0; t < tokens; t++)
                totals[t][i] = fma(to_floats(sums[t][i]), d * x[t].d, totals[t][i]);
        }
    });
}

// Sets totals[t] to the panel's product with token t, whose block b is number b * stride + t.
// A span of two groups leaves registers for half as many interleaved tokens.
template <class Quant, int TOKENS = std::max(1, INTERLEAVED_TOKENS / Span<Quant, 0>::GROUPS)>
void multiply_panel(Totals *__restrict totals, const void *panel, int64_t blocks,
                    const void *activations, int64_t stride, int tokens) {
    static_assert(sizeof(Quant) == LANES * Quant::BLOCK_BYTES);
    const auto *tiles = static_cast<const Quant *>(panel);
    const auto *x = static_cast<const Activations<Quant> *>(activations);
    if (tokens % TOKENS) {
        // Taking the remainder apart unpacks the weights twice, which only a long pass repays.
        const int interleaved = tokens > PASS_TOKENS / 2 ? tokens - tokens % TOKENS : 0;
        multiply_panel<Quant, 1>(totals + interleaved, panel, blocks, x + interleaved, stride,
                                 tokens - interleaved);
        if (!interleaved)
            return;
        tokens = interleaved;
    }
    // Knowing this, the compiler drops a test from each loop over tokens.
    if (tokens < 1)
        __builtin_unreachable();
    std::memset(totals, 0, tokens * sizeof(Totals));
    for (int64_t b = 0; b < blocks; b++, tiles += TILES) {
        const int64_t next = b + 1 < blocks ? b + 1 : 0;
        if constexpr (Quant::SIZE == SPAN)
            add_small_block<Quant, TOKENS>(tiles, x + b * stride, tokens, totals);
        else
            add_large_block<Quant, TOKENS>(tiles, x + b * stride, x + next * stride, tokens,
                                           totals);
    }
}

} // namespace fireside
