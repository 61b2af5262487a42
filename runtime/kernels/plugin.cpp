// Where the kernels meet ggml: a type of buffer that packs the weights which are loaded into it.
//
// llama.cpp offers each weight to the CPU's extra buffer types in turn, with the operation that it
// is meant for. ggml then asks the same types, at every operation, whether one wants to run it.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "operations.h"

namespace fireside {
namespace {

constexpr size_t HUGE_PAGE = 2 << 20;

ggml_backend_buffer_type buffer_type;
int packing_threads = 1;
// A tensor's `extra` is this while it is packed, and otherwise null.
void *const PACKED = &buffer_type;

bool is_ours(const ggml_tensor *tensor) {
    return tensor && tensor->buffer && tensor->buffer->buft == &buffer_type;
}

bool is_our_product(const ggml_tensor *op) {
    const ggml_tensor *weights = op->src[0], *input = op->src[1];
    const bool product =
        op->op == GGML_OP_MUL_MAT_ID || (op->op == GGML_OP_MUL_MAT && weights->ne[2] == 1);
    return product && is_ours(weights) && format_of(weights) && input->type == GGML_TYPE_F32 &&
           input->nb[0] == sizeof(float);
}

int64_t blocks_in_row(const ggml_tensor *tensor) {
    return tensor->ne[0] / ggml_blck_size(tensor->type);
}

// Calls visit(offset in bytes, rows) for a share of a tensor's panels. Each matrix has its own.
template <class Visit>
void for_each_panel(const ggml_tensor *tensor, int64_t part, int64_t parts, Visit visit) {
    const int64_t in_matrix = divide_up(tensor->ne[1], LANES), panels = in_matrix * tensor->ne[2];
    for (int64_t p = panels * part / parts; p < panels * (part + 1) / parts; p++) {
        const int64_t row = p % in_matrix * LANES;
        visit(p / in_matrix * tensor->nb[2] + row * tensor->nb[1],
              std::min<int64_t>(LANES, tensor->ne[1] - row));
    }
}

void pack(ggml_tensor *tensor, const Format &format, const uint8_t *source) {
    const int64_t parts =
        std::min<int64_t>(packing_threads, divide_up(ggml_nbytes(tensor), HUGE_PAGE));
    const auto pack_part = [&](int64_t part) {
        for_each_panel(tensor, part, parts, [&](size_t at, int rows) {
            uint8_t *panel = row_of<uint8_t>(tensor, 0) + at;
            if (rows == LANES)
                format.pack(panel, source + at, blocks_in_row(tensor), rows);
            else
                std::memcpy(panel, source + at, rows * tensor->nb[1]);
        });
    };
    std::vector<std::thread> threads;
    for (int64_t part = 1; part < parts; part++)
        threads.emplace_back(pack_part, part);
    pack_part(0);
    for (std::thread &thread : threads)
        thread.join();
    tensor->extra = PACKED;
}

// Gives a weight back to ggml's kernels, in ggml's layout, for good. This is how every use but a
// product is served: a view, a look-up of rows, a copy. It happens while a graph is being set up.
void unpack(const ggml_tensor *tensor) {
    if (!is_ours(tensor) || !tensor->extra)
        return;
    const Format &format = *format_of(tensor);
    std::vector<uint8_t> tiles(LANES * tensor->nb[1]);
    for_each_panel(tensor, 0, 1, [&](size_t at, int rows) {
        uint8_t *panel = row_of<uint8_t>(tensor, 0) + at;
        if (rows == LANES) {
            std::memcpy(tiles.data(), panel, tiles.size());
            format.unpack(panel, tiles.data(), blocks_in_row(tensor), rows);
        }
    });
    const_cast<ggml_tensor *>(tensor)->extra = nullptr;
}

// Advises the system on the whole pages within a range. It is free to take no notice.
void advise(const void *start, size_t size, int advice) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t first = GGML_PAD(uintptr_t(start), page),
                    end = (uintptr_t(start) + size) & -page;
    if (first < end)
        madvise(reinterpret_cast<void *>(first), end - first, advice);
}

// llama.cpp marks a model's buffers as weights before it fills them.
bool holds_weights(ggml_backend_buffer_t buffer) {
    return buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor, const void *data, size_t at,
                size_t size) {
    const Format *format = format_of(tensor);
    if (format && size == ggml_nbytes(tensor)) {
        pack(tensor, *format, static_cast<const uint8_t *>(data));
        // The loader no longer needs its source. A mapped file's pages come back if they are read.
        if (holds_weights(buffer))
            advise(data, size, MADV_DONTNEED);
    } else {
        unpack(tensor);
        std::memcpy(row_of<char>(tensor, 0) + at, data, size);
    }
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor *tensor, void *data, size_t at,
                size_t size) {
    unpack(tensor);
    std::memcpy(data, row_of<char>(tensor, 0) + at, size);
}

ggml_status init_tensor(ggml_backend_buffer_t, ggml_tensor *tensor) {
    unpack(tensor->view_src);
    return GGML_STATUS_SUCCESS;
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    void *memory;
    if (posix_memalign(&memory, size < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE, size))
        return nullptr;
    // A step reads every weight once, and would miss the TLB at every small page.
    advise(memory, size, MADV_HUGEPAGE);
    ggml_backend_buffer_i calls = {};
    calls.free_buffer = [](ggml_backend_buffer_t buffer) { std::free(buffer->context); };
    calls.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
    calls.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
        std::memset(buffer->context, value, buffer->size);
    };
    calls.init_tensor = init_tensor;
    calls.set_tensor = set_tensor;
    calls.get_tensor = get_tensor;
    return ggml_backend_buffer_init(type, calls, memory, size);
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
        return is_our_product(op) && op->src[0]->extra ? &traits<Product> : traits_of(op);
    }
} hooks;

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

// Only before the first model is loaded.
void fireside_unplug() {
    auto &types = ggml_backend_cpu_get_extra_buffer_types();
    types.erase(std::remove(types.begin(), types.end(), &fireside::buffer_type), types.end());
}
}
#pragma GCC visibility pop
