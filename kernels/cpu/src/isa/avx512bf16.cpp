#include "avx512bf16.h"

#include "../simd/table.h"

const splitfire::Isa splitfire::kAvx512Bf16 = kTable;
