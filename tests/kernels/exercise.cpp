// Runs every vector kernel of one instruction set on fixed data, and prints the results as named lines of floats.
// It stands in for Python where only an emulator can run the library.
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "integer/layout.h"

using namespace splitfire;

extern "C" {
void* sf_open(const char*, int32_t, void*, int32_t);
int64_t sf_encode(Format, int32_t, int32_t, int32_t, const void*, void*);
int64_t sf_encode_quantised(Format, int32_t, int32_t, int32_t, Scaling, const float*, const void*, void*);
int64_t sf_encode_integers(int32_t, int32_t, int32_t, const Coding*, const IntegerArrays*, void*);
int32_t sf_supports_dot(const char*);
void sf_use_dot(void*, const char*);
int64_t sf_page_bytes(Cache);
bool sf_embed(void*, const void*, const int32_t*, int32_t, float, Rows);
bool sf_linear(void*, Rows, const void*, Rows, const float*, Activation);
bool sf_soft_cap(void*, Rows, float);
bool sf_norm(void*, Rows, const float*, float, Rows, Rows, float);
bool sf_rope(void*, Rows, const float*, int32_t, Rows);
bool sf_write_kv(void*, Cache, int32_t, Rows, Rows);
bool sf_attend(void*, Cache, int32_t, Rows, float, Rows, Window, const float*, const float*);
bool sf_sample(void*, const Rows*, const SamplingRow*, const LogitEdit*, const uint32_t*, int32_t*, SampledToken*);
}

constexpr int kRows = 530, kInputs = 602, kOutputs = 45, kWidth = 42;
std::mt19937 generator;
int32_t count, ramp[kRows], zeros[kRows];

std::vector<float> noise(int size) {
    std::vector<float> values(size);
    for (float& value : values) value = generator() % 65536 / 32768.f - 1;
    return values;
}

Rows view(std::vector<float>& values, int heads, int width) {
    return {values.data(), heads * width, width, heads, width, &count, ramp, zeros, ramp, 0};
}

void print(const char* name, const float* values, int size) {
    printf("%s", name);
    for (int i = 0; i < size; ++i) printf(" %.9g", values[i]);
    printf("\n");
}

void matmuls(void* engine) {
    std::vector<float> weights = noise(2 * kOutputs * kInputs), x = noise(kRows * kInputs), out(kRows * kInputs);
    std::vector<uint16_t> bf16, f16;
    for (float& weight : weights) {
        weight *= generator() % 100 ? 0.1f : 1e-12f / (1 + generator() % 9999);  // the tiny ones are escapes
        uint32_t bits;
        memcpy(&bits, &weight, 4);
        bf16.push_back(bits >> 16);
        f16.push_back(generator() & 0xa7ff);
    }
    std::vector<uint8_t> bytes(weights.size());
    for (uint8_t& byte : bytes) byte = generator() & 0xbf;
    std::vector<float> scales = noise(weights.size());
    for (float& scale : scales) scale *= 0.02f;
    const struct {
        const char* name;
        Format format;
        const void* values;
        Scaling scaling = {};
    } cases[] = {{"bf16", Format::kBf16, bf16.data()},
                 {"packed", Format::kPacked, bf16.data()},
                 {"f16", Format::kF16, f16.data()},
                 {"f32", Format::kF32, weights.data()},
                 {"int4", Format::kInt4, bytes.data(), {8, 2, 0}},
                 {"fp8", Format::kFp8, bytes.data(), {32, 4, 1}}};
    for (const auto& each : cases) {
        const auto encode = [&](uint8_t* to) {
            if (!each.scaling.groups) return sf_encode(each.format, kOutputs, kInputs, 1, each.values, to);
            return sf_encode_quantised(each.format, kOutputs, kInputs, 1, each.scaling, scales.data(), each.values, to);
        };
        std::vector<uint8_t> matrix(kLine + encode(nullptr));
        const int64_t stack[] = {1, kLine};
        memcpy(matrix.data(), stack, sizeof stack);
        encode(matrix.data() + kLine);
        for (count = 1; count <= 25; ++count) {
            sf_linear(engine, view(x, 1, kInputs), matrix.data(), view(out, 1, kOutputs), nullptr, {});
            print(each.name, out.data(), count * kOutputs);
        }
        sf_embed(engine, matrix.data(), ramp, 0, 1, view(out, 1, kInputs));
        print("embed", out.data(), count * kInputs);
    }
}

void mxfp4_matmuls(void* engine) {
    constexpr int kWhole = 608;  // inputs, in whole blocks
    std::vector<float> x = noise(40 * kWhole), out(40 * kOutputs), bias = noise(2 * kOutputs), scales(2 * kOutputs * kWhole / 32);
    std::vector<uint8_t> codes(2 * kOutputs * kWhole);
    for (uint8_t& code : codes) code = generator() % 16;
    for (float& scale : scales) scale = 1.f / (32 << generator() % 4);
    const auto encode = [&](uint8_t* to) {
        return sf_encode_quantised(Format::kMxfp4, kOutputs, kWhole, 1, {8, 1, 0}, scales.data(), codes.data(), to);
    };
    std::vector<uint8_t> matrix(kLine + encode(nullptr));
    const int64_t stack[] = {1, kLine};
    memcpy(matrix.data(), stack, sizeof stack);
    encode(matrix.data() + kLine);
    for (const Activation activation : {Activation{Activation::kClampedSwiglu, 1.7f, 1}, {Activation::kGeluTanh, 0, 0}}) {
        for (count = 1; count <= 40; count += 3) {
            sf_linear(engine, view(x, 1, kWhole), matrix.data(), view(out, 1, kOutputs), bias.data(), activation);
            sf_soft_cap(engine, view(out, 1, kOutputs), 2);
            print(activation.limit ? "mxfp4" : "gelu", out.data(), count * kOutputs);
        }
    }
}

