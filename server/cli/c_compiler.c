#include "cli/c_compiler.h"

#include "base/vec.h"
#include "ir/compiled_kernels.h"
#include "runtime/onnxruntime/runtime.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr size_t MAX_DIAGNOSTICS_SIZE = 700;

typedef VEC(char *) Arguments;

static const char *get_variable(const char *name, const char *default_value) {
    const char *value = getenv(name);
    return value && strspn(value, " \t\n") < strlen(value) ? value : default_value;
}

// No shell is involved: `text` is only split at white space.
static void add_arguments(Arena *arena, Arguments *arguments, const char *text) {
    for (char *rest = arena_strdup(arena, text), *argument; (argument = strsep(&rest, " \t\n"));)
        if (*argument) PUSH(arena, *arguments, argument);
}

// The build copies ONNX Runtime's headers beside the executable.
static bool find_include_directory(Arena *arena, const char **directory, Error *error) {
    *directory =
        arena_printf(arena, "%s/include", dirname(arena_strdup(arena, runtime_get_executable_path(arena))));
    return !access(arena_printf(arena, "%s/onnxruntime_c_api.h", *directory), R_OK) ||
           fail(error, ERROR_UNPROCESSABLE,
                "compiling requires %s/onnxruntime_c_api.h; install libonnxruntime-dev, or onnxruntime-cpp "
                "from "
                "conda-forge, and run ./dev build",
                *directory);
}

static bool fail_with_diagnostics(const char *compiler, int log, int wait_status, Error *error) {
    char diagnostics[MAX_DIAGNOSTICS_SIZE + 1] = "";
    ssize_t size = pread(log, diagnostics, MAX_DIAGNOSTICS_SIZE, 0);
    for (ssize_t i = 0; i < size; i++)
        if (diagnostics[i] == '\n') diagnostics[i] = i + 1 < size ? ' ' : 0;
    return fail(
        error, ERROR_UNPROCESSABLE,
        "the C compiler \"%.100s\" ended with %s %d; it must support C23, and accept --march and $CFLAGS: %s",
        compiler, WIFSIGNALED(wait_status) ? "signal" : "status",
        WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : WEXITSTATUS(wait_status), diagnostics);
}

static bool run_compiler(Arena *arena, char *const *arguments, Error *error) {
    int wait_status, log = arena_own_file(arena, memfd_create("diagnostics", MFD_CLOEXEC));
    if (log < 0) return fail(error, ERROR_INTERNAL, "cannot create the compiler's log: %s", strerror(errno));
    posix_spawn_file_actions_t actions;
    pid_t pid;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
    int spawn_error = posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (spawn_error)
        return fail(error, ERROR_UNPROCESSABLE,
                    "cannot run the C compiler \"%.200s\": %s; install GCC, or name a C23 compiler in $CC",
                    arguments[0], strerror(spawn_error));
    while (waitpid(pid, &wait_status, 0) < 0)
        if (errno != EINTR)
            return fail(error, ERROR_INTERNAL, "cannot wait for the compiler: %s", strerror(errno));
    return !wait_status || fail_with_diagnostics(arguments[0], log, wait_status, error);
}

static char *reserve_path(Arena *arena, const char *directory, const char *name) {
    char *path = arena_printf(arena, "%s/%s", directory, name);
    arena_own_temp_file(arena, path);
    return path;
}

bool c_compiler_build_library(Arena *arena, Bytes source, const char *architecture, InputStream **library,
                              Error *error) {
    const char *include_directory, *parent = get_variable("TMPDIR", "/tmp");
    TRY(find_include_directory(arena, &include_directory, error));
    char *directory = mkdtemp(arena_printf(arena, "%s/passbook-compile-XXXXXX", parent));
    if (!directory)
        return fail(error, ERROR_INVALID, "cannot create a temporary directory in %s: %s", parent,
                    strerror(errno));
    arena_own_temp_file(arena, directory);
    char *source_path = reserve_path(arena, directory, KERNEL_SOURCE_FILE_NAME);
    char *library_path = reserve_path(arena, directory, "kernels.so");
    int descriptor = arena_own_file(arena, open(source_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (descriptor < 0)
        return fail(error, ERROR_INVALID, "cannot write %s: %s", source_path, strerror(errno));
    TRY(stream_copy_to_file(stream_from_bytes(arena, source), descriptor, &(int64_t){}, error));
    Arguments arguments = {};
    add_arguments(arena, &arguments, get_variable("CC", "cc"));
    add_arguments(arena, &arguments, KERNEL_COMPILER_FLAGS);
    PUSH(arena, arguments, arena_printf(arena, "-march=%s", architecture ? architecture : "native"));
    PUSH(arena, arguments, arena_printf(arena, "-I%s", include_directory));
    add_arguments(arena, &arguments, get_variable("CFLAGS", ""));
    PUSH(arena, arguments, source_path);
    add_arguments(arena, &arguments, "-lm -o");
    PUSH(arena, arguments, library_path);
    PUSH(arena, arguments, nullptr);
    TRY(run_compiler(arena, arguments.items, error));
    descriptor = arena_own_file(arena, open(library_path, O_RDONLY | O_CLOEXEC));
    if (descriptor < 0)
        return fail(error, ERROR_UNPROCESSABLE, "the C compiler \"%.200s\" wrote no library",
                    arguments.items[0]);
    *library = stream_from_file(arena, descriptor, 0, -1);
    return true;
}
