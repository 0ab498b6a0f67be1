#include "executor/job.h"

#include "base/json_write.h"
#include "executor/job_files.h"
#include "executor/timeline.h"
#include "runtime/onnxruntime/runtime.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

// How a worker's error message starts in the log.
static constexpr char ERROR_PREFIX[] = "passbook: ";
constexpr size_t MAX_LOG_SIZE = 1 << 20;

typedef VEC(const char *) Strings;

// Without a host file, these keep MPI on shared memory and loopback. The user's own settings take precedence.
static const char *const local_mpi_settings[][2] = {{"OMPI_MCA_pml", "ob1"},
                                                    {"OMPI_MCA_btl", "self,vader"},
                                                    {"OMPI_MCA_plm", "isolated"},
                                                    {"OMPI_MCA_oob_tcp_if_include", "lo"}};

bool job_require_mpi(Job *job) {
    const char *library = runtime_get_collectives_path(job->arena), *search_path = getenv("PATH");
    if (access(library, R_OK))
        return fail(
            job->error, ERROR_UNPROCESSABLE,
            "running on several devices requires %s, which is built only if Open MPI is found; install "
            "libopenmpi-dev and openmpi-bin, and run ./dev build",
            library);
    for (char *rest = arena_strdup(job->arena, search_path ? search_path : "/usr/bin"); rest;) {
        const char *directory = strsep(&rest, ":");
        job->mpirun = arena_printf(job->arena, "%s/mpirun", *directory ? directory : ".");
        if (!access(job->mpirun, X_OK)) return true;
    }
    return fail(job->error, ERROR_UNPROCESSABLE,
                "running on several devices requires mpirun, which is not in $PATH; install Open MPI "
                "(openmpi-bin on Debian)");
}

bool job_create(Job *job, const char *parent_directory) {
    char absolute_path[PATH_MAX];
    char *directory = realpath(parent_directory, absolute_path)
                          ? mkdtemp(arena_printf(job->arena, "%s/.passbook-execute-XXXXXX", absolute_path))
                          : nullptr;
    if (!directory)
        return fail(job->error, ERROR_INVALID, "cannot create a temporary directory in %s: %s",
                    parent_directory, strerror(errno));
    arena_own_temp_file(job->arena, directory);
    job->directory = directory;
    return true;
}

// Returns the path of the file `name`, which is removed with the job.
static const char *reserve_path(Job *job, const char *name) {
    char *path = arena_printf(job->arena, "%s/%s", job->directory, name);
    arena_own_temp_file(job->arena, path);
    return path;
}

bool job_add_file(Job *job, const char *name, InputStream *contents) {
    return job_write_file(reserve_path(job, name), contents, job->error);
}

static void write_session(const Job *job, size_t index, Buffer *task) {
    json_write_open(task, '{');
    if (job->is_random) json_write_integer_field(task, "seed", job->seed);
    if (job->is_traced)
        json_write_string_field(task, "trace", arena_printf(job->arena, JOB_TRACE_FILE, index));
    json_write_open_field(task, "runs", '[');
    json_write_open(task, '{');
    json_write_string_field(task, "inputs", arena_printf(job->arena, JOB_INPUTS_FILE, index));
    json_write_string_field(task, "outputs", arena_printf(job->arena, JOB_OUTPUTS_FILE, index));
    json_write_integer_field(task, "count", job->run_count);
    json_write_close(task, '}');
    json_write_close(task, ']');
    json_write_close(task, '}');
}

static bool write_task(Job *job, const JobRank *rank, size_t index) {
    Arena *arena = job->arena;
    Buffer *task = buffer_new(arena);
    json_write_open(task, '{');
    json_write_string_field(task, "model", rank->model);
    json_write_tree_field(task, "bfloat16_inputs", rank->bfloat16_inputs);
    json_write_tree_field(task, "outputs", rank->output_names);
    json_write_bool_field(task, "is_plan", job->is_plan);
    json_write_open_field(task, "sessions", '[');
    write_session(job, index, task);
    json_write_close(task, ']');
    json_write_close(task, '}');
    return job_add_file(job, arena_printf(arena, JOB_TASK_FILE, index),
                        stream_from_bytes(arena, buffer_get_bytes(task))) &&
           job_add_file(job, arena_printf(arena, JOB_INPUTS_FILE, index),
                        npz_write_arrays(arena, rank->inputs));
}

static void add_strings(Arena *arena, Strings *list, const char *const *strings) {
    for (; *strings; strings++) PUSH(arena, *list, *strings);
}

static void add_mpirun_arguments(const Job *job, size_t rank_count, Strings *arguments) {
    Arena *arena = job->arena;
    // Each worker takes its share of the machine's cores, so it must not be bound to one.
    add_strings(arena, arguments,
                STRINGS("mpirun", "-np", arena_printf(arena, "%zu", rank_count), "--oversubscribe",
                        "--bind-to", "none"));
    if (!geteuid()) PUSH(arena, *arguments, "--allow-run-as-root");
    if (job->hostfile) add_strings(arena, arguments, STRINGS("--hostfile", job->hostfile));
    for (char *const *variable = runtime_make_environment(arena); *variable; variable++)
        add_strings(arena, arguments, STRINGS("-x", *variable));
    if (getenv("PASSBOOK_COLLECTIVE_TIMEOUT"))
        add_strings(arena, arguments, STRINGS("-x", "PASSBOOK_COLLECTIVE_TIMEOUT"));
#ifdef __SANITIZE_ADDRESS__
    // Open MPI leaks, in components that it has unloaded by the time of the report.
    add_strings(arena, arguments, STRINGS("-x", "ASAN_OPTIONS=detect_leaks=0"));
#endif
}

