// The C interface that abi.py declares.
#include <cstring>

#include "engine.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

using namespace splitfire;

const Isa* splitfire::supported_isa(const char* name) {
    const auto is = [&](const char* other) { return strcmp(name, other) == 0; };
#if defined(__x86_64__)
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool avx512bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
#ifdef SF_WITH_AMX
    if (is("amx") && avx512bf16) return amx_isa();
#endif
    if (is("avx512bf16") && avx512bf16) return &kAvx512Bf16;
    if (is("avx512") && avx512) return &kAvx512;
    if (is("avx2") && avx2) return &kAvx2;
#elif defined(__aarch64__)
    if (is("neon")) return &kNeon;
#endif
    return is("portable") ? &kPortable : nullptr;
}

namespace {

Split split_of(const Engine& engine, const Range* parts) {
    return parts ? Split(parts, parts + engine.peers.size) : Split();
}

}  // namespace

SF_API int32_t sf_supports(const char* isa) { return supported_isa(isa) != nullptr; }

SF_API Engine* sf_open(const char* isa, int32_t threads, void* board, int32_t seat) {
    return new Engine(*supported_isa(isa), threads, CoreBoard(board, seat, threads));
}

SF_API void sf_close(Engine* engine) { delete engine; }
SF_API void sf_rest(Engine* engine) { engine->pool.rest(); }
SF_API int32_t sf_announce(Engine* engine, int32_t has_prefill) { return engine->pool.board().announce(has_prefill); }

SF_API void sf_begin_recording(Engine* engine) {
    engine->programs.emplace_back();
    engine->recording = true;
}

SF_API int32_t sf_end_recording(Engine* engine) {
    engine->recording = false;
    return engine->programs.size() - 1;
}

SF_API bool sf_replay(Engine* engine, int32_t program) {
    return attempt([&] {
        for (const auto& operation : engine->programs[program]) operation();
    });
}

SF_API int64_t sf_progress(Engine* engine) { return engine->pool.progress(); }

SF_API int64_t sf_shared_bytes(int32_t size, int64_t slot_floats) {
    return Communicator::shared_bytes(size, slot_floats);
}

SF_API void sf_join(Engine* engine, uint8_t* memory, int32_t rank, int32_t size, int64_t slot_floats,
                    Transport transport) {
    engine->peers = Communicator(memory, rank, size, slot_floats, transport);
}

SF_API bool sf_all_gather(Engine* engine, Rows x, const Range* columns) {
    return submit(engine, [=, split = split_of(*engine, columns)] { all_gather(*engine, x, split); });
}

SF_API bool sf_all_reduce(Engine* engine, Rows x) {
    return submit(engine, [=] { all_reduce(*engine, x); });
}

SF_API bool sf_embed(Engine* engine, const Stack* table, const int32_t* token_ids, int32_t first_token, float scale,
                     Rows out) {
    return submit(engine, [=] { embed(*engine, matrix_at(*table, 0), token_ids, first_token, scale, out); });
}

SF_API bool sf_norm(Engine* engine, Rows x, const float* weight, float eps, Rows out, Rows add, float add_scale) {
    return submit(engine, [=] { norm(*engine, x, weight, eps, out, add, add_scale); });
}

SF_API bool sf_add(Engine* engine, Rows x, Rows delta, float scale) {
    return submit(engine, [=] { add(*engine, x, delta, scale); });
}

SF_API bool sf_gate(Engine* engine, Rows x, Rows gates, Activation activation) {
    return submit(engine, [=] { gate(*engine, x, gates, activation); });
}

SF_API bool sf_scale(Engine* engine, Rows x, const float* factor) {
    return submit(engine, [=] { scale(*engine, x, factor); });
}

SF_API bool sf_soft_cap(Engine* engine, Rows x, float cap) {
    return submit(engine, [=] { soft_cap(*engine, x, cap); });
}

SF_API bool sf_linear(Engine* engine, Rows x, const Stack* stack, Rows out, const float* bias, Activation activation) {
    return submit(engine, [=] { linear(*engine, x, *stack, out, bias, activation); });
}

