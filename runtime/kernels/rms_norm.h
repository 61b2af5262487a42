// RMS_NORM with no weights, as a delta net's queries and keys get. ggml sums the squares one at a
// time. It runs a norm with weights as one fused operation, about which it does not ask.
#pragma once

#include <cmath>

#include "quads.h"
#include "work.h"

namespace fireside {

class RmsNorm {
  public:
    static bool supports(const ggml_tensor *op) {
        return op->op == GGML_OP_RMS_NORM && op->type == GGML_TYPE_F32 &&
               op->src[0]->nb[0] == sizeof(float) && op->ne[0] % LANES == 0;
    }

    RmsNorm(const ggml_tensor *op, int, Workspace &) : op(op) {}

    void compute(const ggml_compute_params &thread) const {
        const auto [first, end] = share_of(thread, ggml_nrows(op));
        for (int64_t row = first; row < end; row++)
            normalize(nth_row<float>(op, row), nth_row<float>(op->src[0], row));
    }

  private:
    const ggml_tensor *op;

    void normalize(float *to, const float *from) const {
        const int64_t width = op->ne[0];
        Floats squares = {};
        for (int64_t i = 0; i < width; i += LANES)
            squares = fma(load<Floats>(from + i), load<Floats>(from + i), squares);
        const float scale = 1 / std::sqrt(sum_lanes(squares) / width + load<float>(op->op_params));
        for (int64_t i = 0; i < width; i += LANES)
            store(to + i, load<Floats>(from + i) * scale);
    }
};

} // namespace fireside
