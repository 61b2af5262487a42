// Reading the KV cache, a block of cells at a time. A cell holds one token's heads side by side.
#pragma once

#include <algorithm>
#include <array>

#include "work.h"

namespace fireside {

constexpr int CELLS = 32;
constexpr int64_t MAX_HEAD_DIM = 1024;

// The cells of a block, with -1 for each that no query may look at.
using Cells = std::array<int32_t, CELLS>;

// Turns the keys or the values of some heads into floats, and meanwhile prefetches the next
// block. One head is a small slice of each cell, and strided reads from memory are slow. So the
// prefetches do not follow the reads: they run through the next block in address order.
class CellReader {
  public:
    CellReader(const ggml_tensor *cache, int64_t stream, int64_t first_head, int64_t heads)
        : first(uintptr_t(row_of<char>(cache, 0, first_head, stream))), size(cache->ne[0]),
          cell_bytes(cache->nb[1]), head_bytes(cache->nb[2]), bytes_per_cell(heads * size * 2) {}

    void begin(const Cells &block, const Cells &next) {
        cells = block, next_cells = next;
        prefetched_cells = prefetched_bytes = 0;
    }

    // to[cell][i], for the head with this number among ours.
    void read(float *to, int64_t head) {
        const Rows from = rows(head);
        for (int cell = 0; cell < CELLS; cell++) {
            for (int64_t i = 0; i < size; i += LANES)
                store(to + cell * size + i, to_floats(load<Halves>(from[cell] + i)));
            prefetch_ahead(2 * size);
        }
    }

    // to[i][cell]
    void read_transposed(float *to, int64_t head) {
        const Rows from = rows(head);
        for (int64_t i = 0; i < size; i += 8)
            for (int cell = 0; cell < CELLS; cell += LANES) {
                Halves columns[8];
                load_columns(&from[cell], i, columns);
                unrolled<8>([&](int j) ALWAYS_INLINE {
                    store(to + (i + j) * CELLS + cell, to_floats(columns[j]));
                });
                prefetch_ahead(sizeof columns);
            }
    }

  private:
    using Rows = std::array<const uint16_t *, CELLS>;

    uintptr_t first;
    int64_t size, cell_bytes, head_bytes, bytes_per_cell;
    Cells cells, next_cells;
    // How far into the next block the prefetches have come.
    int64_t prefetched_cells, prefetched_bytes;

    // A cell that is not ours may hold anything, infinities too, so zeros stand in for it.
    INLINE Rows rows(int64_t head) const {
        static constexpr uint16_t ZEROS[MAX_HEAD_DIM] = {};
        Rows rows;
        for (int i = 0; i < CELLS; i++) {
            const uintptr_t row = first + cells[i] * cell_bytes + head * head_bytes;
            rows[i] = cells[i] < 0 ? ZEROS : reinterpret_cast<const uint16_t *>(row);
        }
        return rows;
    }

    // Prefetches as many bytes as were just read. A larger burst would stall on its first lines.
    INLINE void prefetch_ahead(int64_t bytes) {
        for (; bytes > 0 && prefetched_cells < CELLS; bytes -= CACHE_LINE) {
            if (const int32_t cell = next_cells[prefetched_cells]; cell >= 0)
                prefetch<Cache::L2>(first + cell * cell_bytes + prefetched_bytes);
            prefetched_bytes += CACHE_LINE;
            if (prefetched_bytes >= bytes_per_cell)
                prefetched_cells++, prefetched_bytes = 0;
        }
    }
};

} // namespace fireside
