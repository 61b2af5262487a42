// The packed layout. A tile is one quantized block from each of LANES rows, interleaved word by
// word, and a panel is all the tiles of those rows.
//
// In ggml's layout a vector holds many weights of one row, so every dot product ends with a sum
// across lanes, and every scale applies to a whole vector. Here lane r always belongs to row r. One
// instruction then serves LANES outputs, nothing is summed across lanes, and a vector of scales
// costs what one did. Packing only moves ggml's own bytes, so it takes no more memory and can be
// undone. Rows that are left over at the end of a matrix stay as they were.
#pragma once

#include "simd.h"

namespace fireside {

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

// Turns a panel, which is up to LANES rows of `blocks` blocks, into `blocks` tiles.
template <class Quant>
void pack_panel(uint8_t *tiles, const uint8_t *rows, int64_t blocks, int count) {
    for (int64_t b = 0; b < blocks; b++, tiles += sizeof(Quant))
        for (int row = 0; row < count; row++) {
            const uint8_t *block = rows + (row * blocks + b) * Quant::BLOCK_BYTES;
            Quant::pieces(row, [&](int in_tile, int in_block, int length) {
                std::memcpy(tiles + in_tile, block + in_block, length);
            });
        }
}

template <class Quant>
void unpack_panel(uint8_t *rows, const uint8_t *tiles, int64_t blocks, int count) {
    for (int64_t b = 0; b < blocks; b++, tiles += sizeof(Quant))
        for (int row = 0; row < count; row++) {
            uint8_t *block = rows + (row * blocks + b) * Quant::BLOCK_BYTES;
            Quant::pieces(row, [&](int in_tile, int in_block, int length) {
                std::memcpy(block + in_block, tiles + in_tile, length);
            });
        }
}

} // namespace fireside
