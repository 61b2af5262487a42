// A program for the benchmark, which prints what this machine allows on the given number of
// threads: the bytes that it can read in a second, and the 8-bit products that it can sum.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "panel.h"

using namespace fireside;

// Far larger than any cache.
constexpr size_t MEMORY = size_t(1) << 30;
// Enough independent sums to keep every multiplier busy.
constexpr int CHAINS = 12;
constexpr int64_t STEPS = 10'000'000;

static void keep(Words v) { asm volatile("" : : "v"(v)); }

static void read(const char *memory, size_t size) {
    Words sum = {};
    for (size_t at = 0; at + sizeof(Words) <= size; at += sizeof(Words)) {
        prefetch<PREFETCH_INTO>(uintptr_t(memory) + at + PREFETCH_BYTES);
        sum += load<Words>(memory + at);
    }
    keep(sum);
}

// The inner step of dot.h, with nothing to load, unpack or scale.
static void multiply() {
    Words sums[CHAINS] = {}, bytes = {};
    for (int64_t step = 0; step < STEPS; step++)
        unrolled<CHAINS>([&](int i) ALWAYS_INLINE {
            asm volatile("" : "+v"(bytes));
            if constexpr (VNNI)
                sums[i] = Words(dot_bytes(Ints(sums[i]), bytes, bytes));
            else
                sums[i] = in_order(add_shorts(sums[i], multiply_bytes(bytes, bytes)));
        });
    unrolled<CHAINS>([&](int i) ALWAYS_INLINE { keep(sums[i]); });
}

// The median time for every thread to do work(its number).
template <class Work>
static double seconds(int count, Work work) {
    double times[3];
    for (double &time : times) {
        const auto began = std::chrono::steady_clock::now();
        std::vector<std::thread> threads;
        for (int i = 0; i < count; i++)
            threads.emplace_back(work, i);
        for (std::thread &thread : threads)
            thread.join();
        time = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    }
    std::sort(times, times + 3);
    return times[1];
}

int main(int, char **arguments) {
    const int threads = std::atoi(arguments[1]);
    char *memory = static_cast<char *>(std::aligned_alloc(2 << 20, MEMORY));
    madvise(memory, MEMORY, MADV_HUGEPAGE);
    std::memset(memory, 1, MEMORY);
    const size_t share = MEMORY / threads;
    const double reading = seconds(threads, [&](int i) { read(memory + i * share, share); });
    const double multiplying = seconds(threads, [](int) { multiply(); });
    std::printf("%g %g\n", MEMORY / reading, threads * STEPS * CHAINS * 4 * LANES / multiplying);
}
