// Flash attention over a 16-bit KV cache (FLASH_ATTN_EXT), for steps of any number of tokens.
//
// Below 64 tokens, ggml walks the whole cache once for each query of each head, reading a small
// slice of every cell. Here a block of cells is read once, in the order in which it lies in memory,
// and serves every query that needs it: all the step's tokens, and all heads that share a KV head.
#pragma once

#include <cmath>

#include "cells.h"
#include "gemm.h"
#include "softmax.h"

namespace fireside {

class Attention {
    // The floats of a task's queries and results, which should stay in the L2 cache.
    static constexpr int64_t TASK_FLOATS = 32 * 1024;
    static constexpr int TASKS_PER_THREAD = 4;
    // Fewer cells than this are not worth sharing among threads.
    static constexpr int64_t SPLIT_CELLS = 256;
    static constexpr uint16_t MASKED = 0xfc00; // Minus infinity.

    enum Source { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LISTS };
    enum Parameter { SCALE, ALIBI, SOFT_CAP };

  public:
    static bool supports(const ggml_tensor *op) {
        if (op->op != GGML_OP_FLASH_ATTN_EXT)
            return false;
        const ggml_tensor *q = op->src[QUERIES], *k = op->src[KEYS], *v = op->src[VALUES];
        const ggml_tensor *mask = op->src[MASK], *lists = op->src[CELL_LISTS];
        return q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 &&
               k->ne[0] % LANES == 0 && v->ne[0] % GEMM_COLUMNS == 0 &&
               std::max(k->ne[0], v->ne[0]) <= MAX_HEAD_DIM && k->ne[2] == v->ne[2] &&
               k->ne[3] == v->ne[3] && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 &&
               mask->ne[0] == (lists ? lists->ne[0] : k->ne[1]) && mask->ne[0] % CELLS == 0 &&
               parameter(op, ALIBI) == 0 && parameter(op, SOFT_CAP) == 0 && !ggml_is_empty(op);
    }

