// The interface between the fuzz targets, each of which defines fuzz_run_input, and their common entry point.
#pragma once

#include "base/bytes.h"

// Runs one input: a first `line` that selects the operation, and a `body`. Returns false if the input is
// rejected.
[[nodiscard]] bool fuzz_run_input(Arena *arena, const char *line, Bytes body, Error *error);
// If `is_bug`, prints `message` and aborts, so that libFuzzer saves the input.
void fuzz_abort_if_bug(bool is_bug, const char *message);

// libFuzzer's entry point.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
