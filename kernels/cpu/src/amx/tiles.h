// Intel's tile instructions. tests/kernels/stand_in/tiles.h defines this guard, and takes this file's place.
//
// They are written as assembly because the compilers' intrinsics are macros, which take no template argument as a
// tile's number, and because GCC's do not say that a load reads memory.
#ifndef SPLITFIRE_AMX_TILES_H
#define SPLITFIRE_AMX_TILES_H
#include <cpuid.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace splitfire {
namespace {

// Asks Linux to let this process use the tiles. It refuses if it is too old, or if a signal stack is too small.
inline bool request_tiles() {
    constexpr unsigned kBf16AndTile = 1 << 22 | 1 << 24;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16AndTile) == kBf16AndTile &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

inline bool has_byte_tiles() {
    constexpr unsigned kInt8 = 1 << 25;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & kInt8;
}

inline void load_tile_config(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
inline void store_tile_config(void* config) { asm volatile("sttilecfg (%0)" ::"r"(config) : "memory"); }
inline void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
inline void zero_tile() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
inline void load_tile(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// Loads data that will not be needed again soon, and so should displace little of the L1 cache.
template <int kTile>
inline void stream_tile(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void store_tile(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[row][output] += inputs[row][k] * weights[k / 2][output][k % 2], over 32 values of k, in bf16.
template <int kSums, int kInputs, int kWeights>
inline void multiply_tiles() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

// The same over 64 values of k, with weights[k / 4][output][k % 4] unsigned bytes, int8 inputs and int32 sums.
template <int kSums, int kInputs, int kWeights>
inline void multiply_byte_tiles() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

}  // namespace
}  // namespace splitfire
#endif
