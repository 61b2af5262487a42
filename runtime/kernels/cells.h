// Reading the KV cache, a block of cells at a time. A cell holds one token's heads side by side.
#pragma once

#include <array>

#include "gemm.h"
#include "work.h"

namespace fireside {

constexpr int CELLS = 32;
constexpr int64_t MAX_HEAD_DIM = 1024;

// The cells of a block, with -1 for each that no query may look at.
using Cells = std::array<int32_t, CELLS>;

// A type of cache gives the place of a head's value number i, and the GEMM_COLUMNS values from it.
struct F16Cache {
    static INLINE uint32_t offset(uint32_t i) { return 2 * i; }
    static INLINE VectorPair read(const uint8_t *head, uint32_t i) {
        return {to_floats(load<Halves>(head + offset(i))),
                to_floats(load<Halves>(head + offset(i + LANES)))};
    }
};

// Blocks of a 16-bit float and the 32 bytes that it scales.
struct Q8Cache {
    static INLINE uint32_t offset(uint32_t i) { return i / 32 * 34 + 2 + i % 32; }
    static INLINE VectorPair read(const uint8_t *head, uint32_t i) {
        const Floats scale = to_floats(Halves{} + load<uint16_t>(head + i / 32 * 34));
        return {to_floats(widen_bytes(head + offset(i))) * scale,
                to_floats(widen_bytes(head + offset(i) + LANES)) * scale};
    }
};

// One head's keys or values in a block of cells, and as many bytes of the next block to prefetch.
//
// A head is a small slice of each cell, and strided reads from memory are slow. So the prefetches
// do not follow the reads: a task's heads take turns to go through the next block in address order.
template <class Type>
class HeadCells {
  public:
    // For head number `h` of the `heads` whose first, in cell 0, is at `first`.
    INLINE HeadCells(const ggml_tensor *cache, const uint8_t *first, int h, int heads,
                     const Cells &cells, const Cells &next)
        : size(cache->ne[0]) {
        // A cell that is not ours may hold anything, infinities too, so zeros stand in for it.
        static constexpr uint8_t ZEROS[2 * MAX_HEAD_DIM] = {};
        const auto address = [&](int32_t cell, int head) ALWAYS_INLINE {
            return cell < 0 ? ZEROS : first + cell * cache->nb[1] + head * cache->nb[2];
        };
        for (int i = 0, cell = h * CELLS / heads, head = h * CELLS % heads; i < CELLS; i++) {
            rows[i] = address(cells[i], h);
            ahead[i] = uintptr_t(address(next[cell], head));
            if (++head == heads)
                cell++, head = 0;
        }
    }

    INLINE VectorPair read(int cell, int64_t i) const { return Type::read(rows[cell], i); }

    INLINE void prefetch_ahead(int cell, int64_t i) const {
        prefetch<Cache::L2>(ahead[cell] + Type::offset(i));
    }

    INLINE void prefetch_ahead(int cell) const {
        for (int64_t i = 0; i < size; i += 32)
            prefetch_ahead(cell, i);
    }

    // As floats: to[cell][i].
    void copy(float *to) const {
        for (int cell = 0; cell < CELLS; cell++)
            for (int64_t i = 0; i < size; i += GEMM_COLUMNS, to += GEMM_COLUMNS) {
                const auto [left, right] = read(cell, i);
                store(to, left), store(to + LANES, right);
            }
    }

  private:
    int64_t size;
    const uint8_t *rows[CELLS];
    uintptr_t ahead[CELLS];
};

} // namespace fireside
