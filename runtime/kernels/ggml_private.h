// The parts of ggml's private interface that we plug into. The bindings ship no header for
// them, so they are declared again here, and a test compares them with ggml's source.
#pragma once

#include <vector>

#include "ggml-backend.h"
#include "ggml-cpu.h"

// These are defined in ggml's libraries, while all else of ours is hidden.
#pragma GCC visibility push(default)

extern "C" {

// From ggml-backend-impl.h. A function that we leave null is declared as a plain pointer.
struct ggml_backend_buffer_type_i {
    const char *(*get_name)(ggml_backend_buffer_type_t);
    ggml_backend_buffer_t (*alloc_buffer)(ggml_backend_buffer_type_t, size_t size);
    void *alloc_buffer_n;
    size_t (*get_alignment)(ggml_backend_buffer_type_t);
    void *get_max_size, *get_alloc_size, *get_alloc_size_n, *is_host;
};

struct ggml_backend_buffer_type {
    ggml_backend_buffer_type_i iface;
    ggml_backend_dev_t device;
    void *context;
};

struct ggml_backend_buffer_i {
    void (*free_buffer)(ggml_backend_buffer_t);
    void *(*get_base)(ggml_backend_buffer_t);
    ggml_status (*init_tensor)(ggml_backend_buffer_t, ggml_tensor *);
    void *memset_tensor;
    void (*set_tensor)(ggml_backend_buffer_t, ggml_tensor *, const void *, size_t at, size_t size);
    void (*get_tensor)(ggml_backend_buffer_t, const ggml_tensor *, void *, size_t at, size_t size);
    void *set_tensor_2d, *get_tensor_2d, *cpy_tensor;
    void (*clear)(ggml_backend_buffer_t, uint8_t value);
    void *reset, *set_tensor_n, *get_tensor_n, *cpy_tensor_n;
};

struct ggml_backend_buffer {
    ggml_backend_buffer_i iface;
    ggml_backend_buffer_type_t buft;
    void *context;
    size_t size;
    ggml_backend_buffer_usage usage;
};

struct ggml_backend_i {
    void *get_name, *free, *set_tensor_async, *get_tensor_async, *set_tensor_2d_async;
    void *get_tensor_2d_async, *cpy_tensor_async, *synchronize, *graph_plan_create;
    void *graph_plan_free, *graph_plan_update, *graph_plan_compute;
    ggml_status (*graph_compute)(ggml_backend_t, ggml_cgraph *);
    void *event_record, *event_wait, *graph_optimize;
};

struct ggml_backend {
    ggml_guid_t guid;
    ggml_backend_i iface;
    ggml_backend_dev_t device;
    void *context;
};

struct ggml_backend_device_i {
    void *get_name, *get_description, *get_memory, *get_type, *get_props;
    ggml_backend_t (*init_backend)(ggml_backend_dev_t, const char *params);
    ggml_backend_buffer_type_t (*get_buffer_type)(ggml_backend_dev_t);
    void *get_host_buffer_type, *buffer_from_host_ptr, *supports_op, *supports_buft, *offload_op;
    void *event_new, *event_free, *event_synchronize;
};

struct ggml_backend_device {
    ggml_backend_device_i iface;
    ggml_backend_reg_t reg;
    void *context;
};

ggml_backend_buffer_t ggml_backend_buffer_init(ggml_backend_buffer_type_t, ggml_backend_buffer_i,
                                               void *context, size_t size);

// From ggml-cpu-impl.h. Every thread runs every operation: this is number `ith` of `nth`.
struct ggml_compute_params {
    int ith, nth;
    // The workspace, which all threads share.
    size_t wsize;
    void *wdata;
    ggml_threadpool *threadpool;
    bool use_ref;
};

void ggml_barrier(ggml_threadpool *);
// A counter that the threads share. Adding to it returns what it held before.
void ggml_threadpool_chunk_set(ggml_threadpool *, int value);
int ggml_threadpool_chunk_add(ggml_threadpool *, int value);
}

// From ggml-cpu/traits.h.
namespace ggml::cpu {

// Runs an operation in ggml's place. Each function returns whether it took the operation.
class tensor_traits {
  public:
    virtual ~tensor_traits();
    virtual bool work_size(int n_threads, const ggml_tensor *op, size_t &size) = 0;
    virtual bool compute_forward(ggml_compute_params *params, ggml_tensor *op) = 0;
};

class extra_buffer_type {
  public:
    virtual ~extra_buffer_type();
    // Asked about the operations that read a tensor in this type of buffer.
    virtual bool supports_op(ggml_backend_dev_t, const ggml_tensor *op) = 0;
    // Asked about every operation.
    virtual tensor_traits *get_tensor_traits(const ggml_tensor *op) = 0;
};

} // namespace ggml::cpu

std::vector<ggml_backend_buffer_type_t> &ggml_backend_cpu_get_extra_buffer_types();

#pragma GCC visibility pop
