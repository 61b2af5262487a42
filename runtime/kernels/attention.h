// Flash attention over an f16 or q8_0 KV cache (FLASH_ATTN_EXT), for steps of any number of tokens.
//
// Below 64 tokens, ggml walks the whole cache once for each query of each head, reading a small
// slice of every cell. Here a block of cells is read once, in the order in which it lies in memory,
// and serves every query that needs it: all the step's tokens, and all heads that share a KV head.
//
// In a decode step, a token's arithmetic depends neither on the other tokens nor on the threads.
// Otherwise a draft would change the rounding, and with it a greedy reply at a near tie.
#pragma once

#include <cmath>

#include "mask.h"
#include "softmax.h"

namespace fireside {

class Attention {
    // The floats of a task's queries and results, which should stay in the L2 cache.
    static constexpr int64_t TASK_FLOATS = 64 * 1024;
    static constexpr int TASKS_PER_THREAD = 4;
    // The most tokens that a sequence has in a decode step: its own, and the longest draft.
    static constexpr int64_t DECODE_TOKENS = 33;

    enum Source { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LISTS };
    enum Parameter { SCALE, ALIBI, SOFT_CAP };

  public:
    static bool supports(const ggml_tensor *op) {
        if (op->op != GGML_OP_FLASH_ATTN_EXT)
            return false;
        const ggml_tensor *q = op->src[QUERIES], *k = op->src[KEYS], *v = op->src[VALUES];
        const ggml_tensor *mask = op->src[MASK];
        const auto is_readable = [](const ggml_tensor *cache) {
            return (cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0) &&
                   cache->ne[0] % GEMM_COLUMNS == 0 && cache->ne[0] <= MAX_HEAD_DIM;
        };
        if (mask &&
            (mask->type != GGML_TYPE_F16 || mask->ne[2] != 1 || mask->ne[0] != columns_of(op)))
            return false;
        return q->type == GGML_TYPE_F32 && is_readable(k) && is_readable(v) && k->type == v->type &&
               k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && parameter(op, ALIBI) == 0 &&
               parameter(op, SOFT_CAP) == 0 && !ggml_is_empty(op) && !ggml_is_empty(k);
    }

    Attention(const ggml_tensor *op, int threads, Workspace &space)
        : op(op), q(op->src[QUERIES]), k(op->src[KEYS]), v(op->src[VALUES]),
          columns(columns_of(op)), key_dim(k->ne[0]), value_dim(v->ne[0]), tokens(q->ne[1]),
          kv_heads(k->ne[2]), gqa_ratio(q->ne[2] / kv_heads), sequences(q->ne[3]),
          queries(ggml_nrows(q)) {
        // A task takes as many tokens as fit, and then as many heads as leave no thread idle.
        const int64_t max_queries = std::max(gqa_ratio, TASK_FLOATS / (key_dim + value_dim));
        task_tokens = std::clamp<int64_t>(max_queries / gqa_ratio, 1, tokens);
        const int64_t head_groups = sequences * divide_up(tokens, task_tokens) * kv_heads;
        const int64_t target_tasks = threads * TASKS_PER_THREAD;
        if (tokens <= DECODE_TOKENS || head_groups < target_tasks)
            while (split_start(splits) < columns)
                splits++;
        const int64_t max_heads = std::min(kv_heads, max_queries / (task_tokens * gqa_ratio));
        task_heads = std::clamp<int64_t>(head_groups * splits / target_tasks, 1, max_heads);

        softmaxes = space.take<Softmax>(splits * queries);
        sums = space.take<float>(splits * queries * value_dim);
        scratch_size = (max_queries + CELLS) * key_dim + CELLS * std::max(key_dim, value_dim);
        scratch = space.take<float>(threads * scratch_size);
    }

    void compute(const ggml_compute_params &thread) const {
        const int64_t head_parts = divide_up(kv_heads, task_heads);
        const int64_t token_parts = divide_up(tokens, task_tokens);
        share_tasks(thread, head_parts * token_parts * splits * sequences, [&](int64_t number) {
            Task task;
            task.head = number % head_parts * task_heads;
            task.heads = std::min(task_heads, kv_heads - task.head);
            number /= head_parts;
            task.token = number % token_parts * task_tokens;
            task.tokens = std::min(task_tokens, tokens - task.token);
            number /= token_parts;
            // The longest first, so that the threads end together.
            task.split = splits - 1 - number % splits;
            task.sequence = number / splits;
            task.keys = scratch + thread.ith * scratch_size;
            task.values = task.keys + CELLS * key_dim;
            task.queries = task.values + CELLS * std::max(key_dim, value_dim);
            k->type == GGML_TYPE_F16 ? run<F16Cache>(task) : run<Q8Cache>(task);
        });
        ggml_barrier(thread.threadpool);
        const auto [first, end] = share_of(thread, queries);
        for (int64_t i = first; i < end; i++)
            finish(i);
    }

