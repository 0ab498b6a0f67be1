// Error reporting. There are two classes of errors.
//
// An error in the input is returned: the function fills the caller's Error with fail() and returns false, and
// callers propagate it with TRY. A system error (out of memory, an I/O error) can occur in any call, so
// error_throw() unwinds to the innermost error_try() instead. Unwinding is safe because every resource
// belongs to an arena (see arena_defer).
#pragma once

#include <assert.h>
#include <stdatomic.h>

typedef enum {
    ERROR_NONE,
    ERROR_INVALID,         // the request or file is malformed
    ERROR_UNAUTHENTICATED, // the request needs a valid token
    ERROR_FORBIDDEN,       // the request may not do this
    ERROR_NOT_FOUND,       // no such graph, version, node or route
    ERROR_METHOD,          // the route exists, but not with this method
    ERROR_CONFLICT,        // the head is not the version that the request builds on
    ERROR_PRECONDITION,    // If-Match or If-None-Match is false
    ERROR_TOO_LARGE,       // a documented limit is exceeded
    ERROR_UNPROCESSABLE,   // the request is well formed, but does not apply to this graph
    ERROR_CANCELLED,       // the run was cancelled
    ERROR_BUSY,            // the same request may succeed later
    ERROR_INTERNAL,        // a bug or a system error
} ErrorKind;

typedef struct {
    ErrorKind kind;     // determines the HTTP status
    char message[1024]; // for the user; truncated if necessary
} Error;

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// Sets the kind and the formatted message of `error`.
void error_set(Error *error, ErrorKind kind, const char *format, ...) PRINTF_LIKE(3);
// Prepends the formatted string and ": " to the message.
void error_add_prefix(Error *error, const char *format, ...) PRINTF_LIKE(2);

// Call error_set and error_add_prefix, and evaluate to false, for `return fail(...)`.
#define fail(...) (error_set(__VA_ARGS__), false)
#define fail_with_context(...) (error_add_prefix(__VA_ARGS__), false)

// Propagates a failure: returns false if `succeeded` is false, in which case the Error has been set.
#define TRY(succeeded)                  \
    do {                                \
        if (!(succeeded)) return false; \
    } while (0)

// Returns false from a predicate or a pattern that does not match. Unlike after TRY, no Error is set.
#define MATCH(condition)                \
    do {                                \
        if (!(condition)) return false; \
    } while (0)

// For a call that can fail only on input that has been verified already. It is evaluated also under NDEBUG.
#define ASSERT_SUCCEEDS(call)                      \
    do {                                           \
        [[maybe_unused]] bool is_success = (call); \
        assert(is_success);                        \
    } while (0)

typedef bool TryFunction(void *context, Error *error);

// Returns the result of `function`, or sets `error` and returns false if it throws. Every thread must run
// inside such a call.
[[nodiscard]] bool error_try(TryFunction *function, void *context, Error *error);
// Unwinds to the innermost error_try of this thread, which fails with this error.
[[noreturn]] void error_throw(ErrorKind kind, const char *format, ...) PRINTF_LIKE(2);

// Makes cancellation_check observe `flag` in this thread. nullptr disables cancellation.
void cancellation_set_flag(const atomic_bool *flag);
// Throws ERROR_CANCELLED, once, if the flag is set. These calls are the only points at which a run is
// cancelled, so each loop over a whole graph has one.
void cancellation_check();
// The interval at which a waiting thread calls cancellation_check.
constexpr int CANCELLATION_POLL_MS = 50;