static char *const *make_mpirun_environment(const Job *job) {
    Strings variables = {};
    add_strings(job->arena, &variables, (const char *const *)environ);
    for (size_t i = 0; !job->hostfile && i < COUNT_OF(local_mpi_settings); i++)
        if (!getenv(local_mpi_settings[i][0]))
            PUSH(job->arena, variables,
                 arena_printf(job->arena, "%s=%s", local_mpi_settings[i][0], local_mpi_settings[i][1]));
    PUSH(job->arena, variables, nullptr);
    return (char *const *)variables.items;
}

// Runs `program` with `log` as its output. However this process ends, the child gets exactly one SIGTERM, on
// which mpirun stops the ranks; a second signal from the terminal would make it skip that.
static bool run_program(Job *job, const char *program, Strings arguments, char *const *environment, int log,
                        int *wait_status) {
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        int null_device = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (null_device >= 0 && !prctl(PR_SET_PDEATHSIG, SIGTERM) && getppid() == parent && !setpgid(0, 0) &&
            dup2(null_device, STDIN_FILENO) >= 0 && dup2(log, STDOUT_FILENO) >= 0 &&
            dup2(log, STDERR_FILENO) >= 0)
            execve(program, (char *const *)arguments.items, environment);
        _exit(127);
    }
    while (child < 0 || waitpid(child, wait_status, 0) < 0)
        if (child < 0 || errno != EINTR)
            return fail(job->error, ERROR_INTERNAL, "cannot run %s: %s", program, strerror(errno));
    return true;
}

// Reports the first error of a worker, or else the text in `log`, without mpirun's horizontal rules.
static bool fail_with_log(Job *job, int log, int wait_status) {
    char *rest = arena_alloc(job->arena, MAX_LOG_SIZE + 1, 1);
    Buffer *text = buffer_new(job->arena);
    if (pread(log, rest, MAX_LOG_SIZE, 0) < 0) rest = nullptr;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        if (bytes_start_with(bytes_from_string(line), ERROR_PREFIX))
            return fail(job->error, ERROR_UNPROCESSABLE, "%s", line + strlen(ERROR_PREFIX));
        if (line[strspn(line, "- ")])
            buffer_printf(text, text->size ? " %s" : ": %s", line + strspn(line, " "));
    }
    const char *program = job->mpirun ? "mpirun" : "ONNX Runtime's process";
    return WIFSIGNALED(wait_status) ? fail(job->error, ERROR_INTERNAL, "%s ended with the signal \"%s\"%s",
                                           program, strsignal(WTERMSIG(wait_status)), buffer_get_string(text))
                                    : fail(job->error, ERROR_INTERNAL, "%s ended with status %d%s", program,
                                           WEXITSTATUS(wait_status), buffer_get_string(text));
}

static bool run_workers(Job *job, size_t rank_count) {
    Arena *arena = job->arena;
    const char *executable = runtime_get_executable_path(arena);
    Strings arguments = {};
    int wait_status, log = arena_own_file(arena, memfd_create("log", MFD_CLOEXEC));
    if (log < 0) return fail(job->error, ERROR_INTERNAL, "cannot create the log: %s", strerror(errno));
    if (job->mpirun) add_mpirun_arguments(job, rank_count, &arguments);
    add_strings(arena, &arguments, STRINGS(executable, JOB_WORKER_COMMAND, job->directory));
    PUSH(arena, arguments, nullptr);
    TRY(run_program(job, job->mpirun ? job->mpirun : executable, arguments,
                    job->mpirun ? make_mpirun_environment(job) : runtime_make_environment(arena), log,
                    &wait_status));
    return !wait_status || fail_with_log(job, log, wait_status);
}

bool job_run(Job *job, JobRank *ranks, size_t rank_count) {
    const char **output_paths = NEW_ARRAY(job->arena, const char *, rank_count);
    const char **trace_paths = NEW_ARRAY(job->arena, const char *, rank_count);
    Bytes *traces = NEW_ARRAY(job->arena, Bytes, rank_count);
    for (size_t i = 0; i < rank_count; i++) {
        trace_paths[i] = reserve_path(job, arena_printf(job->arena, JOB_TRACE_FILE, i));
        TRY(write_task(job, &ranks[i], i));
        output_paths[i] = reserve_path(job, arena_printf(job->arena, JOB_OUTPUTS_FILE, i));
    }
    TRY(run_workers(job, rank_count));
    for (size_t i = 0; i < rank_count; i++)
        TRY(job_read_arrays(job->arena, output_paths[i], &ranks[i].outputs, job->error) &&
            (!job->is_traced || job_read_text(job->arena, trace_paths[i], &traces[i], job->error)));
    return !job->is_traced || timeline_merge(job->arena, traces, rank_count, &job->trace, job->error);
}