SF_API bool sf_rope(Engine* engine, Rows x, const float* table, int32_t interleaved, Rows out) {
    return submit(engine, [=] { rope(*engine, x, table, interleaved, out); });
}

SF_API bool sf_write_kv(Engine* engine, Cache cache, int32_t layer, Rows keys, Rows values) {
    return submit(engine, [=] { write_kv(*engine, cache, layer, keys, values); });
}

SF_API bool sf_attend(Engine* engine, Cache cache, int32_t layer, Rows queries, float scale, Rows out,
                      Window window, const float* position_scales, const float* sinks) {
    return submit(engine, [=] { attend(*engine, cache, layer, queries, scale, out, window, position_scales, sinks); });
}

SF_API bool sf_route(Engine* engine, Rows scores, Routing routing, const float* bias, Rows choices,
                     const float* expert_scales) {
    return submit(engine, [=] { route(*engine, scores, routing, bias, choices, expert_scales); });
}

SF_API bool sf_experts(Engine* engine, Rows x, Rows choices, const Stack* up, const Stack* down, int32_t first_expert,
                       int32_t weighs_input, int32_t adds, Rows out, int32_t expert_parallel, const Range* parts,
                       const Range* outputs, Activation activation, const float* up_bias, const float* down_bias) {
    const Experts stacks{up, down, first_expert, bool(weighs_input), bool(expert_parallel),
                         split_of(*engine, parts), split_of(*engine, outputs), activation, up_bias, down_bias};
    return submit(engine, [=] { experts(*engine, x, choices, stacks, adds, out); });
}

SF_API bool sf_take_rows(Engine* engine, Rows x, const int32_t* indices, Rows out) {
    return submit(engine, [=] { take_rows(*engine, x, indices, out); });
}

SF_API int64_t sf_page_bytes(Cache cache) { return page_stride(cache); }

SF_API void sf_export_page(Cache cache, int32_t page, int32_t tokens, uint8_t* block, int64_t units,
                           int64_t unit_stride) {
    export_page(cache, page, tokens, block, units, unit_stride);
}

SF_API void sf_import_page(Cache cache, int32_t page, int32_t tokens, const uint8_t* block, int64_t units,
                           int64_t unit_stride) {
    import_page(cache, page, tokens, block, units, unit_stride);
}

// With no `out`, returns how large it must be. Returns 0 when memory runs out.
SF_API int64_t sf_encode(Format format, int32_t outputs, int32_t inputs, int32_t gated,
                         const uint8_t* values, uint8_t* out) {
    const Matrix shape{format, outputs, inputs, gated, {}, 0, 0, 0, 0, 0};
    int64_t bytes = 0;
    attempt([&] { bytes = out ? encode(shape, values, out) : encoded_bytes_at_most(shape); });
    return bytes;
}

// With no `out`, returns how large it must be.
SF_API int64_t sf_encode_quantised(Format format, int32_t outputs, int32_t inputs, int32_t gated, Scaling scaling,
                                   const float* scales, const uint8_t* values, uint8_t* out) {
    return encode_quantised({format, outputs, inputs, gated, scaling, 0, 0, 0, 0, 0}, values, scales, out);
}

SF_API double sf_burn(Engine* engine, int64_t rounds, int32_t integers) {
    constexpr int kTasks = 256;
    double operations[kTasks];
    const auto burn = integers ? engine->dot->burn : engine->isa.burn;
    engine->pool.run(kTasks, [&](int task, int) { operations[task] = burn(rounds); });
    return kTasks * operations[0];
}

SF_API int32_t sf_stream(Engine* engine, const uint8_t* data, int64_t bytes) {
    constexpr int64_t kChunk = 1 << 20;
    std::atomic<uint32_t> seen{0};
    engine->pool.run(ceil_div(bytes, kChunk), [&](int task, int) {
        seen ^= engine->isa.stream(data + task * kChunk, least(kChunk, bytes - task * kChunk));
    });
    return seen;
}
