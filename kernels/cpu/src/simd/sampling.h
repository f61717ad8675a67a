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

// A row's unnormalised probabilities, of which the largest is 1. They are padded with zeros to whole spans.
struct Weights {
    float* values;
    int count;

    Weights(const float* logits, int vocabulary, float maximum, float temperature, float* memory)
        : values(memory), count(round_up(vocabulary, kSpan)) {
        const float scale = kLog2E / temperature;
        for (int i = 0; i < count; i += kLanes) {
            store(values + i, power_of_two((load_some(logits + i, vocabulary - i, -kInfinity) - maximum) * scale));
        }
    }

    // Of one span's weights from `floor` up: their sum, or how many they are.
    template <bool kCount = false>
    SF_INLINE float span_total(int first, float floor) const {
        Vec totals[4]{};
        for (int i = first; i < first + kSpan; i += 4 * kLanes) {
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
        for (; token < first + kSpan - 1; ++token) {
            if (values[token] >= floor && (remaining -= values[token]) < 0) break;
        }
        while (token > 0 && (values[token] < floor || values[token] == 0)) --token;
        return token;
    }
};

float edited(float logit, const Draw& draw, int64_t edit) {
    logit = (logit > 0 ? logit / draw.penalties[edit] : logit * draw.penalties[edit]) + draw.shifts[edit];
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

int choose(const float* logits, int vocabulary, float maximum, const Draw& draw, float* scratch) {
    if (draw.scored_token >= 0) return draw.scored_token;
    if (draw.edits) {
        logits = static_cast<float*>(memcpy(scratch, logits, vocabulary * sizeof(float)));
        for (int64_t i = 0; i < draw.edits; ++i) {
            float& logit = scratch[draw.edit_tokens[i]];
            logit = edited(logit, draw, i);
        }
        maximum = finite_maximum(logits, vocabulary);
    }
    if (draw.allowed) {
        maximum = mask(logits, vocabulary, draw.allowed, scratch);
        logits = scratch;
    }
    if (draw.temperature == 0) return first_equal(logits, vocabulary, maximum);
    const Weights weights(logits, vocabulary, maximum, draw.temperature, scratch);
    float floor = 0;
    if (draw.top_k > 0 && draw.top_k < vocabulary) floor = weights.highest_floor<true>(floor, draw.top_k);
    if (draw.top_p < 1) floor = weights.highest_floor(floor, draw.top_p * weights.total(floor));
    return weights.pick(floor > draw.min_p ? floor : draw.min_p, draw.uniform);
}

void find_likeliest(const float* logits, int vocabulary, int wanted, int32_t* tokens) {
    for (int token = 0; token < vocabulary && wanted; ++token) {
        if (token >= wanted && logits[token] <= logits[tokens[wanted - 1]]) continue;
        int place = least(token, wanted - 1);
        for (; place > 0 && logits[tokens[place - 1]] < logits[token]; --place) tokens[place] = tokens[place - 1];
        tokens[place] = token;
    }
}

void sample(const float* logits, int vocabulary, const Draw& draw, Drawn& drawn, uint8_t* memory) {
    float* scratch = reinterpret_cast<float*>(memory);
    const float maximum = finite_maximum(logits, vocabulary);
    drawn.token = maximum == maximum ? choose(logits, vocabulary, maximum, draw, scratch) : -1;
    if (drawn.token < 0) return;
    drawn.logit = logits[drawn.token];
    for (int64_t i = 0; i < draw.edits; ++i) {
        if (draw.edit_tokens[i] == drawn.token) drawn.logit = edited(drawn.logit, draw, i);
    }
    if (draw.top_logprobs < 0) return;
    const float log_total = __builtin_log(Weights(logits, vocabulary, maximum, 1, scratch).total(0));
    const int wanted = least(draw.top_logprobs, vocabulary);
    find_likeliest(logits, vocabulary, wanted, drawn.top_tokens);
    drawn.log_sum_exp = maximum + log_total;
    drawn.logprob = logits[drawn.token] - maximum - log_total;
    for (int i = 0; i < wanted; ++i) drawn.top_logprobs[i] = logits[drawn.top_tokens[i]] - maximum - log_total;
}

}  // namespace
}  // namespace splitfire
