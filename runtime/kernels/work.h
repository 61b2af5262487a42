// How an operation's threads share its workspace and its tasks.
#pragma once

#include <algorithm>

#include "ggml_private.h"
#include "simd.h"

namespace fireside {

// Hands out arrays from ggml's workspace. Without memory, it only adds up their sizes.
class Workspace {
  public:
    explicit Workspace(void *memory = nullptr) : start(uintptr_t(memory)), next(start) {}

    template <class T>
    T *take(size_t count) {
        const uintptr_t array = GGML_PAD(next, CACHE_LINE);
        next = array + count * sizeof(T);
        return reinterpret_cast<T *>(array);
    }

    // With padding to align the first array.
    size_t size() const { return next - start + CACHE_LINE; }

  private:
    uintptr_t start, next;
};

// Waits for every thread, and then calls run(task) for each task, on whichever thread is free.
// Equal shares would leave all waiting for an efficiency core, or for one that was interrupted.
template <class Run>
void share_tasks(const ggml_compute_params &thread, int64_t tasks, Run run) {
    if (thread.ith == 0)
        ggml_threadpool_chunk_set(thread.threadpool, thread.nth);
    ggml_barrier(thread.threadpool);
    for (int task = thread.ith; task < tasks;
         task = ggml_threadpool_chunk_add(thread.threadpool, 1))
        run(task);
}

// A thread's equal share of `count` things, as the first and the end. For work too short to share
// as tasks.
inline std::pair<int64_t, int64_t> share_of(const ggml_compute_params &thread, int64_t count) {
    return {count * thread.ith / thread.nth, count * (thread.ith + 1) / thread.nth};
}

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The address of row (i1, i2, i3) of a tensor.
template <class T>
INLINE T *row_of(const ggml_tensor *t, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    char *row = static_cast<char *>(t->data) + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3];
    return reinterpret_cast<T *>(row);
}

// The same, with the rows counted through all three axes.
template <class T>
INLINE T *nth_row(const ggml_tensor *t, int64_t row) {
    return row_of<T>(t, row % t->ne[1], row / t->ne[1] % t->ne[2], row / t->ne[1] / t->ne[2]);
}

} // namespace fireside
