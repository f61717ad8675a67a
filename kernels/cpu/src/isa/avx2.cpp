#include "avx2.h"

#include "../simd/table.h"

const splitfire::Isa splitfire::kAvx2 = kTable;
