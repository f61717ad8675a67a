#include "neon.h"

#include "../simd/table.h"

const splitfire::Isa splitfire::kNeon = kTable;
