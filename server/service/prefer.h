// Parses the Prefer header of RFC 7240, with which a client requests a background run.
#pragma once

#include <stdint.h>

typedef struct {
    bool respond_async;   // "respond-async" is present
    int64_t wait_seconds; // the value of "wait", or 0; saturates at INT32_MAX
} Preferences;

// Parses `header`, which is nullptr or all Prefer fields joined by commas. Only the first instance of a
// preference counts. Parameters, unknown preferences and invalid values are ignored.
Preferences prefer_parse_header(const char *header);
