// The integer formats' part of the C interface: choosing the dot product, quantising, and laying a matrix out.
#include <cstring>

#include "engine.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace splitfire {

const Dot* supported_dot(const char* name) {
    const auto is = [&](const char* other) { return strcmp(name, other) == 0; };
#if defined(__x86_64__)
    const bool vnni = supported_isa("avx512") && __builtin_cpu_supports("avx512vnni");
#ifdef SF_WITH_AMX
    if (is("amx") && vnni && supported_isa("amx")) return amx_dot();
#endif
    if (is("avx512vnni") && vnni) return &kAvx512VnniDot;
#ifdef SF_WITH_AVXVNNI
    constexpr unsigned kAvxVnni = 1 << 4;
    unsigned a, b, c, d;
    if (is("avxvnni") && supported_isa("avx2") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & kAvxVnni) return &kAvxVnniDot;
#endif
    if (is("avx2") && supported_isa("avx2")) return &kAvx2Dot;
#elif defined(__aarch64__) && defined(__linux__)
    if (is("neondot") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &kNeonDot;
#elif defined(__aarch64__) && defined(__APPLE__)
    if (is("neondot")) return &kNeonDot;
#endif
    return is("portable") ? &kPortableDot : nullptr;
}

namespace {

// Writes one output's codes into a span, whose bytes start as zeros.
template <int kBits>
void put_codes(const uint8_t* codes, int inputs, int column, uint8_t* quad) {
    constexpr int kHigh = kBits - 4;
    const int half = column / kHalfPanel;
    const auto merge = [](uint8_t* at, uint32_t bits) {
        uint32_t word;
        memcpy(&word, at, 4);
        word |= bits;
        memcpy(at, &word, 4);
    };
    quad += column % kHalfPanel * kGroup;
    for (const uint8_t* end = codes + inputs; codes < end; quad += quad_bytes(kBits)) {
        for (int group = 0; group < kQuadGroups; ++group, codes += kGroup) {
            uint32_t four;
            memcpy(&four, codes, 4);
            if (kBits == 8) {
                merge(quad + (2 * group + half) * kLine, four);
                continue;
            }
            merge(quad + group * kLine, (four & 0x0f0f0f0f) << 4 * half);
            const int bit = (2 * group + half) * kHigh;
            if (kHigh) merge(quad + (kQuadGroups + bit / 8) * kLine, (four >> 4 & 0x0f0f0f0f) << bit % 8);
        }
    }
}

// Writes one output's values into [value][output], if the format has them.
template <class T>
void put_column(const T* matrix, int64_t first, int count, int column, uint8_t* out) {
    for (int i = 0; matrix && i < count; ++i) memcpy(out + (i * kPanel + column) * sizeof(T), matrix + first + i, sizeof(T));
}

void put_row(const Coding& coding, const IntegerArrays& arrays, int64_t row, int inputs, int column, uint8_t* out) {
    const auto put = coding.bits == 4 ? put_codes<4> : coding.bits == 5 ? put_codes<5> : coding.bits == 6 ? put_codes<6> : put_codes<8>;
    for (int first = 0; first < inputs; first += kSpan) {
        const int count = least(inputs - first, kSpan);
        const SpanLayout layout = span_layout(coding, count);
        const int64_t scale = row * ceil_div(inputs, coding.scale_inputs) + first / coding.scale_inputs;
        const int64_t block = (row * inputs + first) / coding.block_inputs;
        const int scales = ceil_div(count, coding.scale_inputs), blocks = count / coding.block_inputs;
        put_column(arrays.scales, scale, scales, column, out);
        put_column(arrays.offsets, scale, scales, column, out + layout.offsets);
        put_column(arrays.multipliers, block, blocks, column, out + layout.multipliers);
        put_column(arrays.offset_multipliers, block, blocks, column, out + layout.offset_multipliers);
        put(arrays.codes + row * inputs + first, count, column, out + layout.codes);
        out += layout.end;
    }
}

}  // namespace
}  // namespace splitfire

using namespace splitfire;

SF_API int32_t sf_supports_dot(const char* name) { return supported_dot(name) != nullptr; }
SF_API void sf_use_dot(Engine* engine, const char* name) { engine->dot = supported_dot(name); }

// With no `out`, returns how large it must be.
SF_API int64_t sf_encode_integers(int32_t outputs, int32_t inputs, int32_t gated, const Coding* coding,
                                  const IntegerArrays* arrays, uint8_t* out) {
    const int stored = stored_inputs(*coding, inputs);
    Matrix matrix{Format::kIntegers, outputs, inputs, gated, {}, 0, stored / kGroup, 0, 2 * kLine, 0};
    matrix.panels = ceil_div(outputs, gated ? kHalfPanel : kPanel);
    matrix.panels_offset = matrix.extras_offset + coding->rotated * stored * sizeof(float);
    const int64_t panel_bytes = span_layout(*coding, stored).end;
    const int64_t total_bytes = matrix.panels_offset + matrix.panels * panel_bytes;
    if (!out) return total_bytes;
    memset(out, 0, total_bytes);
    memcpy(out, &matrix, sizeof matrix);
    memcpy(out + kLine, coding, sizeof *coding);
    if (coding->rotated) memcpy(out + matrix.extras_offset, arrays->columns, inputs * sizeof(float));
    for (int64_t panel = 0; panel < matrix.panels; ++panel) {
        for (int column = 0; column < kPanel; ++column) {
            const int64_t row = source_row(matrix, panel, column);
            if (row >= 0) put_row(*coding, *arrays, row, stored, column, out + matrix.panels_offset + panel * panel_bytes);
        }
    }
    return total_bytes;
}

SF_API void sf_quantise(const char* dot, const Coding* coding, const float* weights, int32_t rows, int32_t inputs,
                        const float* columns, uint8_t* codes, float* scales) {
    supported_dot(dot)->quantise(*coding, weights, rows, inputs, columns, codes, scales);
}

// Adds each weight's share of its row's sum of squares to its column's total. Returns the sum of all squares.
// The order of the sums is fixed, so that every machine gets the same bits.
SF_API double sf_add_column_shares(const float* weights, int32_t rows, int32_t inputs, double* shares) {
    constexpr int kChains = 8;
    double total = 0;
    for (int row = 0; row < rows; ++row, weights += inputs) {
        double chains[kChains] = {}, power = 0;
        int i = 0;
        for (; i + kChains <= inputs; i += kChains) {
            for (int k = 0; k < kChains; ++k) chains[k] += double(weights[i + k]) * weights[i + k];
        }
        for (; i < inputs; ++i) power += double(weights[i]) * weights[i];
        for (const double chain : chains) power += chain;
        total += power;
        const double inverse = power > 0 ? 1 / power : 0;
        for (i = 0; i < inputs; ++i) shares[i] += double(weights[i]) * weights[i] * inverse;
    }
    return total;
}
