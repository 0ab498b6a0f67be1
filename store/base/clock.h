// Reads the monotonic clock, for durations and deadlines, and the system clock, for timestamps.
#pragma once

#include <stdio.h>
#include <time.h>

// Returns the time of CLOCK_MONOTONIC in milliseconds.
static inline double clock_get_ms() {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

// Converts a time from clock_get_ms to a deadline for a wait on CLOCK_MONOTONIC.
static inline struct timespec clock_to_timespec(double ms) {
    time_t seconds = (time_t)(ms / 1e3);
    return (struct timespec){.tv_sec = seconds, .tv_nsec = (long)((ms - 1e3 * (double)seconds) * 999999)};
}

typedef struct {
    char string[32]; // as in 2024-01-31T12:00:00.000Z
} Timestamp;

// Returns the current time in UTC, in the format of RFC 3339, with milliseconds.
static inline Timestamp clock_get_timestamp() {
    Timestamp timestamp;
    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t size = strftime(timestamp.string, sizeof timestamp.string, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(timestamp.string + size, sizeof timestamp.string - size, ".%03ldZ", now.tv_nsec / 1000000);
    return timestamp;
}
