// Runs CUDA source on the host. Each thread of a block is a coroutine, which yields while it waits for others.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__ static
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

enum { MOST_THREADS = 256, STACK = 1 << 20 };
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[MOST_THREADS];
static unsigned long long offers[MOST_THREADS][2];
static long shuffles[MOST_THREADS], barriers[MOST_THREADS], events;
static int threads, finished[MOST_THREADS], is_faulty;
static void (*entry)();

static void wait_for(const long* counts, int thread) {
  while (counts[thread] < counts[threadIdx.x]) swapcontext(&contexts[threadIdx.x], &scheduler);
}

static void __syncthreads() {
  ++barriers[threadIdx.x], ++events;
  for (int thread = 0; thread < threads; ++thread) wait_for(barriers, thread);
}

template <class T> static T __shfl_sync(unsigned mask, T value, int lane, int width) {
  const int self = threadIdx.x, warp = self / 32 * 32, from = self / width * width + lane % width;
  const int parity = ++shuffles[self] % 2;
  is_faulty |= lane < 0 || !(mask >> self % 32 & 1) || !(mask >> from % 32 & 1);
  memcpy(&offers[self][parity], &value, sizeof value), ++events;
  for (int other = 0; other < 32; ++other)
    if (mask >> other & 1) wait_for(shuffles, warp + other);
  memcpy(&value, &offers[from][parity], sizeof value);
  return value;
}

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance, 32);
}

template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
static int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

static double erfinv(double y) {
  double low = -6, high = 6;
  for (int turn = 0; turn < 60; ++turn) (erf((low + high) / 2) < y ? low : high) = (low + high) / 2;
  return low;
}
#define erfinvf erfinv

// Returns whether a thread shuffled outside its mask, or waited for one that never came.
static int emulate(void (*kernel)(), int blocks, int threads_in_block) {
  char* stacks = (char*)malloc((size_t)STACK * threads_in_block);
  entry = kernel, threads = threads_in_block, is_faulty = 0;
  for (blockIdx.x = 0; blockIdx.x < blocks && !is_faulty; ++blockIdx.x) {
    for (int thread = 0; thread < threads; ++thread) {
      shuffles[thread] = barriers[thread] = finished[thread] = 0;
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack.ss_sp = stacks + (size_t)STACK * thread;
      contexts[thread].uc_stack.ss_size = STACK;
      contexts[thread].uc_link = &scheduler;
      makecontext(&contexts[thread], +[] { entry(), finished[threadIdx.x] = 1, ++events; }, 0);
    }
    for (int running = threads; running && !is_faulty;) {
      const long before = events;
      for (running = threadIdx.x = 0; threadIdx.x < threads; running += !finished[threadIdx.x++])
        if (!finished[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
      is_faulty |= events == before;
    }
  }
  free(stacks);
  return is_faulty;
}