  private:
    const ggml_tensor *op, *q, *k, *v;
    int64_t columns;
    // `gqa_ratio` query heads use each KV head.
    int64_t key_dim, value_dim, tokens, kv_heads, gqa_ratio, sequences, queries;
    int64_t task_tokens, task_heads, splits = 1, scratch_size;
    // For each split and query, in the order of `query_index`: its weights, and its weighted
    // values.
    Softmax *softmaxes;
    float *sums, *scratch;

    struct Task {
        int64_t sequence, split, token, tokens, head, heads;
        // As floats: one head of a block of cells, with the keys transposed, and the task's
        // queries.
        float *keys, *values, *queries;
    };

    // A task's visit to its head number `h` in a block of cells.
    struct Visit {
        const Task &task;
        const Mask &mask;
        const MaskBlock &block;
        int h;
    };

    static int64_t columns_of(const ggml_tensor *op) {
        return op->src[CELL_LISTS] ? op->src[CELL_LISTS]->ne[0] : op->src[KEYS]->ne[1];
    }

    // Threads share the cells in splits: eight of 512 cells, and then four for each doubling.
    static int64_t split_start(int64_t split) {
        return 512 * (split < 4 ? split : (4 + split % 4) << (split / 4 - 1));
    }

    static float parameter(const ggml_tensor *op, Parameter which) {
        return load<float>(op->op_params + which);
    }

    // The first of a token's queries for a KV head.
    int64_t query_index(int64_t sequence, int64_t head, int64_t token) const {
        return ((sequence * kv_heads + head) * tokens + token) * gqa_ratio;
    }

    int64_t first_result(const Task &task, int64_t head) const {
        return task.split * queries + query_index(task.sequence, head, task.token);
    }

    // Clears the task's results, and copies its queries.
    void begin(const Task &task) const {
        const int64_t rows = task.tokens * gqa_ratio;
        const float scale = parameter(op, SCALE) * LOG2_E;
        for (int64_t h = 0; h < task.heads; h++) {
            const int64_t head = task.head + h;
            std::fill_n(softmaxes + first_result(task, head), rows, Softmax{});
            std::fill_n(sums + first_result(task, head) * value_dim, rows * value_dim, 0.0f);
            for (int64_t r = 0; r < rows; r++) {
                const float *query = row_of<float>(q, task.token + r / gqa_ratio,
                                                   head * gqa_ratio + r % gqa_ratio, task.sequence);
                for (int64_t i = 0; i < key_dim; i += LANES)
                    store(task.queries + (h * rows + r) * key_dim + i,
                          load<Floats>(query + i) * scale);
            }
        }
    }

    template <class Type>
    void run(const Task &task) const {
        begin(task);
        const Mask mask(op->src[MASK], op->src[CELL_LISTS], columns, task.sequence, task.token,
                        task.tokens);
        const int64_t end = task.split + 1 < splits ? split_start(task.split + 1) : columns;
        const int64_t stream = task.sequence / (sequences / k->ne[3]);
        MaskBlock block = mask.next_block(split_start(task.split), end);
        while (block.column < end) {
            const MaskBlock next = mask.next_block(block.column + CELLS, end);
            for (int h = 0; h < task.heads; h++) {
                const auto cells_of = [&](const ggml_tensor *cache) ALWAYS_INLINE {
                    return HeadCells<Type>(cache, row_of<uint8_t>(cache, 0, task.head, stream), h,
                                           task.heads, block.cells, next.cells);
                };
                const Visit visit = {task, mask, block, h};
                if (tokens <= DECODE_TOKENS)
                    attend_directly(visit, cells_of(k), cells_of(v));
                else
                    attend_through_copy(visit, cells_of(k), cells_of(v));
            }
            block = next;
        }
    }

    // Memory is the limit here, so the cache is read in place, and each read has its prefetch.
    template <class Head>
    void attend_directly(const Visit &visit, const Head &keys, const Head &values) const {
        const int64_t rows = visit.task.tokens * gqa_ratio;
        for_each_row_block<TRANSPOSED_ROWS>(rows, [&](int64_t first, auto height) {
            const auto reader = [](const Head &head) ALWAYS_INLINE {
                return [&](int cell, int64_t i) ALWAYS_INLINE {
                    head.prefetch_ahead(cell, i);
                    return head.read(cell, i);
                };
            };
            const auto score = [&](float *scores, const float *queries) ALWAYS_INLINE {
                gemm_transposed<height>(scores, queries, reader(keys), key_dim, CELLS);
            };
            attend<height>(visit, first, score, reader(values));
        });
    }

