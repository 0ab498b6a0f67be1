// Writes metrics in Prometheus's text format. Each name gets the prefix "passbook_".
#pragma once

#include "base/bytes.h"

// Writes the HELP and TYPE lines that precede a metric's samples.
void prometheus_write_heading(Buffer *out, const char *name, const char *type, const char *help);
// Writes a gauge that has one sample, with its heading.
void prometheus_write_gauge(Buffer *out, const char *name, const char *help, int64_t value);
