// Where the kernels meet ggml.
//
// llama.cpp offers each weight to the CPU's extra buffer types in turn, with the operation that it
// is meant for. ggml then asks the same types, at every operation, whether one wants to run it.

#include "buffer.h"
#include "operations.h"

namespace fireside {
namespace {

bool is_our_product(const ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    const bool product =
        op->op == GGML_OP_MUL_MAT_ID || (op->op == GGML_OP_MUL_MAT && weights->ne[2] == 1);
    return product && is_ours(weights) && format_of(weights) && input->type == GGML_TYPE_F32 &&
           input->nb[0] == sizeof(float);
}

bool is_packed_product(const ggml_tensor *op) {
    return is_our_product(op) && is_packed(op->src[0]);
}

struct Hooks : ggml::cpu::extra_buffer_type {
    bool supports_op(ggml_backend_dev_t, const ggml_tensor *op) override {
        if (is_our_product(op))
            return true;
        // Either the loader is asking where to put a weight, or a graph has another use for one.
        bool loaded = false;
        for (const ggml_tensor *source : op->src)
            if (is_ours(source) && holds_weights(source->buffer)) {
                unpack(source);
                loaded = true;
            }
        return loaded;
    }

    ggml::cpu::tensor_traits *get_tensor_traits(const ggml_tensor *op) override {
        return is_packed_product(op) ? &traits<Product> : traits_of(op);
    }
} hooks;

// ggml's RPC server has no loader and no scheduler to ask the hooks. It allocates everything from
// its device's own buffer type, and runs graphs as they come. So a worker serves a copy of the CPU
// device, which allocates from ours and unpacks what a graph has another use for.
ggml_backend_device worker_device;
decltype(ggml_backend_i::graph_compute) compute_on_cpu;

ggml_status compute_on_worker(ggml_backend_t backend, ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor *op = ggml_graph_node(graph, i);
        unpack(op);
        for (int source = is_packed_product(op) ? 1 : 0; source < GGML_MAX_SRC; source++)
            unpack(op->src[source]);
    }
    return compute_on_cpu(backend, graph);
}

ggml_backend_t init_worker_backend(ggml_backend_dev_t device, const char *) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    backend->device = device;
    compute_on_cpu = std::exchange(backend->iface.graph_compute, compute_on_worker);
    return backend;
}

} // namespace
} // namespace fireside

#pragma GCC visibility push(default)
extern "C" {

// Puts our buffer type first among the CPU's, and returns it. llama.cpp copies that list when it
// loads its first model. Ours comes ahead of ggml's AMX kernels too, which are slower on Q4_K_M.
ggml_backend_buffer_type_t fireside_plug_in(int threads) {
    using namespace fireside;
    packing_threads = threads;
    buffer_type.iface.get_name = [](ggml_backend_buffer_type_t) { return "CPU_FIRESIDE"; };
    buffer_type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t(CACHE_LINE); };
    buffer_type.iface.alloc_buffer = allocate;
    buffer_type.device = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
    buffer_type.context = static_cast<ggml::cpu::extra_buffer_type *>(&hooks);

    auto &types = ggml_backend_cpu_get_extra_buffer_types();
    types.insert(types.begin(), &buffer_type);
    return &buffer_type;
}

// The device that a worker serves in place of the CPU, once the kernels are plugged in.
ggml_backend_dev_t fireside_worker_device() {
    using namespace fireside;
    worker_device = *buffer_type.device;
    worker_device.iface.get_buffer_type = [](ggml_backend_dev_t) { return &buffer_type; };
    worker_device.iface.init_backend = init_worker_backend;
    return &worker_device;
}

// Only before the first model is loaded.
void fireside_unplug() {
    auto &types = ggml_backend_cpu_get_extra_buffer_types();
    types.erase(std::remove(types.begin(), types.end(), &fireside::buffer_type), types.end());
}
}
#pragma GCC visibility pop
