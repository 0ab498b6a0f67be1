// Replaces libFuzzer in ordinary builds: runs a target on each file given as an argument.
#include "base/stream.h"
#include "fuzz.h"

#include <fcntl.h>
#include <stdio.h>

static bool replay_files(void *paths, Error *error) {
    for (char **path = paths; *path; path++) {
        Arena *arena = arena_new();
        InputStream *file =
            stream_from_file(arena, arena_own_file(arena, open(*path, O_RDONLY | O_CLOEXEC)), 0, -1);
        Bytes input;
        TRY(stream_read_all(arena, file, ARENA_LIMIT, *path, &input, error));
        fprintf(stderr, "%s\n", *path);
        LLVMFuzzerTestOneInput((const uint8_t *)input.data, input.size);
        arena_free(arena);
    }
    return true;
}

int main(int argument_count, char **arguments) {
    Error error = {.message = "expected at least one input file as an argument"};
    if (argument_count < 2 || !error_try(replay_files, arguments + 1, &error))
        fuzz_abort_if_bug(true, error.message);
    return 0;
}
