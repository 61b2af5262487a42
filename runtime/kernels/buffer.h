// Our type of buffer. It packs each quantized matrix that is written to it whole.
//
// The buffer itself records what is packed, by address. A worker is sent its tensors anew with each
// message, so a mark on a tensor would not last.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <thread>

#include "formats.h"
#include "work.h"

namespace fireside {

constexpr size_t HUGE_PAGE = 2 << 20;

inline ggml_backend_buffer_type buffer_type;
inline int packing_threads = 1;

struct Buffer {
    void *memory;
    // The packed tensors, which never overlap, by the address at which each ends.
    std::map<uintptr_t, ggml_tensor> packed;
};

inline bool is_ours(const ggml_tensor *tensor) {
    return tensor && tensor->buffer && tensor->buffer->buft == &buffer_type;
}

// Null if the tensor is not ours, or has no memory, as when the loader only asks where to put it.
inline Buffer *buffer_of(const ggml_tensor *tensor) {
    return is_ours(tensor) ? static_cast<Buffer *>(tensor->buffer->context) : nullptr;
}

inline uintptr_t end_of(const ggml_tensor *tensor) {
    return uintptr_t(tensor->data) + ggml_nbytes(tensor);
}

inline bool is_packed(const ggml_tensor *tensor) {
    const Buffer *buffer = buffer_of(tensor);
    if (!buffer)
        return false;
    const auto found = buffer->packed.find(end_of(tensor));
    return found != buffer->packed.end() && found->second.type == tensor->type &&
           ggml_are_same_shape(&found->second, tensor) &&
           ggml_are_same_stride(&found->second, tensor);
}

inline int64_t blocks_in_row(const ggml_tensor *tensor) {
    return tensor->ne[0] / ggml_blck_size(tensor->type);
}

// Calls visit(offset in bytes, rows) for a share of a tensor's panels. Each matrix has its own.
template <class Visit>
void for_each_panel(const ggml_tensor *tensor, int64_t part, int64_t parts, Visit visit) {
    const int64_t in_matrix = divide_up(tensor->ne[1], PANEL_ROWS),
                  panels = in_matrix * tensor->ne[2];
    for (int64_t p = panels * part / parts; p < panels * (part + 1) / parts; p++) {
        const int64_t row = p % in_matrix * PANEL_ROWS;
        visit(p / in_matrix * tensor->nb[2] + row * tensor->nb[1],
              std::min<int64_t>(PANEL_ROWS, tensor->ne[1] - row));
    }
}

inline void pack(const ggml_tensor *tensor, const Format &format, const uint8_t *source) {
    const int64_t parts =
        std::min<int64_t>(packing_threads, divide_up(ggml_nbytes(tensor), HUGE_PAGE));
    const auto pack_part = [&](int64_t part) {
        for_each_panel(tensor, part, parts, [&](size_t at, int rows) {
            uint8_t *panel = row_of<uint8_t>(tensor, 0) + at;
            if (rows == PANEL_ROWS)
                format.pack(panel, source + at, blocks_in_row(tensor), rows);
            else
                std::memcpy(panel, source + at, rows * ggml_row_size(tensor->type, tensor->ne[0]));
        });
    };
    std::vector<std::thread> threads;
    for (int64_t part = 1; part < parts; part++)
        threads.emplace_back(pack_part, part);
    pack_part(0);
    for (std::thread &thread : threads)
        thread.join();
    buffer_of(tensor)->packed.emplace(end_of(tensor), *tensor);
}

inline void unpack_in_place(const ggml_tensor *tensor) {
    const Format &format = *format_of(tensor);
    std::vector<uint8_t> tiles(PANEL_ROWS * tensor->nb[1]);
    for_each_panel(tensor, 0, 1, [&](size_t at, int rows) {
        uint8_t *panel = row_of<uint8_t>(tensor, 0) + at;
        if (rows == PANEL_ROWS) {
            std::memcpy(tiles.data(), panel, tiles.size());
            format.unpack(panel, tiles.data(), blocks_in_row(tensor), rows);
        }
    });
}

// Gives whatever shares memory with a tensor back to ggml's kernels, in ggml's layout. This is how
// every use but a product is served: a view, a look-up of rows, a copy. No graph may be running.
inline void unpack(const ggml_tensor *tensor) {
    Buffer *buffer = buffer_of(tensor);
    if (!buffer)
        return;
    auto next = buffer->packed.upper_bound(uintptr_t(tensor->data));
    while (next != buffer->packed.end() && uintptr_t(next->second.data) < end_of(tensor)) {
        unpack_in_place(&next->second);
        next = buffer->packed.erase(next);
    }
}

// Advises the system on the whole pages within a range. It is free to take no notice.
inline void advise(const void *start, size_t size, int advice) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t first = GGML_PAD(uintptr_t(start), page),
                    end = (uintptr_t(start) + size) & -page;
    if (first < end)
        madvise(reinterpret_cast<void *>(first), end - first, advice);
}

// llama.cpp marks a model's buffers as weights before it fills them. A worker is not told.
inline bool holds_weights(ggml_backend_buffer_t buffer) {
    return buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

inline void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor, const void *data,
                       size_t at, size_t size) {
    unpack(tensor);
    const Format *format = format_of(tensor);
    if (format && size == ggml_nbytes(tensor) && ggml_is_contiguous(tensor)) {
        pack(tensor, *format, static_cast<const uint8_t *>(data));
        // The loader no longer needs its source. A mapped file's pages come back if they are read.
        if (holds_weights(buffer))
            advise(data, size, MADV_DONTNEED);
    } else {
        std::memcpy(row_of<char>(tensor, 0) + at, data, size);
    }
}

inline void get_tensor(ggml_backend_buffer_t, const ggml_tensor *tensor, void *data, size_t at,
                       size_t size) {
    unpack(tensor);
    std::memcpy(data, row_of<char>(tensor, 0) + at, size);
}

inline ggml_status init_tensor(ggml_backend_buffer_t, ggml_tensor *tensor) {
    unpack(tensor->view_src);
    return GGML_STATUS_SUCCESS;
}

inline void clear(ggml_backend_buffer_t handle, uint8_t value) {
    Buffer *buffer = static_cast<Buffer *>(handle->context);
    buffer->packed.clear();
    std::memset(buffer->memory, value, handle->size);
}

inline void free_buffer(ggml_backend_buffer_t handle) {
    Buffer *buffer = static_cast<Buffer *>(handle->context);
    std::free(buffer->memory);
    delete buffer;
}

inline ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    void *memory;
    if (posix_memalign(&memory, size < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE, size))
        return nullptr;
    // A step reads every weight once, and would miss the TLB at every small page.
    advise(memory, size, MADV_HUGEPAGE);
    ggml_backend_buffer_i calls = {};
    calls.get_base = [](ggml_backend_buffer_t handle) {
        return static_cast<Buffer *>(handle->context)->memory;
    };
    calls.free_buffer = free_buffer;
    calls.init_tensor = init_tensor;
    calls.set_tensor = set_tensor;
    calls.get_tensor = get_tensor;
    calls.clear = clear;
    return ggml_backend_buffer_init(type, calls, new Buffer{memory, {}}, size);
}

} // namespace fireside
