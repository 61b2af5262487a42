// A whole matrix product, dense (MUL_MAT) or by experts (MUL_MAT_ID), shared among threads.
//
// The two differ only in their routing: which matrix multiplies which of the input's rows.
#pragma once

#include "formats.h"
#include "work.h"

namespace fireside {

// An input row, and where its product goes.
struct Route {
    const float *in;
    float *out;
};

// The routes that go through one matrix. A dense product has one such batch.
struct Batch {
    int64_t matrix, first, count;
};

class Product {
    // Several tasks for each thread even out their speeds.
    static constexpr int TASKS_PER_THREAD = 4;
    // When there are several passes, a task's weights should stay in the L2 cache between them.
    static constexpr int64_t CACHED_BYTES = 256 * 1024;

  public:
    Product(const ggml_tensor *op, int threads, Workspace &space)
        : op(op), weights(op->src[0]), input(op->src[1]), format(*format_of(weights)),
          blocks(weights->ne[0] / format.block_size), panel_bytes(PANEL_ROWS * weights->nb[1]),
          rows(ggml_nrows(op)) {
        routes = space.take<Route>(rows);
        batches = space.take<Batch>(weights->ne[2]);
        batch_count = space.take<int64_t>(1);
        activations = space.take<uint8_t>(rows * blocks * format.activation_bytes);
        tail_panels = space.take<uint8_t>(threads * panel_bytes);
    }

    void compute(const ggml_compute_params &thread) const {
        if (op->op == GGML_OP_MUL_MAT) {
            const Batch all = {0, 0, rows};
            return run(thread, &all, 1);
        }
        if (thread.ith == 0)
            sort_by_expert();
        ggml_barrier(thread.threadpool);
        if (*batch_count)
            run(thread, batches, *batch_count);
    }

  private:
    const ggml_tensor *op, *weights, *input;
    const Format &format;
    int64_t blocks, panel_bytes, rows;
    // The experts' routes and batches.
    Route *routes;
    Batch *batches;
    int64_t *batch_count;
    uint8_t *activations;
    // A panel for each thread, in which to pack the rows that a matrix has left over.
    uint8_t *tail_panels;

    Route route(int64_t row) const {
        if (op->op == GGML_OP_MUL_MAT_ID)
            return routes[row];
        return {nth_row<float>(input, row), nth_row<float>(op, row)};
    }

    // The same block of every row lies together, since a pass reads them in turn.
    uint8_t *activations_at(int64_t row, int64_t block) const {
        return activations + (block * rows + row) * format.activation_bytes;
    }

    // A counting sort, after which each expert's weights are read once for all of its tokens.
    void sort_by_expert() const {
        const ggml_tensor *ids = op->src[2];
        const int64_t experts = weights->ne[2];
        const auto for_each_choice = [&](auto visit) {
            for (int64_t token = 0; token < ids->ne[1]; token++)
                for (int64_t slot = 0; slot < ids->ne[0]; slot++)
                    visit(row_of<int32_t>(ids, token)[slot], slot, token);
        };
        std::fill_n(batches, experts, Batch{});
        for_each_choice([&](int32_t expert, int64_t slot, int64_t token) {
            GGML_ASSERT(expert >= -1 && expert < experts);
            if (expert >= 0)
                batches[expert].count++;
            else // The slot is skipped.
                std::fill_n(row_of<float>(op, slot, token), op->ne[0], 0.0f);
        });
        for (int64_t expert = 0, first = 0; expert < experts; expert++)
            first += std::exchange(batches[expert], Batch{expert, first, 0}).count;
        for_each_choice([&](int32_t expert, int64_t slot, int64_t token) {
            // A token's experts either share one input row, or have one each.
            if (expert >= 0)
                routes[batches[expert].first + batches[expert].count++] = {
                    row_of<float>(input, slot % input->ne[1], token),
                    row_of<float>(op, slot, token)};
        });
        const auto idle = [](const Batch &batch) { return batch.count == 0; };
        *batch_count = std::remove_if(batches, batches + experts, idle) - batches;
    }

