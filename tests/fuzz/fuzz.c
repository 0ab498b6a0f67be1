#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

void fuzz_abort_if_bug(bool is_bug, const char *message) {
    if (!is_bug) return;
    fprintf(stderr, "%s\n", message);
    abort();
}

typedef struct {
    Arena *arena;
    Bytes input;
} FuzzCase;

static bool parse_and_run_input(void *context, Error *error) {
    const FuzzCase *fuzz_case = context;
    Bytes input = fuzz_case->input;
    const char *end = memchr(input.data, '\n', input.size);
    MATCH(end);
    size_t size = (size_t)(end - input.data);
    return fuzz_run_input(fuzz_case->arena, arena_copy(fuzz_case->arena, input.data, size),
                          (Bytes){end + 1, input.size - size - 1}, error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    FuzzCase fuzz_case = {arena_new(), {(const char *)data, size}};
    Error error = {};
    if (!error_try(parse_and_run_input, &fuzz_case, &error))
        fuzz_abort_if_bug(error.kind == ERROR_INTERNAL, error.message);
    arena_free(fuzz_case.arena);
    return 0;
}
