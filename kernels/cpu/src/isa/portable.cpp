#include "portable.h"

#include "../simd/table.h"

const splitfire::Isa splitfire::kPortable = kTable;
