// The packed layout. A tile is one quantized block from each of LANES rows, interleaved word by
// word. A panel is all the tiles of PANEL_ROWS rows, block by block.
//
// In ggml's layout a vector holds many weights of one row, so every dot product ends with a sum
// across lanes, and every scale applies to a whole vector. Here lane r always belongs to row r. One
// instruction then serves LANES outputs, nothing is summed across lanes, and a vector of scales
// costs what one did. Packing only moves ggml's own bytes, so it takes no more memory and can be
// undone. Rows that are left over at the end of a matrix stay as they were.
#pragma once

#include "simd.h"

namespace fireside {

// The tiles that a panel has for each block. AVX-512 has the registers to multiply two at once,
// which halves the loads of activations.
constexpr int TILES = LANES == 16 ? 2 : 1;
constexpr int PANEL_ROWS = TILES * LANES;

// A block of BYTES bytes is some 32-bit words, and perhaps one or two bytes more, at SCALE_AT.
// Those are its scale in every such quant.
template <int BYTES, int SCALE_AT = 0>
struct Tile {
    static constexpr int BLOCK_BYTES = BYTES;
    static constexpr int WORDS = BYTES / 4;
    static constexpr int SCALE_BYTES = BYTES % 4;

    // The words, and then the scales.
    uint8_t bytes[LANES * BYTES];

    INLINE Words word(int index) const { return load<Words>(bytes + index * sizeof(Words)); }
    INLINE const uint8_t *scales() const { return bytes + WORDS * sizeof(Words); }

    // Calls move(place in the tile, place in ggml's block, length) for each piece of a row's block.
    template <class Move>
    static INLINE void pieces(int row, Move move) {
        constexpr int first_word = SCALE_AT == 0 ? SCALE_BYTES : 0;
        for (int i = 0; i < WORDS; i++)
            move((i * LANES + row) * 4, first_word + i * 4, 4);
        move(WORDS * LANES * 4 + row * SCALE_BYTES, SCALE_AT, SCALE_BYTES);
    }
};

// Calls move(place in the panel, place in ggml's rows, length) for each piece of `count` rows.
template <class Quant, class Move>
INLINE void for_each_piece(int64_t blocks, int count, Move move) {
    for (int64_t b = 0; b < blocks; b++)
        for (int row = 0; row < count; row++) {
            const int64_t tile = (b * TILES + row / LANES) * sizeof(Quant);
            const int64_t block = (row * blocks + b) * Quant::BLOCK_BYTES;
            Quant::pieces(row % LANES, [&](int in_tile, int in_block, int length) {
                move(tile + in_tile, block + in_block, length);
            });
        }
}

// Turns up to PANEL_ROWS rows of `blocks` blocks into a panel.
template <class Quant>
void pack_panel(uint8_t *panel, const uint8_t *rows, int64_t blocks, int count) {
    for_each_piece<Quant>(blocks, count, [&](int64_t in_panel, int64_t in_rows, int length) {
        std::memcpy(panel + in_panel, rows + in_rows, length);
    });
}

template <class Quant>
void unpack_panel(uint8_t *rows, const uint8_t *panel, int64_t blocks, int count) {
    for_each_piece<Quant>(blocks, count, [&](int64_t in_panel, int64_t in_rows, int length) {
        std::memcpy(rows + in_rows, panel + in_panel, length);
    });
}

} // namespace fireside