    void run(const ggml_compute_params &thread, const Batch *batches, int64_t count) const {
        const int64_t routed = batches[count - 1].first + batches[count - 1].count;
        const auto [begin, end] = share_of(thread, routed * blocks);
        quantize(begin, end);

        // A task is a run of the batches' panels. The first has twice the mean length, and they
        // shrink from there, so that threads seldom start a new run and yet end together.
        const int64_t panels = divide_up(weights->ne[1], PANEL_ROWS), total = count * panels;
        int64_t tasks = thread.nth * TASKS_PER_THREAD;
        if (routed > PASS_TOKENS)
            tasks = std::max(tasks, divide_up(2 * total * panel_bytes, CACHED_BYTES));
        const auto start = [&](int64_t task) {
            return total - total * (tasks - task) * (tasks - task) / (tasks * tasks);
        };
        share_tasks(thread, tasks, [&](int64_t task) {
            for (int64_t at = start(task), left = start(task + 1) - at; left > 0;) {
                const int64_t first = at % panels, length = std::min(left, panels - first);
                multiply(batches[at / panels], first, first + length,
                         tail_panels + thread.ith * panel_bytes);
                at += length, left -= length;
            }
        });
    }

    // Rounds the input's blocks from `begin` to `end`, counted row by row.
    void quantize(int64_t begin, int64_t end) const {
        for (int64_t row = begin / blocks; row * blocks < end; row++) {
            const int64_t first = std::max<int64_t>(0, begin - row * blocks);
            format.quantize(activations_at(row, first), route(row).in + first * format.block_size,
                            std::min(blocks, end - row * blocks) - first, rows);
        }
    }

    void multiply(const Batch &batch, int64_t first_panel, int64_t end_panel,
                  uint8_t *tail_panel) const {
        const uint8_t *matrix = row_of<uint8_t>(weights, 0, batch.matrix);
        // The tile loop's prefetches begin further on.
        for (int at = 0; at < PREFETCH_BYTES * 3 / 2; at += CACHE_LINE)
            prefetch<PREFETCH_INTO>(uintptr_t(matrix + first_panel * panel_bytes) + at);
        const int64_t full_panels = weights->ne[1] / PANEL_ROWS,
                      tail_rows = weights->ne[1] % PANEL_ROWS;
        if (end_panel > full_panels) {
            std::memset(tail_panel, 0, panel_bytes);
            format.pack(tail_panel, matrix + full_panels * panel_bytes, blocks, tail_rows);
        }
        // The passes are of equal size, since a short one unpacks as many weights as a full one.
        const int64_t passes = divide_up(batch.count, PASS_TOKENS);
        // All but the last have a number of tokens that can be interleaved.
        const int64_t sets = divide_up(batch.count, INTERLEAVED_TOKENS);
        const auto start = [&](int64_t pass) {
            return batch.first + std::min(batch.count, sets * pass / passes * INTERLEAVED_TOKENS);
        };
        for (int64_t pass = 0; pass < passes; pass++) {
            const int64_t first = start(pass);
            const int tokens = start(pass + 1) - first;
            float *out[PASS_TOKENS];
            for (int t = 0; t < tokens; t++)
                out[t] = route(first + t).out;
            for (int64_t p = first_panel; p < end_panel; p++) {
                // Each token's results go to a page of their own, which a store would wait for.
                for (int t = 0; t < tokens; t++)
                    for (int i = 0; i < PANEL_ROWS; i += LANES)
                        prefetch<Cache::L2>(uintptr_t(out[t] + p * PANEL_ROWS + i));
                Totals totals[PASS_TOKENS];
                format.multiply(totals, p < full_panels ? matrix + p * panel_bytes : tail_panel,
                                blocks, activations_at(first, 0), rows, tokens);
                for (int t = 0; t < tokens; t++)
                    if (p < full_panels)
                        std::memcpy(out[t] + p * PANEL_ROWS, totals[t], sizeof(Totals));
                    else
                        std::memcpy(out[t] + p * PANEL_ROWS, totals[t], tail_rows * sizeof(float));
            }
        }
    }
};

} // namespace fireside
