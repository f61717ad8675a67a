// The vector types. The including file has defined kLanes.
//
// Everything under simd/ is in an unnamed namespace and uses no library template, so that the linker cannot hand one
// instruction set's copy of a function to another.
#pragma once
#include <string.h>

#include "../isa.h"

#define SF_INLINE inline __attribute__((always_inline))
#define SF_LAMBDA __attribute__((always_inline))
#define SF_UNROLL _Pragma("GCC unroll 32")

namespace splitfire {
namespace {

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

// A slice of a panel is one vector of outputs from its left half, and the same one from its right.
constexpr int kSlices = kHalfPanel / kLanes;
template <class T>
struct Slice {
    T left, right;
};

constexpr float kInfinity = __builtin_inff();

template <class T = Vec>
SF_INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
SF_INLINE void store(void* to, T value) {
    memcpy(to, &value, sizeof value);
}

SF_INLINE Vec splat(float value) { return value - Vec{}; }

// The first `count` lanes, if fewer than all.
SF_INLINE Vec load_some(const float* from, int count, float fill = 0) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    Vec value = splat(fill);
    for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
    return value;
}

template <class Element, class T>
SF_INLINE void store_some(Element* to, T value, int count) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
    for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

}  // namespace
}  // namespace splitfire
