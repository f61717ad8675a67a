#include "avx512.h"

#include "../simd/table.h"

const splitfire::Isa splitfire::kAvx512 = kTable;
