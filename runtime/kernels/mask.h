// Attention's mask, a block of columns at a time. It says which cells a token may look at, and
// adds a bias to their scores, which is zero in most models.
#pragma once

#include "cells.h"

namespace fireside {

// CELLS columns of the mask, for all of a task's tokens.
struct MaskBlock {
    int64_t column;
    Cells cells;
    // Whether every token sees every cell with no bias, as in most blocks of a long prompt.
    bool all_zero;
};

class Mask {
    static constexpr int16_t HIDDEN = int16_t(0xfc00); // Minus infinity.

  public:
    // Halves, which only `row` and `next_block` read.
    struct Row {
        int16_t __attribute__((vector_size(2 * CELLS))) halves;
    };

    // For some tokens of a sequence. With no mask, every token sees all `columns`. With `lists`,
    // each sequence has its own cell for each column.
    Mask(const ggml_tensor *mask, const ggml_tensor *lists, int64_t columns, int64_t sequence,
         int64_t first_token, int64_t tokens)
        : rows(mask ? row_of<uint8_t>(mask, first_token, 0, sequence % mask->ne[3]) : nullptr),
          list(lists ? row_of<int32_t>(lists, sequence) : nullptr), stride(mask ? mask->nb[1] : 0),
          columns(columns), tokens(tokens) {}

    // A token's biases in the block from `column` on. Those past the last column are hidden.
    INLINE Row row(int64_t token, int64_t column) const {
        Row row = {};
        const int64_t count = columns - column;
        if (rows && count >= CELLS)
            std::memcpy(&row, rows + token * stride + 2 * column, sizeof row);
        else if (rows)
            std::memcpy(&row, rows + token * stride + 2 * column, 2 * count);
        for (int64_t i = count; i < CELLS; i++)
            row.halves[i] = HIDDEN;
        return row;
    }

    // The first block from `column` on that any token may see; or one at `end`, with no cells.
    MaskBlock next_block(int64_t column, int64_t end) const {
        MaskBlock block = {column, {}, false};
        block.cells.fill(-1);
        for (; block.column < end; block.column += CELLS) {
            Row visible = {}, biased = {};
            for (int64_t token = 0; token < tokens; token++) {
                const Row own = row(token, block.column);
                visible.halves |= own.halves ^ HIDDEN;
                biased.halves |= own.halves;
            }
            if (is_zero(visible))
                continue;
            block.all_zero = is_zero(biased);
            for (int64_t i = 0, at = block.column; i < CELLS; i++, at++)
                if (visible.halves[i])
                    block.cells[i] = list ? list[at] : at;
            break;
        }
        return block;
    }

  private:
    const uint8_t *rows;
    const int32_t *list;
    int64_t stride, columns, tokens;

    static INLINE bool is_zero(const Row &row) {
        uint64_t words[sizeof row / 8], any = 0;
        std::memcpy(words, &row, sizeof row);
        for (const uint64_t word : words)
            any |= word;
        return !any;
    }
};

} // namespace fireside
