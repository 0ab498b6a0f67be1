// The operators that may run in place: write their only output over an input of the same dtype and element
// count. `lower` selects such launches, and `check-plan` verifies them.
#pragma once

#include "ir/schema/opcode.h"

#include <stdint.h>

// Only the inputs below this index can be overwritten.
constexpr uint32_t MAX_IN_PLACE_INPUTS = 3;

// Returns whether the output of `opcode` may overwrite input `input_index`.
bool in_place_allows_input(OpCode opcode, uint64_t input_index);
