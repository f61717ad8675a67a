// The integer kernels on VNNI of either width. The including file has defined kDotRows and add_products.
#pragma once

namespace splitfire {
namespace {

constexpr bool kTakesWideLevels = true;

template <bool>
struct Weights {
    Bits levels;
    SF_INLINE explicit Weights(Bits levels) : levels(levels) {}
    SF_INLINE Ints dot(Bits inputs, Ints sum) const { return add_products(sum, levels, inputs); }
};

}  // namespace
}  // namespace splitfire

#include "../integer/table.h"
