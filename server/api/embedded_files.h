// The files that are compiled into the server: the OpenAPI description and the browser page.
#pragma once

typedef struct {
    const char *name;       // the last segment of its URL
    const char *media_type; // the value of Content-Type
    const char *text;       // the contents
} PageFile;

// The JSON files of openapi/, then nullptr.
extern const char *const embedded_openapi[];
// The output of server/web/build.mjs. Ends with a file that has no name.
extern const PageFile embedded_page_files[];
