#include "api/preconditions.h"

#include "db/history/head_info.h"
#include "formats/export.h"

#include <inttypes.h>

typedef struct {
    bool is_valid;    // the field is "*" or a list of entity tags
    bool is_wildcard; // the field is "*"
    VEC(Bytes) etags; // with their quotes, and without "W/"
} Condition;

// Weak tags are dropped unless `accepts_weak`, since they never pass a strong comparison.
static Condition parse_condition(Arena *arena, const char *field, bool accepts_weak) {
    const char *cursor = field + strspn(field, " \t");
    Condition condition = {.is_valid = true};
    condition.is_wildcard = *cursor == '*' && !cursor[1 + strspn(cursor + 1, " \t")];
    while (!condition.is_wildcard && *(cursor += strspn(cursor, " \t,"))) {
        bool is_weak = cursor[0] == 'W' && cursor[1] == '/';
        const char *start = is_weak ? cursor + 2 : cursor,
                   *end = *start == '"' ? strchr(start + 1, '"') : nullptr;
        if (!end) return (Condition){};
        if (accepts_weak || !is_weak) PUSH(arena, condition.etags, (Bytes){start, (size_t)(end + 1 - start)});
        cursor = end + 1 + strspn(end + 1, " \t");
        if (*cursor && *cursor != ',') return (Condition){};
    }
    return condition;
}

static bool contains_etag(const Condition *condition, const char *etag) {
    EACH (listed, condition->etags)
        if (bytes_equal(*listed, bytes_from_string(etag))) return true;
    return false;
}

// A client that downloaded the head, edited it and uploads it has the ETag of an export. Computing those is
// expensive, so it is done only for a tag of their length.
static bool contains_export_etag(HandlerContext *handler, const Condition *condition, const GraphHead *head) {
    bool has_digest = false, is_listed = false;
    EACH (etag, condition->etags) has_digest |= etag->size == 2 * sizeof(Digest) + 2;
    Lease *lease;
    Error ignored;
    MATCH(has_digest && lease_acquire_version(handler->session, head, head->version, &lease, &ignored));
    Arena *scratch = arena_new_child(handler->arena);
    static const char *const formats[] = {"onnx", "json", "bundle"};
    for (size_t i = 0; i < COUNT_OF(formats) && !is_listed; i++, arena_clear(scratch)) {
        Export export;
        is_listed =
            export_graph(lease->graph,
                         (ExportOptions){.format = formats[i], .file_name = EXPORT_DEFAULT_FILE_NAME},
                         scratch, &export, &ignored) &&
            contains_etag(condition, arena_printf(scratch, "\"%s\"", digest_to_hex(&export.digest).string));
    }
    lease_release(lease);
    return is_listed;
}

static bool matches_state(HandlerContext *handler, const Condition *condition, ResourceState state) {
    return state.exists && (condition->is_wildcard || (state.etag && contains_etag(condition, state.etag)) ||
                            (state.head && contains_export_etag(handler, condition, state.head)));
}

static bool fail_precondition(HandlerContext *handler, const char *header, const char *field,
                              ResourceState state) {
    return fail(handler->error, ERROR_PRECONDITION, "%s: %.200s is false: %s %s%s", header, field,
                state.description,
                !state.exists ? "does not exist"
                : state.etag  ? "has the ETag "
                              : "has no ETag",
                state.exists && state.etag ? state.etag : "");
}

static bool check_if_match(HandlerContext *handler, ResourceState state) {
    const char *field = handler->request->if_match;
    if (!field) return true;
    Condition condition = parse_condition(handler->arena, field, false);
    return matches_state(handler, &condition, state) || fail_precondition(handler, "If-Match", field, state);
}

bool preconditions_are_present(const Request *request) {
    return request->if_match || request->if_none_match;
}

const char *preconditions_format_etag(Arena *arena, int64_t version, const char *hash) {
    return arena_printf(arena, "\"%" PRId64 "-%.24s\"", version, hash);
}

const char *preconditions_get_graph_etag(HandlerContext *handler, const GraphHead *head) {
    return preconditions_format_etag(handler->arena, head->version,
                                     head_info_get_hash(handler->session, head));
}

bool preconditions_check(HandlerContext *handler, ResourceState state) {
    TRY(check_if_match(handler, state));
    const char *field = handler->request->if_none_match;
    if (!field) return true;
    Condition condition = parse_condition(handler->arena, field, true);
    // An invalid field matches nothing, which would let through the write that it was meant to prevent.
    if (!condition.is_valid)
        return fail(handler->error, ERROR_INVALID,
                    "If-None-Match must be * or a list of quoted ETags, not %.200s", field);
    return !matches_state(handler, &condition, state) ||
           fail_precondition(handler, "If-None-Match", field, state);
}

bool preconditions_check_graph(HandlerContext *handler, const GraphHead *head) {
    return !preconditions_are_present(handler->request) ||
           preconditions_check(handler, (ResourceState){.description = arena_printf(
                                                            handler->arena, "the graph \"%s\"", head->name),
                                                        .exists = head->id,
                                                        .etag = preconditions_get_graph_etag(handler, head),
                                                        .head = head});
}

void preconditions_recheck_graph(HandlerContext *handler) {
    if (handler->error->kind != ERROR_CONFLICT) return;
    GraphHead head = db_get_head(handler->session, handler->name);
    (void)preconditions_check_graph(handler, &head);
}

bool preconditions_check_read(HandlerContext *handler, const char *etag) {
    ResourceState state = {.description = "the response", .exists = true, .etag = etag};
    TRY(check_if_match(handler, state));
    handler_add_header(handler, "ETag", etag);
    const char *field = handler->request->if_none_match;
    if (!field) return true;
    Condition condition = parse_condition(handler->arena, field, true);
    if (matches_state(handler, &condition, state)) handler->response->status = 304;
    return true;
}
