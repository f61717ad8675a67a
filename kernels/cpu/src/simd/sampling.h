// Picks one token from one row of logits, without sorting them.
#pragma once
#include "math.h"

namespace splitfire {
namespace {

// The largest value, or NaN if any is not finite.
float finite_maximum(const float* values, int count) {
    Vec highest = splat(-kInfinity), poison{};
    for (int i = 0; i < count; i += kLanes) {
        const Vec value = load_some(values + i, count - i, values[0]);
        highest = larger(value, highest);
        poison += value - value;
    }
    return max_lanes(highest) + sum_lanes(poison);
}

int first_equal(const float* values, int count, float wanted) {
    constexpr int kStride = 8 * kLanes;
    int i = 0;
    for (; i + kStride <= count; i += kStride) {
        Vec highest = load(values + i);
        SF_UNROLL for (int j = kLanes; j < kStride; j += kLanes) highest = larger(load(values + i + j), highest);
        if (max_lanes(highest) == wanted) break;
    }
    while (values[i] != wanted) ++i;
    return i;
}

// A row's unnormalised probabilities, of which the largest is 1. They are padded with zeros to four vectors.
struct Weights {
    float* values;
    int count;

    Weights(const float* logits, int vocabulary, float maximum, float temperature, float* memory)
        : values(memory), count(round_up(vocabulary, 4 * kLanes)) {
        const float scale = kLog2E / temperature;
        for (int i = 0; i < count; i += kLanes) {
            store(values + i, power_of_two((load_some(logits + i, vocabulary - i, -kInfinity) - maximum) * scale));
        }
    }

    // Of one span's weights from `floor` up: their sum, or how many they are.
    template <bool kCount = false>
    SF_INLINE float span_total(int first, float floor) const {
        Vec totals[4]{};
        for (int i = first, end = least(first + kSpan, count); i < end; i += 4 * kLanes) {
            SF_UNROLL for (int v = 0; v < 4; ++v) {
                const Vec weight = load(values + i + v * kLanes);
                totals[v] += weight >= floor ? (kCount ? splat(1) : weight) : Vec{};
            }
        }
        return sum_lanes(totals[0] + totals[1] + (totals[2] + totals[3]));
    }

    template <bool kCount = false>
    double total(float floor) const {
        double sum = 0;
        for (int first = 0; first < count; first += kSpan) sum += span_total<kCount>(first, floor);
        return sum;
    }

    // The highest floor, from `floor` to 1, that keeps a total of `wanted`. Positive floats order as their bits do.
    template <bool kCount = false>
    float highest_floor(float floor, double wanted) const {
        const float one = 1;
        uint32_t low = load<uint32_t>(&floor), high = load<uint32_t>(&one);
        while (low < high) {
            const uint32_t middle = high - (high - low) / 2;
            if (total<kCount>(load<float>(&middle)) >= wanted) low = middle;
            else high = middle - 1;
        }
        return load<float>(&low);
    }

    int pick(float floor, float uniform) const {
        double remaining = uniform * total(floor);
        int first = 0;
        for (; first + kSpan < count; first += kSpan) {
            const float span = span_total(first, floor);
            if (remaining < span) break;
            remaining -= span;
        }
        // If rounding carries the sum past the last kept token, that one is the choice.
        int token = first;
        for (; token < least(first + kSpan, count) - 1; ++token) {
            if (values[token] >= floor && (remaining -= values[token]) < 0) break;
        }
        while (token > 0 && (values[token] < floor || values[token] == 0)) --token;
        return token;
    }
};

float edited(float logit, const LogitEdit& edit) {
    logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.shift;
    return logit < __FLT_MAX__ ? (logit > -__FLT_MAX__ ? logit : -__FLT_MAX__) : __FLT_MAX__;
}

// Writes the logits with -infinity for each token that is not allowed, and returns the largest.
float mask(const float* logits, int vocabulary, const uint32_t* allowed, float* out) {
    Vec highest = splat(-kInfinity);
    for (int i = 0; i < vocabulary; i += kLanes) {
        const Bits bits = (Bits{} + (allowed[i / 32] >> i % 32)) >> Bits(lane_numbers()) & 1;
        const Vec value = bits != 0 ? load_some(logits + i, vocabulary - i, -kInfinity) : splat(-kInfinity);
        store_some(out + i, value, vocabulary - i);
        highest = larger(value, highest);
    }
    return max_lanes(highest);
}

int choose(const float* logits, int vocabulary, float maximum, const SamplingRow& row, const LogitEdit* edits,
           const uint32_t* masks, float* scratch) {
    if (row.scored_token >= 0) return row.scored_token;
    if (row.first_edit < row.end_edit) {
        logits = static_cast<float*>(memcpy(scratch, logits, vocabulary * sizeof(float)));
        for (int i = row.first_edit; i < row.end_edit; ++i) {
            float& logit = scratch[edits[i].token_id];
            logit = edited(logit, edits[i]);
        }
        maximum = finite_maximum(logits, vocabulary);
    }
    if (row.mask >= 0) {
        maximum = mask(logits, vocabulary, masks + row.mask * ceil_div(vocabulary, 32), scratch);
        logits = scratch;
    }
    if (row.temperature == 0) return first_equal(logits, vocabulary, maximum);
    const Weights weights(logits, vocabulary, maximum, row.temperature, scratch);
    float floor = 0;
    if (row.top_k > 0 && row.top_k < vocabulary) floor = weights.highest_floor<true>(floor, row.top_k);
    if (row.top_p < 1) floor = weights.highest_floor(floor, row.top_p * weights.total(floor));
    return weights.pick(floor > row.min_p ? floor : row.min_p, row.uniform);
}

void find_top_tokens(const float* logits, int vocabulary, int wanted, int32_t* tokens) {
    for (int token = 0; token < vocabulary && wanted; ++token) {
        if (token >= wanted && logits[token] <= logits[tokens[wanted - 1]]) continue;
        int place = least(token, wanted - 1);
        for (; place > 0 && logits[tokens[place - 1]] < logits[token]; --place) tokens[place] = tokens[place - 1];
        tokens[place] = token;
    }
}

SampledToken sample(const float* logits, int vocabulary, const SamplingRow& row, const LogitEdit* edits,
                    const uint32_t* masks, uint8_t* memory) {
    float* scratch = reinterpret_cast<float*>(memory);
    const float maximum = finite_maximum(logits, vocabulary);
    SampledToken out{};
    out.token_id = maximum == maximum ? choose(logits, vocabulary, maximum, row, edits, masks, scratch) : -1;
    if (out.token_id < 0 || row.top_logprobs < 0) return out;
    const float log_total = __builtin_log(Weights(logits, vocabulary, maximum, 1, scratch).total(0));
    const int wanted = least(row.top_logprobs, vocabulary);
    find_top_tokens(logits, vocabulary, wanted, out.top_token_ids);
    out.logprob = logits[out.token_id] - maximum - log_total;
    for (int i = 0; i < wanted; ++i) out.top_logprobs[i] = logits[out.top_token_ids[i]] - maximum - log_total;
    return out;
}

}  // namespace
}  // namespace splitfire