// Multiplies with the best dot product that goes with the instruction set, which must be there.
void integer_matmuls(void* engine, const std::string& isa) {
    const std::string dot = isa == "neon" ? "neondot" : isa.find("avx512") == 0 ? "avx512vnni" : isa;
    if (!sf_supports_dot(dot.c_str())) abort();
    sf_use_dot(engine, dot.c_str());
    constexpr int kStored = 768, kValues = 2 * kOutputs * kStored;
    const struct {
        const char* name;
        Coding coding;
    } cases[] = {{"rotated8", {8, 128, 128, 128, 0, 1, {}}},
                 {"rotated4", {4, 64, 64, 64, 0, 1, {0, 17, 28, 36, 44, 50, 56, 62, 68, 73, 79, 85, 92, 100, 109, 127}}},
                 {"wide4", {4, 32, 32, 128, 0, 0, {0, 17, 28, 36, 44, 50, 56, 62, 168, 173, 179, 185, 192, 200, 209, 255}}},
                 {"k5", {5, 32, 256, 0, 1, 0, {}}},
                 {"k6", {6, 16, 256, 32, 0, 0, {}}}};
    std::vector<float> x = noise(25 * kStored), columns = noise(kStored), out(25 * kOutputs);
    for (const auto& [name, coding] : cases) {
        std::vector<uint8_t> codes(kValues), multipliers(kValues);
        std::vector<uint16_t> scales(kValues);
        for (uint8_t& code : codes) code = generator() % (1 << coding.bits);
        for (uint8_t& multiplier : multipliers) multiplier = generator() % 9 - 4;
        for (uint16_t& scale : scales) scale = generator() & 0x8fff;
        const uint8_t* own = has_multipliers(coding) ? multipliers.data() : nullptr;
        const IntegerArrays arrays{codes.data(), scales.data(), coding.has_offsets ? scales.data() + 1 : nullptr,
                                   own, coding.has_offsets ? own + 1 : nullptr, columns.data()};
        const int inputs = coding.rotated ? kInputs : kStored;
        std::vector<uint8_t> matrix(kLine + sf_encode_integers(kOutputs, inputs, 1, &coding, &arrays, nullptr));
        const int64_t stack[] = {1, kLine};
        memcpy(matrix.data(), stack, sizeof stack);
        sf_encode_integers(kOutputs, inputs, 1, &coding, &arrays, matrix.data() + kLine);
        for (count = 1; count <= 25; ++count) {
            sf_linear(engine, view(x, 1, inputs), matrix.data(), view(out, 1, kOutputs), nullptr, {});
            print(name, out.data(), count * kOutputs);
        }
    }
}

int main(int, char** arguments) {
    void* engine = sf_open(arguments[1], 2, nullptr, 0);
    std::iota(ramp, ramp + kRows, 0);
    matmuls(engine);
    mxfp4_matmuls(engine);
    integer_matmuls(engine, arguments[1]);

    count = kRows;
    std::vector<float> keys = noise(kRows * kWidth), values = noise(kRows * kWidth), table = noise(kRows * kWidth);
    Cache cache{nullptr, 1, 1, kWidth, kWidth, 0, KvType::kBf16};
    std::vector<uint8_t> pages(ceil_div(kRows, kPanel) * sf_page_bytes(cache));
    cache.data = pages.data();
    sf_write_kv(engine, cache, 0, view(keys, 1, kWidth), view(values, 1, kWidth));
    std::vector<float> queries = noise(kRows * 3 * kWidth), added = noise(queries.size()), out(queries.size());
    const Rows x = view(queries, 3, kWidth);
    sf_norm(engine, x, table.data(), 1e-5f, x, view(added, 3, kWidth), 0.5f);
    sf_rope(engine, x, table.data(), 0, x);
    sf_attend(engine, cache, 0, x, 0.5f, view(out, 3, kWidth), Window{}, nullptr, nullptr);
    print("attend", out.data(), out.size());
    cache.values_in_keys = 1;
    sf_write_kv(engine, cache, 0, view(keys, 1, kWidth), view(keys, 1, kWidth));
    sf_attend(engine, cache, 0, x, 0.5f, view(out, 3, kWidth), Window{70, 0}, nullptr, table.data());
    print("latent", out.data(), out.size());
    for (const KvType type : {KvType::kInt8, KvType::kFp8}) {
        for (const int latent : {0, 1}) {
            const Cache quantised{pages.data(), 1, 1, kWidth, latent ? 30 : kWidth, latent, type};
            sf_write_kv(engine, quantised, 0, view(keys, 1, kWidth), view(values, 1, kWidth));
            sf_attend(engine, quantised, 0, x, 0.5f, view(out, 3, kWidth), Window{}, nullptr, nullptr);
            print("8-bit", out.data(), out.size());
        }
    }

    count = 1;
    const Rows logits = view(table, 1, 1001);
    const LogitEdit edits[] = {{3, 2, 0.5f}, {1000, 0.5f, 1}};
    const std::vector<uint32_t> masks(32, 0x1a5);
    for (const float temperature : {0.f, 0.3f, 1.f}) {
        for (const int constrained : {0, 1}) {
            const SamplingRow row{temperature, 0.9f, 0.01f, 0.37f, 300, 3, 0, 2 * constrained, constrained - 1, -1, 0};
            SampledToken sampled;
            int32_t last_token;
            sf_sample(engine, &logits, &row, edits, masks.data(), &last_token, &sampled);
            const float results[] = {float(last_token), sampled.logprob, float(sampled.top_token_ids[2])};
            print("sample", results, 3);
        }
    }
}
