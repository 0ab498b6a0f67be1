// Child processes, for work that needs hard limits on time and memory: users' SQL and models. A child is this
// program under a hidden subcommand, and its standard input is a socket to the parent. The parent calls
// child_start, then child_send and child_await_response for each request. The child calls child_serve.
#pragma once

#include "base/stream.h"

#include <sys/types.h>

typedef struct {
    pid_t pid;       // 0 if no process is running
    int socket;      // the parent's end of the connection
    int wait_status; // the status from waitpid, once the process is stopped
} ChildProcess;

// Starts `passbook <command> <argument>`. `argument` may be nullptr.
[[nodiscard]] bool child_start(ChildProcess *child, const char *command, const char *argument,
                               char *const *environment, Error *error);
// Kills and reaps the process, if it is running.
void child_stop(ChildProcess *child);
// Returns whether the stopped process was terminated by the timer of child_set_timeout.
bool child_has_timed_out(const ChildProcess *child);
// Sends `message`, whose size must be known. Returns false if the child has closed the connection.
[[nodiscard]] bool child_send(const ChildProcess *child, InputStream *message);
// Waits for the response, and fails with the child's error if it sends one. If the child has exited, this
// also fails, and sets `child->pid` to 0. Throws if the run is cancelled during the wait.
[[nodiscard]] bool child_await_response(ChildProcess *child, Arena *arena, Bytes *response, Error *error);

// The remaining declarations are for the child process.
//
// Handles one request. `scratch` is cleared after the response is sent.
typedef bool ChildRequestHandler(void *context, Arena *scratch, Bytes request, Buffer *response,
                                 Error *error);
// Calls `handler` for each request, until the parent closes the connection.
void child_serve(Arena *arena, ChildRequestHandler *handler, void *context);
// Receives a further message of the current request.
[[nodiscard]] bool child_receive(Arena *arena, Bytes *message, Error *error);
// Terminates the process after `milliseconds`, unless the handler has returned by then.
void child_set_timeout(int64_t milliseconds);
// Until the handler returns, limits the data segment to `bytes` more than its size on entry to child_serve.
void child_limit_memory(int64_t bytes);