    // Arithmetic is the limit here, so the keys are transposed once for all queries.
    template <class Head>
    void attend_through_copy(const Visit &visit, const Head &keys, const Head &values) const {
        const Task &task = visit.task;
        keys.copy(task.values);
        for (int cell = 0; cell < CELLS; cell += LANES)
            transpose(task.keys + cell, CELLS, task.values + cell * key_dim, key_dim, key_dim);
        values.copy(task.values);

        const int64_t rows = task.tokens * gqa_ratio;
        int prefetched = 0;
        for_each_row_block<GEMM_ROWS>(rows, [&](int64_t first, auto height) {
            for (; prefetched * rows < (first + height) * CELLS; prefetched++)
                keys.prefetch_ahead(prefetched), values.prefetch_ahead(prefetched);
            attend_to_copy<height>(visit, first);
        });
    }

    template <int ROWS>
    void attend_to_copy(const Visit &visit, int64_t first) const {
        const auto reader = [](const float *matrix, int64_t width) ALWAYS_INLINE {
            return [=](int64_t row, int64_t column) ALWAYS_INLINE {
                const float *at = matrix + row * width + column;
                return VectorPair{load<Floats>(at), load<Floats>(at + LANES)};
            };
        };
        const auto score = [&](float *scores, const float *queries) ALWAYS_INLINE {
            gemm<ROWS>(scores, queries, reader(visit.task.keys, CELLS), key_dim, CELLS);
        };
        attend<ROWS>(visit, first, score, reader(visit.task.values, value_dim));
    }

    // Adds a block's weighted values to the results of ROWS queries, from number `first`.
    template <int ROWS, class Score, class Read>
    INLINE void attend(const Visit &visit, int64_t first, Score score, Read read_values) const {
        const auto &[task, mask, block, h] = visit;
        alignas(CACHE_LINE) float scores[ROWS][CELLS];
        Floats highest = broadcast(-INFINITY);
        for (int r = 0; r < ROWS; r++) {
            Mask::Row row = {};
            if (!block.all_zero)
                row = mask.row(uint32_t(first + r) / uint32_t(gqa_ratio), block.column);
            for (int i = 0; i < CELLS; i += LANES) {
                const Floats bias = to_floats(load<Halves>((int16_t *)&row + i)) * LOG2_E;
                store(scores[r] + i, bias);
                highest = max(highest, bias);
            }
        }
        if (!any_above(highest, -INFINITY))
            return;
        score(scores[0], task.queries + (h * task.tokens * gqa_ratio + first) * key_dim);
        const int64_t result = first_result(task, task.head + h) + first;
        for (int r = 0; r < ROWS; r++)
            softmaxes[result + r].update<CELLS>(scores[r], sums + (result + r) * value_dim,
                                                value_dim);
        gemm<ROWS>(sums + result * value_dim, scores[0], read_values, CELLS, value_dim);
    }

    // Joins a query's splits, and divides by the sum of all its weights.
    void finish(int64_t query) const {
        const int64_t token = query / gqa_ratio % tokens, kv_head = query / gqa_ratio / tokens;
        const int64_t head = kv_head % kv_heads * gqa_ratio + query % gqa_ratio;
        // A sink is a score that has no value: it only takes weight from the others.
        const ggml_tensor *sinks = op->src[SINKS];
        const float sink = sinks ? row_of<float>(sinks, 0)[head] * LOG2_E : -INFINITY;
        float max_score = sink;
        for (int64_t i = query; i < splits * queries; i += queries)
            max_score = std::max(max_score, softmaxes[i].max_score);
        const auto weight = [&](float score) { return exp2(broadcast(score - max_score))[0]; };
        float total = weight(sink);
        for (int64_t i = query; i < splits * queries; i += queries)
            total += sum_lanes(softmaxes[i].totals) * weight(softmaxes[i].max_score);

        float *out = row_of<float>(op, head, token, kv_head / kv_heads);
        std::fill_n(out, value_dim, 0.0f);
        for (int64_t i = query; total != 0 && i < splits * queries; i += queries) {
            const Floats split_weight = broadcast(weight(softmaxes[i].max_score) / total);
            for (int64_t j = 0; j < value_dim; j += LANES)
                store(out + j, fma(load<Floats>(sums + i * value_dim + j), split_weight,
                                   load<Floats>(out + j)));
        }
    }
};

} // namespace fireside
