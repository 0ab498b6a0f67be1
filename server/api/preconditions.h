// Entity tags, If-Match and If-None-Match, as in RFC 9110, section 13.
//
// A write evaluates its preconditions against the head on which it builds, and its transaction fails with
// ERROR_CONFLICT unless that is still the head. Evaluation and write are therefore atomic, also across
// processes.
#pragma once

#include "api/handler.h"

// The current state of a request's target.
typedef struct {
    const char *description; // for error messages, such as `the graph "g"`
    bool exists;             // whether "*" matches
    const char *etag;        // with its quotes; nullptr if the resource has none
    const GraphHead *head;   // of a graph, the ETags of whose exports also match; else nullptr
} ResourceState;

// Returns whether the request has If-Match or If-None-Match.
bool preconditions_are_present(const Request *request);
// Returns the ETag of `version` of a graph or pipeline, whose hash is `hash`.
const char *preconditions_format_etag(Arena *arena, int64_t version, const char *hash);
// Returns the ETag of the graph's head.
const char *preconditions_get_graph_etag(HandlerContext *handler, const GraphHead *head);
// For a write: fails with ERROR_PRECONDITION if a condition is false.
[[nodiscard]] bool preconditions_check(HandlerContext *handler, ResourceState state);
// As preconditions_check, for the graph at `head`, which need not exist.
[[nodiscard]] bool preconditions_check_graph(HandlerContext *handler, const GraphHead *head);
// For a write that lost a race: evaluates the preconditions against the new head of the graph in the path,
// and replaces the handler's ERROR_CONFLICT with ERROR_PRECONDITION if they are now false.
void preconditions_recheck_graph(HandlerContext *handler);
// For a GET: sends `etag`, fails if If-Match is false, and sets the status to 304 if If-None-Match is false.
[[nodiscard]] bool preconditions_check_read(HandlerContext *handler, const char *etag);
