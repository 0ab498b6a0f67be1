// The handlers of stored pipelines, and the parser of a request's passes.
#include "api/pipelines.h"
#include "api/preconditions.h"
#include "api/routes.h"
#include "base/digest.h"
#include "db/history/pipelines.h"
#include "passes/builtin.h"

#include <inttypes.h>

static constexpr int MAX_STEP_COUNT = 1000;

bool handler_read_steps(HandlerContext *handler, const json_t *body, PassSteps *steps) {
    json_t *requests = nullptr, *request;
    size_t i;
    TRY(json_require_field(body, "passes", handler->error) &&
        json_read_array_field(body, "passes", &requests, handler->error));
    if (!json_array_size(requests) || json_array_size(requests) > MAX_STEP_COUNT)
        return fail(handler->error, ERROR_INVALID, "\"passes\" must list from 1 to %d passes, not %zu",
                    MAX_STEP_COUNT, json_array_size(requests));
    json_array_foreach(requests, i, request) {
        PassStep step;
        TRY(registry_parse_step(&builtin_passes, handler->arena, request, &step, handler->error));
        PUSH(handler->arena, *steps, step);
    }
    return true;
}

// `version` is negative for the newest.
static bool find_pipeline(HandlerContext *handler, const char *name, int64_t version, Pipeline *pipeline) {
    *pipeline = version ? pipeline_find(handler->session, name, MAX(version, 0)) : (Pipeline){};
    if (pipeline->passes) return true;
    if (pipeline->version)
        return fail(handler->error, ERROR_NOT_FOUND, "the pipeline \"%s\" was retired by version %" PRId64,
                    name, pipeline->version);
    if (version >= 0)
        return fail(handler->error, ERROR_NOT_FOUND,
                    "there is no version %" PRId64 " of a pipeline \"%.200s\"", version, name);
    return fail(handler->error, ERROR_NOT_FOUND, "there is no pipeline \"%.200s\"", name);
}

bool handler_expand_pipeline(HandlerContext *handler, json_t *body) {
    const char *reference = nullptr;
    int64_t version = -1;
    Pipeline pipeline;
    json_t *passes;
    TRY(json_read_string_field(body, "pipeline", &reference, handler->error));
    if (!reference) return true;
    if (json_get_field(body, "passes"))
        return fail(handler->error, ERROR_INVALID,
                    "the request must have either \"passes\" or \"pipeline\", not both");
    char *version_string = arena_strdup(handler->arena, reference), *name = strsep(&version_string, "@");
    if (version_string && (!string_parse_integer(version_string, &version) || version < 0))
        return fail(handler->error, ERROR_INVALID,
                    "\"pipeline\" must be NAME or NAME@VERSION, not \"%.200s\"", reference);
    TRY(find_pipeline(handler, name, version, &pipeline) &&
        json_parse(handler->arena, bytes_from_string(pipeline.passes), &passes, handler->error));
    json_set_field(
        body, "pipeline",
        json_pack("{sssIss}", "name", name, "version", (json_int_t)pipeline.version, "hash", pipeline.hash));
    json_set_field(body, "passes", json_incref(passes));
    return true;
}

static const char *get_etag(HandlerContext *handler, const Pipeline *pipeline) {
    return pipeline->hash ? preconditions_format_etag(handler->arena, pipeline->version, pipeline->hash)
                          : nullptr;
}

static bool check_preconditions(HandlerContext *handler, Pipeline newest) {
    return preconditions_check(
        handler,
        (ResourceState){.description = arena_printf(handler->arena, "the pipeline \"%s\"", handler->name),
                        .exists = newest.passes,
                        .etag = get_etag(handler, &newest)});
}

// Adds a version unless the newest has the same `passes`. nullptr for `passes` retires the name.
static bool store_pipeline(HandlerContext *handler, const char *passes, int64_t expected,
                           const char *message) {
    const char *actor = handler_get_actor(handler);
    Pipeline pipeline = pipeline_find(handler->session, handler->name, 0);
    TRY(api_check_actor(actor, handler->error) && api_check_message(message, handler->error));
    if (expected >= 0 && expected != pipeline.version)
        return fail(handler->error, ERROR_CONFLICT,
                    "expect_version is %" PRId64 ", but the pipeline \"%s\" is at version %" PRId64, expected,
                    handler->name, pipeline.version);
    TRY(check_preconditions(handler, pipeline));
    bool is_changed = !string_equal(passes, pipeline.passes);
    if (is_changed) {
        Digest digest = digest_compute(passes ? passes : "", passes ? strlen(passes) : 0);
        pipeline = (Pipeline){.name = handler->name,
                              .version = pipeline.version + 1,
                              .passes = passes,
                              .hash = passes ? arena_strdup(handler->arena, digest_to_hex(&digest).string)
                                             : nullptr};
        if (!pipeline_add(handler->session, &pipeline, actor, message, handler->error)) {
            // If the other writer made a precondition false, that error replaces the conflict.
            check_preconditions(handler, pipeline_find(handler->session, handler->name, 0));
            return false;
        }
    }
    if (is_changed && pipeline.version == 1) handler->response->status = 201;
    json_write_string_field(handler->out, "name", handler->name);
    json_write_integer_field(handler->out, "version", pipeline.version);
    json_write_string_field(handler->out, "hash", pipeline.hash);
    json_write_bool_field(handler->out, "changed", is_changed);
    return true;
}

bool api_handle_pipeline_save(HandlerContext *handler) {
    json_t *body;
    PassSteps steps = {};
    int64_t expected;
    const char *message = nullptr;
    TRY(handler_read_json_body(handler, STRINGS("passes", "expect_version", "message"), &body) &&
        handler_read_steps(handler, body, &steps));
    TRY(handler_read_expected_version(handler, body, &expected) &&
        json_read_string_field(body, "message", &message, handler->error));
    char *passes = json_dumps(json_get_field(body, "passes"), JSON_COMPACT | JSON_SORT_KEYS);
    return store_pipeline(handler, arena_defer(handler->arena, free, passes), expected, message);
}

bool api_handle_pipeline_retire(HandlerContext *handler) {
    int64_t expected = -1;
    Pipeline pipeline;
    return handler_read_query_integer(handler, "expect_version", &expected) &&
           find_pipeline(handler, handler->name, -1, &pipeline) &&
           store_pipeline(handler, nullptr, expected, handler_get_query_string(handler, "message", nullptr));
}

bool api_handle_pipeline_get(HandlerContext *handler) {
    int64_t version = -1;
    Pipeline pipeline;
    TRY(handler_read_query_integer(handler, "version", &version) &&
        find_pipeline(handler, handler->name, version, &pipeline));
    TRY(preconditions_check_read(handler, get_etag(handler, &pipeline)));
    pipeline_write_json(handler->session, &pipeline, handler->out);
    return true;
}

bool api_handle_pipeline_list(HandlerContext *handler) {
    Page page;
    TRY(handler_read_page(handler, DEFAULT_PAGE_SIZE, &page));
    pipeline_write_list(handler->session, page, handler->out);
    return true;
}

bool api_handle_pipeline_history(HandlerContext *handler) {
    Page page;
    Pipeline first;
    TRY(handler_read_numbered_page(handler, DEFAULT_PAGE_SIZE, &page) &&
        find_pipeline(handler, handler->name, 1, &first));
    json_write_string_field(handler->out, "name", handler->name);
    pipeline_write_versions(handler->session, handler->name, page, handler->out);
    return true;
}
