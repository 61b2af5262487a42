// Multiplies each row by a number of its own (MUL), as each expert's output is by its weight.
// ggml has no vector code for that case, which is then a quarter of a small mixture's prefill.
#pragma once

#include "work.h"

namespace fireside {

class RowScale {
  public:
    static bool supports(const ggml_tensor *op) {
        if (op->op != GGML_OP_MUL)
            return false;
        const ggml_tensor *rows = op->src[0], *factors = op->src[1];
        return factors->ne[0] == 1 && op->ne[0] % LANES == 0 &&
               ggml_nelements(factors) == ggml_nrows(op) && is_dense(op) && is_dense(rows) &&
               is_dense(factors);
    }

    RowScale(const ggml_tensor *op, int, Workspace &) : op(op) {}

    void compute(const ggml_compute_params &thread) const {
        const float *from = row_of<float>(op->src[0], 0), *factors = row_of<float>(op->src[1], 0);
        float *to = row_of<float>(op, 0);
        const int64_t width = op->ne[0];
        const auto [first, end] = share_of(thread, ggml_nrows(op));
        for (int64_t row = first; row < end; row++)
            for (int64_t i = row * width; i < (row + 1) * width; i += LANES)
                store(to + i, load<Floats>(from + i) * factors[row]);
    }

  private:
    const ggml_tensor *op;

    static bool is_dense(const ggml_tensor *t) {
        return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t);
    }
};

} // namespace fireside
