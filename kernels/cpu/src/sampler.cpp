// The sampler's part of the C interface, which sampler.py declares.
#include "engine.h"

using namespace splitfire;

struct SamplingRow {
    float temperature, top_p, min_p, uniform;
    int32_t top_k, top_logprobs, first_edit, end_edit, mask, scored_token, slot;
};

struct SampledToken {
    int32_t token;
    float logprob;
    int32_t top_tokens[kMaxTopLogprobs];
    float top_logprobs[kMaxTopLogprobs];
};

SF_API bool sf_fill_placeholders(Engine* engine, int32_t* token_ids, const int32_t* count, const int32_t* slots,
                                 const int32_t* last_tokens) {
    return submit(engine, [=] {
        for (int row = 0; row < *count; ++row) {
            if (token_ids[row] < 0) token_ids[row] = last_tokens[slots[row]];
        }
    });
}

SF_API bool sf_sample_rows(Engine* engine, Rows logits, const SamplingRow* rows, const int32_t* tokens, const float* penalties,
 const float* shifts,
                      const uint32_t* masks, int32_t* last_tokens, SampledToken* sampled) {
    return attempt([&] {
        engine->run_with_scratch(*logits.count, sampling_scratch_bytes(logits.width), [&](int row, uint8_t* scratch) {
            const uint32_t* mask = rows[row].mask < 0 ? nullptr : masks + rows[row].mask * ceil_div(logits.width, 32);
            const SamplingRow& r = rows[row];
            const Draw draw{r.temperature, r.top_p, r.min_p, r.uniform, r.top_k, r.top_logprobs, r.end_edit - r.first_edit,
                            tokens + r.first_edit, penalties + r.first_edit, shifts + r.first_edit, mask, r.scored_token};
            Drawn drawn{};
            engine->isa.sample(head_at(logits, row), logits.width, draw, drawn, scratch);
            sampled[row].token = drawn.token, sampled[row].logprob = drawn.logprob;
            std::copy_n(drawn.top_tokens, kMaxTopLogprobs, sampled[row].top_tokens);
            std::copy_n(drawn.top_logprobs, kMaxTopLogprobs, sampled[row].top_logprobs);
        });
        for (int row = 0; row < *logits.count; ++row) last_tokens[rows[row].slot] = std::max(sampled[row].token, 0);
        // The step is over. Sending its tokens on needs a core, and should find an idle one.
        engine->pool.pause();
    });
}
