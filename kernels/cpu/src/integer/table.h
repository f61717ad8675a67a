// Included last by each file under dot/ but amx.cpp. Beyond its header under isa/, that has supplied:
//   kDotRows                  the most rows whose sums the registers have room for
//   Weights<kSigned>(levels)  whose dot(inputs, sum) adds to each lane the products of its 4 levels and 4 int8 inputs.
//                             With kSigned, 128 is taken from each level
//   kTakesWideLevels          whether Weights<false> is exact for levels above 127; then kSigned is never needed
//   look_up(table, indices)   bytes from a table of 16
//   widen_bytes(bytes)        a vector of int8, as int32
#pragma once
#include "quantise.h"
#include "tile.h"

namespace splitfire {
namespace {

constexpr Dot kTable{stage, multiply_panel<multiply_span>, multiply_span, read_output, quantise};

}  // namespace
}  // namespace splitfire
