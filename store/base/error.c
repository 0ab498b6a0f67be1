#include "base/error.h"

#include <assert.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef struct TryFrame {
    jmp_buf jump_buffer;
    Error *error;
    struct TryFrame *outer;
} TryFrame;

static thread_local TryFrame *innermost_frame;
static thread_local const atomic_bool *cancellation_flag;

static void format_error(Error *error, ErrorKind kind, const char *format, va_list arguments) {
    error->kind = kind;
    vsnprintf(error->message, sizeof error->message, format, arguments);
}

void error_set(Error *error, ErrorKind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_error(error, kind, format, arguments);
    va_end(arguments);
}

void error_add_prefix(Error *error, const char *format, ...) {
    Error cause = *error, prefix;
    va_list arguments;
    va_start(arguments, format);
    format_error(&prefix, cause.kind, format, arguments);
    va_end(arguments);
    error_set(error, cause.kind, "%.300s: %s", prefix.message, cause.message);
}

bool error_try(TryFunction *function, void *context, Error *error) {
    TryFrame frame = {.error = error, .outer = innermost_frame};
    volatile bool succeeded = false;
    innermost_frame = &frame;
    if (setjmp(frame.jump_buffer) == 0) succeeded = function(context, error);
    innermost_frame = frame.outer;
    return succeeded;
}

void error_throw(ErrorKind kind, const char *format, ...) {
    assert(innermost_frame);
    va_list arguments;
    va_start(arguments, format);
    format_error(innermost_frame->error, kind, format, arguments);
    va_end(arguments);
    longjmp(innermost_frame->jump_buffer, 1);
}

void cancellation_set_flag(const atomic_bool *flag) {
    cancellation_flag = flag;
}

void cancellation_check() {
    if (!cancellation_flag || !*cancellation_flag) return;
    cancellation_flag = nullptr;
    error_throw(ERROR_CANCELLED, "the run was cancelled");
}
