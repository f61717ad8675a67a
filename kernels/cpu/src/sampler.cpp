// The sampler's part of the C interface, which sampler.py calls.
#include "engine.h"

using namespace splitfire;

SF_API bool sf_fill_placeholders(Engine* engine, int32_t* token_ids, const int32_t* count, const int32_t* slots,
                                 const int32_t* last_tokens) {
    return submit(engine, [=] {
        for (int row = 0; row < *count; ++row) {
            if (token_ids[row] < 0) token_ids[row] = last_tokens[slots[row]];
        }
    });
}

SF_API bool sf_sample(Engine* engine, const Rows* logits, const SamplingRow* rows, const LogitEdit* edits,
                      const uint32_t* masks, int32_t* last_tokens, SampledToken* sampled) {
    return attempt([&] {
        const int count = *logits->count, vocabulary = logits->width;
        engine->run_with_scratch(count, sampling_scratch_bytes(vocabulary), [&](int row, uint8_t* scratch) {
            sampled[row] = engine->isa.sample(head_at(*logits, row), vocabulary, rows[row], edits, masks, scratch);
        });
        for (int row = 0; row < count; ++row) last_tokens[rows[row].slot] = std::max(sampled[row].token_id, 0);
        // The step is over. Sending its tokens on needs a core, and should find an idle one.
        engine->pool.pause();
    });
}
