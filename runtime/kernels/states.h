// Lets the gated delta net read and write its states in the cache, sparing two copies of them.
//
// llama.cpp's graph gathers each sequence's state from the cache (GET_ROWS), runs the net, and
// copies the new states back (CPY): the last token's to snapshot 0 of the sequence's cell, the one
// before it to snapshot 1, and so on, so that a rejected draft can be undone. When that copy is
// planned, the other two nodes get a pointer to it in `extra`.
#pragma once

#include "work.h"

namespace fireside {

enum DeltaNetSource { NET_QUERIES, NET_KEYS, NET_VALUES, NET_GATES, NET_BETAS, NET_STATES };

inline ggml_tensor *write_back_of(const ggml_tensor *op) {
    return static_cast<ggml_tensor *>(op->extra);
}

// The copy back into the cache, which has nothing to do if the net has set its `extra`.
struct StateWriteBack : ggml::cpu::tensor_traits {
    static bool supports(const ggml_tensor *op) {
        if (op->op != GGML_OP_CPY || !op->view_src || op->type != GGML_TYPE_F32)
            return false;
        const ggml_tensor *net = op->src[0]->view_src;
        if (!net || net->op != GGML_OP_GATED_DELTA_NET)
            return false;
        const ggml_tensor *states = net->src[NET_STATES], *gather = states->view_src;
        const size_t output_bytes = ggml_nelements(net->src[NET_VALUES]) * sizeof(float);
        return gather && gather->op == GGML_OP_GET_ROWS && states->data == gather->data &&
               gather->src[0]->data == op->view_src->data && op->ne[0] == gather->ne[0] &&
               op->ne[1] == states->ne[3] && op->src[0]->view_offs == output_bytes;
    }

    // ggml plans every node before it runs the first.
    bool work_size(int, const ggml_tensor *op, size_t &) override {
        ggml_tensor *net = op->src[0]->view_src;
        net->extra = net->src[NET_STATES]->view_src->extra = const_cast<ggml_tensor *>(op);
        return false;
    }

    bool compute_forward(ggml_compute_params *, ggml_tensor *op) override { return op->extra; }
};

// The gather. It skips each state that stays in its cell, which only that sequence writes to.
class StateGather {
    // The list of rows may be overwritten before the net runs. So the node's parameters, which
    // ggml leaves as zeros, have a byte for each sequence: its snapshot plus one, if it was
    // skipped.
    static constexpr int64_t MAX_SKIPPED = GGML_MAX_OP_PARAMS;

  public:
    static bool supports(const ggml_tensor *op) {
        return op->op == GGML_OP_GET_ROWS && write_back_of(op);
    }

    StateGather(const ggml_tensor *op, int, Workspace &) : op(op) {}

    void compute(const ggml_compute_params &thread) const {
        const auto [first, end] = share_of(thread, op->ne[0]);
        for (int64_t row = 0; row < op->ne[1]; row++) {
            const float *state = row_of<float>(op->src[0], row_of<int32_t>(op->src[1], 0)[row]);
            const int64_t snapshot = snapshot_in_own_cell(state, row);
            if (snapshot < 0)
                std::copy(state + first, state + end, row_of<float>(op, row) + first);
            if (thread.ith == 0 && row < MAX_SKIPPED)
                skipped(op)[row] = snapshot + 1;
        }
    }

    // Where a sequence's state is, once the gather has run.
    static const float *state_of(const ggml_tensor *net, int64_t sequence) {
        const ggml_tensor *states = net->src[NET_STATES], *write_back = write_back_of(net);
        if (write_back && sequence < MAX_SKIPPED)
            if (const int snapshot = skipped(states->view_src)[sequence] - 1; snapshot >= 0)
                return row_of<float>(write_back, sequence, snapshot);
        return row_of<float>(states, 0, 0, sequence);
    }

  private:
    const ggml_tensor *op;

    static uint8_t *skipped(const ggml_tensor *op) {
        return reinterpret_cast<uint8_t *>(const_cast<int32_t *>(op->op_params));
    }

    // Or -1 if the state is elsewhere, or is that of a sequence which only moves between cells.
    int64_t snapshot_in_own_cell(const float *state, int64_t sequence) const {
        const ggml_tensor *write_back = write_back_of(op);
        const int64_t snapshots = load<int32_t>(write_back->src[0]->view_src->op_params);
        if (sequence < std::min(write_back->ne[1], MAX_SKIPPED))
            for (int64_t snapshot = 0; snapshot < std::min<int64_t>(snapshots, 255); snapshot++)
                if (state == row_of<float>(write_back, sequence, snapshot))
                    return snapshot;
        return -1;
    }
};

} // namespace fireside