    Attention(const ggml_tensor *op, int threads, Workspace &space)
        : op(op), q(op->src[QUERIES]), k(op->src[KEYS]), v(op->src[VALUES]), mask(op->src[MASK]),
          key_dim(k->ne[0]), value_dim(v->ne[0]), tokens(q->ne[1]), kv_heads(k->ne[2]),
          gqa_ratio(q->ne[2] / kv_heads), sequences(q->ne[3]), queries(ggml_nrows(q)) {
        // A task takes as many tokens as fit, and then as many heads. If that leaves threads idle,
        // the cells are split among tasks, and failing that the heads.
        const int64_t max_queries = std::max(gqa_ratio, TASK_FLOATS / (key_dim + value_dim));
        task_tokens = std::clamp<int64_t>(max_queries / gqa_ratio, 1, tokens);
        task_heads = std::clamp<int64_t>(max_queries / (task_tokens * gqa_ratio), 1, kv_heads);
        const int64_t target_tasks = threads > 1 ? threads * TASKS_PER_THREAD : 1;
        const int64_t token_groups = sequences * divide_up(tokens, task_tokens);
        splits =
            std::clamp<int64_t>(target_tasks / (token_groups * divide_up(kv_heads, task_heads)), 1,
                                divide_up(mask->ne[0], SPLIT_CELLS));
        task_heads =
            std::clamp<int64_t>(kv_heads * token_groups * splits / target_tasks, 1, task_heads);

        softmaxes = space.take<Softmax>(splits * queries);
        sums = space.take<float>(splits * queries * value_dim);
        scratch_size = (max_queries + CELLS) * key_dim + CELLS * value_dim;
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
            task.split = number % splits;
            task.sequence = number / splits;
            task.keys = scratch + thread.ith * scratch_size;
            task.values = task.keys + CELLS * key_dim;
            task.queries = task.values + CELLS * value_dim;
            run(task);
        });
        ggml_barrier(thread.threadpool);
        for (int64_t i = queries * thread.ith / thread.nth;
             i < queries * (thread.ith + 1) / thread.nth; i++)
            finish(i);
    }

  private:
    const ggml_tensor *op, *q, *k, *v, *mask;
    // `gqa_ratio` query heads use each KV head.
    int64_t key_dim, value_dim, tokens, kv_heads, gqa_ratio, sequences, queries;
    int64_t task_tokens, task_heads, splits, scratch_size;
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

    // The cells that a block of the mask's columns stands for.
    struct Block {
        int64_t column;
        Cells cells;
    };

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

    const uint16_t *mask_row(const Task &task, int64_t token) const {
        return row_of<uint16_t>(mask, task.token + token, 0, task.sequence % mask->ne[3]);
    }

    void run(const Task &task) const {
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

        const int64_t blocks = mask->ne[0] / CELLS,
                      end = blocks * (task.split + 1) / splits * CELLS;
        const int64_t stream = task.sequence / (sequences / k->ne[3]);
        CellReader keys(k, stream, task.head, task.heads), values(v, stream, task.head, task.heads);
        Block block = next_block(task, blocks * task.split / splits * CELLS, end);
        while (block.column < end) {
            const Block next = next_block(task, block.column + CELLS, end);
            keys.begin(block.cells, next.cells);
            values.begin(block.cells, next.cells);
            for (int64_t h = 0; h < task.heads; h++) {
                keys.read_transposed(task.keys, h);
                values.read(task.values, h);
                for_each_row_block(rows, [&](int64_t first, auto height) {
                    attend<height>(task, block, h, first);
                });
            }
            block = next;
        }
    }

    // The first block from `column` on that any of the task's tokens may see; or one at `end`.
    Block next_block(const Task &task, int64_t column, int64_t end) const {
        using Mask = int16_t __attribute__((vector_size(2 * CELLS)));
        const ggml_tensor *lists = op->src[CELL_LISTS];
        Block block;
        block.cells.fill(-1);
        for (block.column = column; block.column < end; block.column += CELLS) {
            Mask visible = {}, row;
            for (int64_t t = 0; t < task.tokens; t++) {
                std::memcpy(&row, mask_row(task, t) + block.column, sizeof row);
                visible |= row ^ int16_t(MASKED);
            }
            if (const Mask none = {}; std::memcmp(&visible, &none, sizeof visible) == 0)
                continue;
            for (int64_t i = 0, at = block.column; i < CELLS; i++, at++)
                if (visible[i])
                    block.cells[i] = lists ? row_of<int32_t>(lists, task.sequence)[at] : at;
            break;
        }
        return block;
    }

    // Adds a block's weighted values to ROWS queries of the task's head number h.
    template <int ROWS>
    void attend(const Task &task, const Block &block, int64_t h, int64_t first) const {
        // The scores start from the mask, which is zero or minus infinity in most models.
        alignas(CACHE_LINE) float scores[ROWS][CELLS];
        Floats highest = broadcast(-INFINITY);
        for (int r = 0; r < ROWS; r++) {
            const uint16_t *row =
                mask_row(task, uint32_t(first + r) / uint32_t(gqa_ratio)) + block.column;
            for (int i = 0; i < CELLS; i += LANES) {
                const Floats bias = to_floats(load<Halves>(row + i)) * LOG2_E;
                store(scores[r] + i, bias);
                highest = max(highest, bias);
            }
        }
        if (!any_above(highest, -INFINITY))
            return;
        const float *query_rows = task.queries + (h * task.tokens * gqa_ratio + first) * key_dim;
        const int64_t result = first_result(task, task.head + h) + first;
        gemm<ROWS>(scores[0], query_rows, task.keys, key_dim, CELLS);
        for (int r = 0; r < ROWS; r++)
            softmaxes[result + r].update<CELLS>(scores[r], sums + (result + r) * value_dim,
                                                value_dim);
        gemm<ROWS>(sums + result * value_dim, scores[0], task.values, CELLS, value_dim);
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
            total += softmaxes[i].total() * weight(softmaxes[i].max_score);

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
