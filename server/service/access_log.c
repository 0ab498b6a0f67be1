// The access log: one line of JSON for each request. It contains no query, body or token.
#include "base/clock.h"
#include "service/internal.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

static constexpr int MAX_FIELD_LENGTH = 192;

// Even if every byte is escaped, a line stays within PIPE_BUF, so lines do not interleave.
static void write_truncated_field(Buffer *line, const char *key, const char *string) {
    if (!string) return;
    json_write_key(line, key);
    json_write_bytes(line, (Bytes){string, strnlen(string, MAX_FIELD_LENGTH)});
}

void access_log_begin(RequestState *state, const char *peer) {
    Timestamp now = clock_get_timestamp();
    json_write_open(state->log_line, '{');
    json_write_string_field(state->log_line, "time", now.string);
    json_write_string_field(state->log_line, "peer", peer);
    json_write_string_field(state->log_line, "method", state->route ? state->request->method : nullptr);
    write_truncated_field(state->log_line, "path", state->request->path);
    state->log_line_size = state->log_line->size;
}

void request_record_response(RequestState *state, const Response *response) {
    state->status = response->status;
    // The actor of a rejected request is unverified, and is omitted.
    write_truncated_field(state->log_line, "actor",
                          state->is_unauthenticated || state->has_token ? state->request->actor : nullptr);
    write_truncated_field(state->log_line, "error", response->detail);
    if (response->body->size >= 0) json_write_integer_field(state->log_line, "bytes", response->body->size);
    state->log_line_size = state->log_line->size;
}

// If the log is not being read, lines are dropped so that the server does not block. This runs while an arena
// is freed and must not throw, so the line is completed on the stack and not with json_write.h.
void access_log_end(const RequestState *state, double milliseconds) {
    struct pollfd log_poll = {.fd = state->service->options.log_descriptor, .events = POLLOUT};
    char line[PIPE_BUF];
    if (!state->log_line_size || log_poll.fd < 0 || poll(&log_poll, 1, 0) < 1) return;
    int size = snprintf(line, sizeof line, "%.*s,\"status\":%d,\"duration_ms\":%.3f}\n",
                        (int)state->log_line_size, state->log_line->data, state->status, milliseconds);
    (void)!write(log_poll.fd, line, MIN((size_t)size, sizeof line - 1));
}
