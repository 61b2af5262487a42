// The operations that we run in ggml's place.
#pragma once

#include "attention.h"
#include "product.h"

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

// Ours for an operation that reads no packed weights, or null to leave it to ggml.
inline ggml::cpu::tensor_traits *traits_of(const ggml_tensor *op) {
    return Attention::supports(op) ? &traits<Attention> : nullptr;
}

} // namespace fireside
