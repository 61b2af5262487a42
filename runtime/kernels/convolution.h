// The short convolution over time that comes before a recurrent layer, and the saving of its
// window.
//
// Its input has a row for each channel: the last three values of earlier steps, and then this
// step's. ggml goes through these operations one channel at a time, with no vectors.
#pragma once

#include "quads.h"
#include "work.h"

namespace fireside {

constexpr int TAPS = 4, WINDOW = TAPS - 1;

// Makes the input (CONCAT), from the saved windows and this step's values, which come by token.
class WindowJoin {
  public:
    static bool supports(const ggml_tensor *op) {
        return op->op == GGML_OP_CONCAT && op->type == GGML_TYPE_F32 &&
               op->src[0]->ne[0] == WINDOW && op->ne[0] == WINDOW + op->src[1]->ne[0] &&
               op->src[0]->nb[0] == sizeof(float) && op->src[1]->nb[1] == sizeof(float) &&
               op->ne[1] % LANES == 0 && op->ne[3] == 1;
    }

    WindowJoin(const ggml_tensor *op, int, Workspace &) : op(op) {}

    void compute(const ggml_compute_params &thread) const {
        const auto [first, end] = share_of(thread, op->ne[1] / LANES);
        for (int64_t sequence = 0; sequence < op->ne[2]; sequence++)
            for (int64_t channel = first * LANES; channel < end * LANES; channel += LANES)
                join(sequence, channel);
    }

  private:
    const ggml_tensor *op;

    // For LANES channels.
    void join(int64_t sequence, int64_t channel) const {
        const ggml_tensor *windows = op->src[0], *values = op->src[1];
        const int64_t width = op->ne[0], tokens = values->ne[0];
        const int64_t stride = values->nb[0] / sizeof(float);
        const float *from = row_of<float>(values, channel, sequence);
        float *to = row_of<float>(op, channel, sequence);
        for (int i = 0; i < LANES; i++) {
            std::memcpy(to + i * width, row_of<float>(windows, channel + i, sequence),
                        WINDOW * sizeof(float));
            for (int64_t token = tokens - tokens % LANES; token < tokens; token++)
                to[i * width + WINDOW + token] = from[token * stride + i];
        }
        for (int64_t token = 0; token + LANES <= tokens; token += LANES)
            transpose(to + WINDOW + token, width, from + token * stride, stride, LANES);
    }
};

// SSM_CONV
class Convolution {
    // The channels that go through all tokens together, so that both the rows that are read and
    // the rows that are written are used in whole cache lines.
    static constexpr int64_t BLOCK = 64;

  public:
    static bool supports(const ggml_tensor *op) {
        return op->op == GGML_OP_SSM_CONV && op->src[0]->type == GGML_TYPE_F32 &&
               op->src[1]->type == GGML_TYPE_F32 && op->src[1]->ne[0] == TAPS &&
               op->ne[0] % BLOCK == 0;
    }

    Convolution(const ggml_tensor *op, int, Workspace &) : op(op) {}

    void compute(const ggml_compute_params &thread) const {
        const ggml_tensor *input = op->src[0], *weights = op->src[1];
        const auto [first, end] = share_of(thread, op->ne[0] / BLOCK);
        for (int64_t sequence = 0; sequence < op->ne[2]; sequence++)
            for (int64_t channel = first * BLOCK; channel < end * BLOCK; channel += BLOCK) {
                Floats taps[BLOCK / LANES][4];
                for (int i = 0; i < BLOCK / LANES; i++)
                    load_quads(row_of<float>(weights, channel + i * LANES), TAPS, taps[i]);
                const float *rows = row_of<float>(input, channel, sequence);
                for (int64_t token = 0; token < op->ne[1]; token++)
                    convolve(row_of<float>(op, token, sequence) + channel, rows + token,
                             input->ne[0], taps);
            }
    }

  private:
    const ggml_tensor *op;

    static INLINE void convolve(float *out, const float *rows, int64_t stride,
                                const Floats (*taps)[4]) {
        for (int i = 0; i < BLOCK / LANES; i++) {
            Floats x[4];
            load_quads(rows + i * LANES * stride, stride, x);
            unrolled<4>([&](int j) ALWAYS_INLINE { x[j] *= taps[i][j]; });
            store(out + i * LANES, sum_quads(x));
        }
    }
};

// Saves each channel's last values in the cache: with CPY, or with SET_ROWS if there is a window
// for each of several snapshots.
class WindowStore {
  public:
    static bool supports(const ggml_tensor *op) {
        const bool copies = op->op == GGML_OP_CPY, scatters = op->op == GGML_OP_SET_ROWS;
        const ggml_tensor *from = op->src[0];
        if (!(copies || scatters) || from->ne[0] != WINDOW || from->nb[0] != sizeof(float) ||
            from->type != GGML_TYPE_F32 || op->type != GGML_TYPE_F32)
            return false;
        if (copies)
            return op->nb[0] == sizeof(float) && op->ne[0] == WINDOW * from->ne[1] &&
                   op->ne[1] == from->ne[2] && from->ne[3] == 1;
        return op->src[1]->type == GGML_TYPE_I32 && ggml_is_vector(op->src[1]) &&
               op->nb[2] == WINDOW * sizeof(float);
    }

    WindowStore(const ggml_tensor *op, int, Workspace &) : op(op), from(op->src[0]) {}

    void compute(const ggml_compute_params &thread) const {
        if (op->op == GGML_OP_CPY) {
            for (int64_t sequence = 0; sequence < from->ne[2]; sequence++)
                copy(thread, row_of<float>(op, sequence), row_of<char>(from, 0, sequence), 1);
            return;
        }
        for (int64_t sequence = 0; sequence < from->ne[3]; sequence++)
            for (int64_t window = 0; window < from->ne[1]; window++) {
                const int32_t snapshot = row_of<int32_t>(op->src[1], 0)[window];
                GGML_ASSERT(snapshot >= 0 && snapshot < op->ne[1]);
                copy(thread, row_of<float>(op, snapshot, 0, sequence),
                     row_of<char>(from, window, 0, sequence), 2);
            }
    }

  private:
    const ggml_tensor *op, *from;

    void copy(const ggml_compute_params &thread, float *to, const char *windows,
              int channel_axis) const {
        const auto [first, end] = share_of(thread, from->ne[channel_axis]);
        const size_t stride = from->nb[channel_axis];
        for (int64_t channel = first; channel < end; channel++)
            std::memcpy(to + channel * WINDOW, windows + channel * stride, WINDOW * sizeof(float));
    }
};

} // namespace fireside
