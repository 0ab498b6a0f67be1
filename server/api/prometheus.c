#include "api/prometheus.h"

#include <inttypes.h>

void prometheus_write_heading(Buffer *out, const char *name, const char *type, const char *help) {
    buffer_printf(out, "# HELP passbook_%s %s\n# TYPE passbook_%s %s\n", name, help, name, type);
}

void prometheus_write_gauge(Buffer *out, const char *name, const char *help, int64_t value) {
    prometheus_write_heading(out, name, "gauge", help);
    buffer_printf(out, "passbook_%s %" PRId64 "\n", name, value);
}
