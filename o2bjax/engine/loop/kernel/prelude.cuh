// What every generated kernel starts with. LANES threads share a run, and MASK names those that shuffle together.

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// The value that another lane of this run holds. A run that fills several warps has its thread block to itself.
template <class T> INLINE T from_lane(T value, int lane) {
#if LANES <= 32
  return (T)__shfl_sync(MASK, +value, lane, LANES);
#else
  __shared__ T values[LANES];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  return values[lane];
#endif
}

// One exchange of a butterfly reduction.
template <class T> INLINE T from_partner(T value, int distance) {
  return distance < 32 ? (T)__shfl_xor_sync(MASK, +value, distance) : from_lane(value, threadIdx.x ^ distance);
}

// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011). Each pair of words is packed, the first on top.
INLINE uint64 threefry(uint64 key, uint64 counter) {
  const uint32 keys[] = {uint32(key >> 32), uint32(key), uint32(key >> 32) ^ uint32(key) ^ 0x1BD11BDAu};
  const int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  uint32 first = uint32(counter >> 32) + keys[0], second = uint32(counter) + keys[1];
#pragma unroll
  for (int round = 1; round <= 20; ++round) {
    const int rotation = rotations[(round - 1) % 8];
    first += second;
    second = (second << rotation | second >> (32 - rotation)) ^ first;
    if (round % 4 == 0) {
      first += keys[round / 4 % 3];
      second += keys[(round / 4 + 1) % 3] + round / 4;
    }
  }
  return uint64(first) << 32 | second;
}
