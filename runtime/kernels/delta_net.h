// The gated delta net (GATED_DELTA_NET), which is the recurrent layer of Qwen's hybrids.
//
// A head's state is a square matrix S. For each token, with a decay a = exp(gate):
//
//   delta = beta * (value - a * S key);   S = a * S + delta key^T;   output = S query / sqrt(size)
//
// No row of S depends on another. So LANES rows at a time stay in the L1 cache while every token
// passes by, and the state is read from memory once and written once.
#pragma once

#include <cmath>

#include "quads.h"
#include "states.h"

namespace fireside {

class DeltaNet {
    static constexpr int64_t MAX_SIZE = 256;
    // LANES columns of LANES rows of a state.
    using Square = Floats[LANES];

  public:
    static bool supports(const ggml_tensor *op) {
        if (op->op != GGML_OP_GATED_DELTA_NET)
            return false;
        const ggml_tensor *q = op->src[NET_QUERIES], *k = op->src[NET_KEYS];
        const ggml_tensor *v = op->src[NET_VALUES];
        return op->src[NET_GATES]->ne[0] == 1 && v->ne[0] % LANES == 0 && v->ne[0] <= MAX_SIZE &&
               q->ne[3] == v->ne[3] && k->ne[3] == v->ne[3];
    }

    DeltaNet(const ggml_tensor *op, int, Workspace &)
        : op(op), q(op->src[NET_QUERIES]), k(op->src[NET_KEYS]), v(op->src[NET_VALUES]),
          size(v->ne[0]), heads(v->ne[1]), tokens(v->ne[2]), sequences(v->ne[3]),
          snapshots(load<int32_t>(op->op_params)), scale(1 / std::sqrt(float(size))) {}

    void compute(const ggml_compute_params &thread) const {
        if (thread.ith == 0 && write_back_of(op))
            write_back_of(op)->extra = const_cast<ggml_tensor *>(op);
        share_tasks(thread, sequences * heads, [&](int64_t task) {
            for (int64_t row = 0; row < size; row += LANES)
                run(task / heads, task % heads, row);
        });
        _mm_sfence();
    }

  private:
    const ggml_tensor *op, *q, *k, *v;
    int64_t size, heads, tokens, sequences, snapshots;
    float scale;

    // The result holds the outputs, and then the snapshots unless they go to the cache.
    float *snapshot_of(int64_t sequence, int64_t snapshot) const {
        if (write_back_of(op))
            return row_of<float>(write_back_of(op), sequence, snapshot);
        return row_of<float>(op, 0) + ggml_nelements(v) +
               (snapshot * sequences + sequence) * heads * size * size;
    }

    // Takes LANES rows of a head's state through all tokens.
    void run(int64_t sequence, int64_t head, int64_t row) const {
        Square squares[MAX_SIZE / LANES];
        const int64_t offset = (head * size + row) * size;
        const float *state = StateGather::state_of(op, sequence) + offset;
        for_each_vector(squares, [&](Floats &vector, int64_t at) ALWAYS_INLINE {
            prefetch<Cache::L2>(uintptr_t(state + LANES * size + at));
            vector = load<Floats>(state + at);
        });
        const auto input = [&](DeltaNetSource which, int64_t token) ALWAYS_INLINE {
            return row_of<float>(op->src[which], head % op->src[which]->ne[1], token, sequence);
        };
        float *outputs = row_of<float>(op, 0) + (sequence * tokens * heads + head) * size + row;
        for (int64_t token = 0; token < tokens; token++) {
            const float *key = input(NET_KEYS, token), *query = input(NET_QUERIES, token);
            const float *value = input(NET_VALUES, token) + row;
            float *output = outputs + token * heads * size;
            // One token's inputs lie too far from the next one's for the processor to foresee.
            for (int64_t at = 0; at < size * 4; at += CACHE_LINE) {
                prefetch<Cache::L1>(uintptr_t(key) + 2 * k->nb[2] + at);
                prefetch<Cache::L1>(uintptr_t(query) + 2 * q->nb[2] + at);
            }
            prefetch<Cache::L1>(uintptr_t(value) + 2 * v->nb[2]);
            prefetch<Cache::L1>(uintptr_t(output) + 2 * heads * size * 4);

            const float decay = std::exp(*input(NET_GATES, token));
            float delta[LANES];
            store(delta,
                  *input(NET_BETAS, token) * (load<Floats>(value) - decay * times(squares, key)));
            store(output, update(squares, decay, delta, key, query) * scale);

            // A step with more tokens than snapshots cannot be undone, so it needs only the last.
            if (const int64_t back = tokens - 1 - token; back == 0 || tokens <= snapshots) {
                float *snapshot = snapshot_of(sequence, back) + offset;
                for_each_vector(squares, [&](Floats &vector, int64_t at)
                                             ALWAYS_INLINE { stream(snapshot + at, vector); });
            }
        }
    }

    // Calls visit(vector, its place in the rows as the cache stores them), in the order of those.
    template <class Visit>
    INLINE void for_each_vector(Square *squares, Visit visit) const {
        for (int r = 0; r < LANES; r++)
            for (int64_t i = 0; i < size; i += LANES)
                visit(squares[i / LANES][r], r * size + i);
    }

    INLINE Floats times(const Square *square, const float *key) const {
        Square sums = {};
        for (int64_t i = 0; i < size; i += LANES, square++) {
            const Floats keys = load<Floats>(key + i);
            unrolled<LANES>([&](int r)
                                ALWAYS_INLINE { sums[r] = fma((*square)[r], keys, sums[r]); });
        }
        return sum_each(sums);
    }

    // Returns the new rows times the query. `volatile` has each delta broadcast from memory, since
    // the sums leave no registers to hold them.
    INLINE Floats update(Square *square, float decay, const volatile float *delta, const float *key,
                         const float *query) const {
        Square sums = {};
        for (int64_t i = 0; i < size; i += LANES, square++) {
            const Floats keys = load<Floats>(key + i), queries = load<Floats>(query + i);
            unrolled<LANES>([&](int r) ALWAYS_INLINE {
                (*square)[r] = fma(broadcast(delta[r]), keys, decay * (*square)[r]);
                sums[r] = fma((*square)[r], queries, sums[r]);
            });
        }
        return sum_each(sums);
    }
};

} // namespace fireside
