#include "base/child_process.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr size_t SEND_BUFFER_SIZE = 256 << 10;

typedef struct {
    int64_t kind; // an ErrorKind; the payload of a failure is its message
    int64_t size; // of the payload, in bytes
} MessageHeader;

static bool send_bytes(int socket, const void *data, size_t size) {
    for (size_t sent_bytes = 0; sent_bytes < size;) {
        ssize_t sent = send(socket, (const char *)data + sent_bytes, size - sent_bytes, MSG_NOSIGNAL);
        MATCH(sent >= 0 || errno == EINTR);
        sent_bytes += (size_t)MAX(sent, 0);
    }
    return true;
}

static bool receive_message(Arena *arena, int socket, ErrorKind *kind, Bytes *bytes) {
    InputStream *stream = stream_from_file(arena, socket, 0, -1);
    MessageHeader header;
    MATCH(stream_read_fully(stream, &header, sizeof header) == sizeof header);
    char *data = arena_alloc_raw(arena, (size_t)header.size);
    *kind = (ErrorKind)header.kind;
    *bytes = (Bytes){data, (size_t)header.size};
    return stream_read_fully(stream, data, bytes->size) == bytes->size;
}

bool child_start(ChildProcess *child, const char *command, const char *argument, char *const *environment,
                 Error *error) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets))
        return fail(error, ERROR_INTERNAL, "cannot create a socket for the %s: %s", command, strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    char *arguments[] = {"passbook", (char *)command, (char *)argument, nullptr};
    int spawn_error = posix_spawn(&child->pid, "/proc/self/exe", &actions, nullptr, arguments, environment);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    child->socket = sockets[0];
    if (!spawn_error) return true;
    close(sockets[0]);
    child->pid = 0;
    return fail(error, ERROR_INTERNAL, "cannot start the %s: %s", command, strerror(spawn_error));
}

void child_stop(ChildProcess *child) {
    if (!child->pid) return;
    kill(child->pid, SIGKILL);
    close(child->socket);
    while (waitpid(child->pid, &child->wait_status, 0) < 0 && errno == EINTR) continue;
    child->pid = 0;
}

bool child_has_timed_out(const ChildProcess *child) {
    return !child->pid && WIFSIGNALED(child->wait_status) && WTERMSIG(child->wait_status) == SIGALRM;
}

bool child_send(const ChildProcess *child, InputStream *message) {
    char chunk[SEND_BUFFER_SIZE];
    MATCH(send_bytes(child->socket, &(MessageHeader){.kind = ERROR_NONE, .size = message->size},
                     sizeof(MessageHeader)));
    for (size_t size; (size = stream_read_fully(message, chunk, sizeof chunk));)
        MATCH(send_bytes(child->socket, chunk, size));
    return true;
}

bool child_await_response(ChildProcess *child, Arena *arena, Bytes *response, Error *error) {
    ErrorKind kind;
    while (poll(&(struct pollfd){.fd = child->socket, .events = POLLIN}, 1, CANCELLATION_POLL_MS) == 0)
        cancellation_check();
    if (receive_message(arena, child->socket, &kind, response))
        return !kind || fail(error, kind, "%.*s", (int)response->size, response->data);
    child_stop(child);
    if (WIFSIGNALED(child->wait_status))
        return fail(error, ERROR_INTERNAL, "the worker process ended with the signal \"%s\"",
                    strsignal(WTERMSIG(child->wait_status)));
    return fail(error, ERROR_INTERNAL, "the worker process ended with status %d",
                WEXITSTATUS(child->wait_status));
}

bool child_receive(Arena *arena, Bytes *message, Error *error) {
    return receive_message(arena, STDIN_FILENO, &(ErrorKind){}, message) ||
           fail(error, ERROR_INTERNAL, "the parent process has closed the connection");
}

void child_set_timeout(int64_t milliseconds) {
    setitimer(ITIMER_REAL,
              &(struct itimerval){
                  .it_value = {.tv_sec = milliseconds / 1000, .tv_usec = milliseconds % 1000 * 1000}},
              nullptr);
}

// The size of the data segment on entry to child_serve. A sanitizer reserves terabytes.
static rlim_t initial_data_size;

static rlim_t read_data_size() {
    char line[128];
    rlim_t size = 0;
    FILE *status = fopen("/proc/self/status", "re");
    while (status && fgets(line, sizeof line, status))
        if (bytes_start_with(bytes_from_string(line), "VmData:"))
            size = strtoull(line + strlen("VmData:"), nullptr, 10) << 10;
    if (status) fclose(status);
    return size;
}

static void set_data_limit(rlim_t size) {
    struct rlimit limit;
    getrlimit(RLIMIT_DATA, &limit);
    setrlimit(RLIMIT_DATA,
              &(struct rlimit){.rlim_cur = MIN(size, limit.rlim_max), .rlim_max = limit.rlim_max});
}

void child_limit_memory(int64_t bytes) {
    set_data_limit(initial_data_size + (rlim_t)bytes);
}

// Unblocks the signals that the server had blocked, disables core dumps, and makes this process the first
// choice of the out-of-memory killer.
static void configure_worker_process() {
    sigset_t empty_set;
    sigemptyset(&empty_set);
    sigprocmask(SIG_SETMASK, &empty_set, nullptr);
    signal(SIGALRM, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){});
    FILE *oom_score_file = fopen("/proc/self/oom_score_adj", "we");
    if (oom_score_file) fputs("1000", oom_score_file), fclose(oom_score_file);
}

typedef struct {
    ChildRequestHandler *handler;
    void *context;
    Arena *scratch;
    Bytes request, response;
} WorkerRequest;

static bool handle_request(void *context, Error *error) {
    WorkerRequest *current = context;
    Buffer *response = buffer_new(current->scratch);
    TRY(current->handler(current->context, current->scratch, current->request, response, error));
    current->response = buffer_get_bytes(response);
    return true;
}

void child_serve(Arena *arena, ChildRequestHandler *handler, void *context) {
    Error error;
    configure_worker_process();
    initial_data_size = read_data_size();
    for (WorkerRequest current = {.handler = handler, .context = context, .scratch = arena_new_child(arena)};
         child_receive(current.scratch, &current.request, &error); arena_clear(current.scratch)) {
        bool succeeded = error_try(handle_request, &current, &error);
        child_set_timeout(0);
        set_data_limit(RLIM_INFINITY);
        Bytes response = succeeded ? current.response : bytes_from_string(error.message);
        MessageHeader header = {.kind = succeeded ? ERROR_NONE : error.kind, .size = (int64_t)response.size};
        send_bytes(STDIN_FILENO, &header, sizeof header);
        send_bytes(STDIN_FILENO, response.data, response.size);
    }
}
