// The handler of `gc`.
#include "api/preconditions.h"
#include "api/routes.h"
#include "db/maintenance.h"

bool api_handle_gc(HandlerContext *handler) {
    GcStats stats;
    TRY(preconditions_check(handler, (ResourceState){.description = "a representation of /v1/gc"}));
    TRY(db_collect_garbage(handler->session, &stats, handler->error));
    json_write_integer_field(handler->out, "chunks", stats.chunk_count);
    json_write_integer_field(handler->out, "bytes", stats.bytes);
    json_write_integer_field(handler->out, "held", stats.pinned_chunk_count);
    json_write_integer_field(handler->out, "size_before", stats.size_before);
    json_write_integer_field(handler->out, "size_after", stats.size_after);
    return true;
}
