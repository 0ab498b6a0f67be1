// The routes that describe the API itself: the OpenAPI document and the list of passes.
#include "api/embedded_files.h"
#include "api/routes.h"
#include "passes/builtin.h"

json_t *api_build_openapi(Arena *arena) {
    json_t *document = json_own(arena, json_object());
    for (const char *const *part = embedded_openapi; *part; part++)
        if (json_object_update_recursive(document, json_own(arena, json_loads(*part, 0, nullptr))))
            arena_throw_out_of_memory();
    return document;
}

bool api_handle_openapi(HandlerContext *handler) {
    handler_set_response_body(
        handler, "application/json",
        bytes_from_string(json_serialize_compact(handler->arena, api_build_openapi(handler->arena))));
    return true;
}

bool api_handle_pass_list(HandlerContext *handler) {
    registry_write_descriptions(&builtin_passes, handler->out);
    return true;
}
