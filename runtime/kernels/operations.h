// The operations that we run in ggml's place.
#pragma once

#include "attention.h"
#include "convolution.h"
#include "delta_net.h"
#include "product.h"
#include "rms_norm.h"
#include "row_scale.h"

namespace fireside {

// Presents one of our operations to ggml.
template <class Operation>
struct Traits : ggml::cpu::tensor_traits {
    bool work_size(int threads, const ggml_tensor *op, size_t &size) override {
        Workspace space;
        Operation(op, threads, space);
        size = space.size();
        return true;
    }
    bool compute_forward(ggml_compute_params *thread, ggml_tensor *op) override {
        Workspace space(thread->wdata);
        Operation(op, thread->nth, space).compute(*thread);
        return true;
    }
};

template <class Operation>
inline Traits<Operation> traits;

template <class... Operations>
ggml::cpu::tensor_traits *first_to_support(const ggml_tensor *op) {
    ggml::cpu::tensor_traits *found = nullptr;
    (void)((Operations::supports(op) && (found = &traits<Operations>)) || ...);
    return found;
}

inline StateWriteBack state_write_back;

// Ours for an operation that reads no packed weights, or null to leave it to ggml.
inline ggml::cpu::tensor_traits *traits_of(const ggml_tensor *op) {
    if (StateWriteBack::supports(op) && DeltaNet::supports(op->src[0]->view_src))
        return &state_write_back;
    return first_to_support<Attention, DeltaNet, StateGather, WindowJoin, Convolution, WindowStore,
                            RmsNorm, RowScale>(op);
}

} // namespace fireside
