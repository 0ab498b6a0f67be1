// Serves the embedded files of the browser page.
#include "api/embedded_files.h"
#include "api/routes.h"

static constexpr char CONTENT_SECURITY_POLICY[] =
    "default-src 'none'; script-src 'self'; worker-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

bool api_handle_page_file(HandlerContext *handler) {
    const char *name = *handler->id ? handler->id : "index.html";
    const PageFile *file = embedded_page_files;
    while (file->name && !string_equal(file->name, name)) file++;
    if (!file->name) return fail(handler->error, ERROR_NOT_FOUND, "the page has no file \"%.100s\"", name);
    handler_add_header(handler, "Content-Security-Policy", CONTENT_SECURITY_POLICY);
    handler_add_header(handler, "Cache-Control", "no-cache");
    handler_set_response_body(handler, file->media_type, bytes_from_string(file->text));
    return true;
}
