// The handlers of `compare` and `bisect`, and the "verify" option of a run.
#include "api/compare_versions.h"
#include "api/pass_measurements.h"
#include "api/routes.h"
#include "db/integrity/check.h"

#include <inttypes.h>

// A version that is in memory until `arena` is cleared.
typedef struct {
    Arena *arena;
    int64_t version;
    TestModel model;         // the version as an executable model
    ComparisonResult result; // of comparing it with the reference
} TestedVersion;

// As compare_parse_settings(), and also accepts "inputs": "profile", for the graph in the path.
static bool read_settings(HandlerContext *handler, const json_t *object, CompareSettings *settings) {
    if (!string_equal(json_get_string(json_get_field(object, "inputs")), "profile"))
        return compare_parse_settings(object, settings, handler->error);
    json_t *others = json_own(handler->arena, json_copy((json_t *)object));
    GraphHead head;
    json_object_del(others, "inputs");
    return compare_parse_settings(others, settings, handler->error) &&
           handler_find_graph(handler, handler->name, &head) &&
           api_find_profile_inputs(handler, &head, &settings->stored_inputs);
}

static void release_deferred_lease(void *lease) {
    lease_release(lease);
}

static bool load_version(HandlerContext *handler, const GraphHead *head, int64_t version,
                         TestedVersion *tested) {
    Lease *lease;
    TRY(api_check_version(head, version, handler->error) &&
        lease_acquire_version(handler->session, head, version, &lease, handler->error));
    Arena *arena = arena_new_child(handler->arena);
    arena_defer(arena, release_deferred_lease, lease);
    const char *label = string_equal(head->name, handler->name)
                            ? arena_printf(handler->arena, "version %" PRId64, version)
                            : arena_printf(handler->arena, "version %" PRId64 " of %s", version, head->name);
    *tested = (TestedVersion){.arena = arena,
                              .version = version,
                              .model = test_model_from_graph(arena, lease->graph, label, false)};
    return true;
}

static bool compare_with_reference(Comparator *comparator, TestedVersion *tested, Error *error) {
    return comparator_compare_model(comparator, &tested->model, tested->arena, &tested->result, error);
}

// Opens a comparator with `from` as the reference, and stores the result for `to` in `to->result`.
static bool compare_pair(HandlerContext *handler, CompareSettings settings, const TestedVersion *from,
                         TestedVersion *to, Comparator **comparator) {
    return comparator_open(arena_new_child(handler->arena), settings, from->model, &to->model, comparator,
                           handler->error) &&
           compare_with_reference(*comparator, to, handler->error);
}

static void write_version_range(HandlerContext *handler, int64_t from, int64_t to) {
    json_write_string_field(handler->out, "graph", handler->name);
    json_write_integer_field(handler->out, "from", from);
    json_write_integer_field(handler->out, "to", to);
}

bool api_handle_compare(HandlerContext *handler) {
    json_t *body;
    CompareSettings settings;
    GraphHead head, other;
    TestedVersion from, to;
    Comparator *comparator;
    const char *other_name = nullptr;
    handler_start_step(handler, 0, 1, "compare");
    TRY(handler_read_json_body(handler, STRINGS("from", "to", "other", COMPARE_SETTING_KEYS), &body) &&
        read_settings(handler, body, &settings));
    TRY(json_read_string_field(body, "other", &other_name, handler->error) &&
        handler_find_graph(handler, handler->name, &head) &&
        handler_find_graph(handler, other_name ? other_name : handler->name, &other));
    int64_t last = other.version;
    TRY(json_read_integer_field(body, "to", &last, handler->error) &&
        load_version(handler, &other, last, &to));
    int64_t first = other_name ? head.version : MAX(last - 1, 1);
    TRY(json_read_integer_field(body, "from", &first, handler->error) &&
        load_version(handler, &head, first, &from));
    TRY(compare_pair(handler, settings, &from, &to, &comparator) &&
        comparator_locate_divergence(comparator, &from.model, &to.model, &to.result, handler->error));
    write_version_range(handler, first, last);
    json_write_optional_field(handler->out, "other", other_name);
    comparator_write_result(comparator, &to.result, handler->out);
    arena_clear(comparator->arena);
    return true;
}

typedef struct {
    HandlerContext *handler;
    GraphHead head;
    Comparator *comparator;
    TestedVersion from, good, bad; // the reference, and the bounds of the search
    HashMap skipped;               // the set of inconclusive versions
    int64_t tested_count;          // versions that were compared
} Bisection;

// Returns the untested version between the bounds that is nearest to their midpoint, or 0 if there is none.
static int64_t choose_next_version(const Bisection *bisection) {
    int64_t good = bisection->good.version, bad = bisection->bad.version, midpoint = good + (bad - good) / 2;
    for (int64_t step = 0; step < bad - good; step++) {
        int64_t version = midpoint + (step % 2 ? (step + 1) / 2 : -step / 2);
        if (version > good && version < bad && !hash_map_get(&bisection->skipped, HASH_KEY(version)))
            return version;
    }
    return 0;
}

// Fails if the reference cannot be compared even with itself, since no later version is then the cause.
static bool check_reference(Bisection *bisection, const ComparisonResult *latest) {
    TestedVersion *from = &bisection->from;
    Error *error = bisection->handler->error;
    if (bisection->comparator->failure_reason)
        return fail(error, ERROR_UNPROCESSABLE, "%s", bisection->comparator->failure_reason);
    if (latest->kind != COMPARISON_INCONCLUSIVE) return true;
    return compare_with_reference(bisection->comparator, from, error) &&
           (from->result.kind == COMPARISON_EQUAL ||
            fail(error, ERROR_UNPROCESSABLE, "%s", from->result.reason));
}

// Bisects until the bounds are adjacent, apart from skipped versions. While the bad bound has different
// outputs, an inconclusive version is skipped. If the bad bound is itself inconclusive, such a version counts
// as bad.
static bool narrow_bounds(Bisection *bisection) {
    for (int64_t version; (version = choose_next_version(bisection)); bisection->tested_count++) {
        TestedVersion tested;
        TRY(load_version(bisection->handler, &bisection->head, version, &tested) &&
            compare_with_reference(bisection->comparator, &tested, bisection->handler->error));
        TRY(check_reference(bisection, &tested.result));
        ComparisonKind kind = tested.result.kind;
        TestedVersion *bound =
            kind == COMPARISON_EQUAL ? &bisection->good
            : kind == COMPARISON_DIFFERENT || bisection->bad.result.kind != COMPARISON_DIFFERENT
                ? &bisection->bad
                : nullptr;
        Arena *unused = bound ? bound->arena : tested.arena;
        if (unused != bisection->from.arena) arena_clear(unused);
        if (bound)
            *bound = tested;
        else
            hash_map_get_or_add(&bisection->skipped, HASH_KEY(version))->value = bisection;
    }
    return true;
}

static void write_first_bad_version(const Bisection *bisection) {
    HandlerContext *handler = bisection->handler;
    json_write_integer_field(handler->out, "first_bad", bisection->bad.version);
    json_write_integer_field(handler->out, "last_good", bisection->good.version);
    json_write_open_field(handler->out, "skipped", '[');
    for (int64_t version = bisection->good.version + 1; version < bisection->bad.version; version++)
        json_write_integer(handler->out, version);
    json_write_close(handler->out, ']');
    json_write_open_field(handler->out, "culprit", '{');
    listing_write_version(handler->session, &bisection->head, bisection->bad.version, handler->out);
    json_write_close(handler->out, '}');
}

// Compares the versions `first` and `last`, which become the bounds of the search.
static bool open_range(Bisection *bisection, CompareSettings settings, int64_t first, int64_t last) {
    HandlerContext *handler = bisection->handler;
    if (bisection->comparator) {
        arena_clear(bisection->comparator->arena);
        arena_clear(bisection->bad.arena);
        arena_clear(bisection->from.arena);
    }
    TRY(load_version(handler, &bisection->head, first, &bisection->from) &&
        load_version(handler, &bisection->head, last, &bisection->bad));
    bisection->good = bisection->from;
    bisection->tested_count++;
    return compare_pair(handler, settings, &bisection->from, &bisection->bad, &bisection->comparator);
}

static bool changes_precision(const Bisection *bisection, int64_t version) {
    ReplayRecord record = db_get_replay_record(bisection->handler->session, &bisection->head, version);
    return record.next_node &&
           (string_equal(record.pass, "quantize") || string_equal(record.pass, "convert-precision"));
}

// A change of precision alters the outputs on purpose, and would hide a later fault. So the range is split at
// each such version, and the first part whose ends differ is searched. If there is none, the whole range is.
static bool open_faulty_range(Bisection *bisection, CompareSettings settings, int64_t first, int64_t last) {
    bool has_bound = settings.max_error > 0 || settings.tolerance >= 0;
    for (int64_t start = first, end = first + 1; !has_bound && end <= last + 1; end++) {
        if (end <= last ? !changes_precision(bisection, end) : start == first) continue;
        if (start < end - 1) {
            TRY(open_range(bisection, settings, start, end - 1));
            if (bisection->bad.result.kind == COMPARISON_DIFFERENT) return true;
        }
        start = end;
    }
    return open_range(bisection, settings, first, last);
}

bool api_handle_bisect(HandlerContext *handler) {
    json_t *body;
    CompareSettings settings;
    Bisection bisection = {.handler = handler, .skipped = hash_map_new(handler->arena)};
    TRY(handler_read_json_body(handler, STRINGS("from", "to", COMPARE_SETTING_KEYS), &body) &&
        read_settings(handler, body, &settings));
    handler_start_step(handler, 0, 1, "bisect");
    TRY(handler_find_graph(handler, handler->name, &bisection.head));
    int64_t first = 1, last = bisection.head.version;
    TRY(json_read_integer_field(body, "from", &first, handler->error) &&
        json_read_integer_field(body, "to", &last, handler->error));
    TRY(api_check_version(&bisection.head, first, handler->error) &&
        api_check_version(&bisection.head, last, handler->error));
    if (first > last)
        return fail(handler->error, ERROR_INVALID,
                    "\"from\" must not be after \"to\", but the versions are %" PRId64 " and %" PRId64, first,
                    last);
    write_version_range(handler, first, last);
    TRY(open_faulty_range(&bisection, settings, first, last) &&
        check_reference(&bisection, &bisection.bad.result));
    if (bisection.from.version != first)
        json_write_integer_field(handler->out, "reference", bisection.from.version);
    if (bisection.bad.result.kind == COMPARISON_EQUAL) {
        json_write_string_field(handler->out, "first_bad", nullptr);
    } else {
        TRY(narrow_bounds(&bisection) &&
            comparator_locate_divergence(bisection.comparator, &bisection.good.model, &bisection.bad.model,
                                         &bisection.bad.result, handler->error));
        write_first_bad_version(&bisection);
    }
    json_write_integer_field(handler->out, "tried", bisection.tested_count);
    comparator_write_result(bisection.comparator, &bisection.bad.result, handler->out);
    arena_clear(bisection.comparator->arena);
    return true;
}

bool api_read_verify_settings(HandlerContext *handler, const json_t *body,
                              const CompareSettings **settings_out) {
    const json_t *value = json_get_field(body, "verify");
    *settings_out = nullptr;
    if (!value || json_is_false(value)) return true;
    if (!json_is_true(value) && !json_is_object(value))
        return fail(handler->error, ERROR_INVALID, "\"verify\" must be true, false or an object");
    CompareSettings *settings = NEW(handler->arena, CompareSettings);
    *settings_out = settings;
    if (json_is_true(value)) return compare_parse_settings(nullptr, settings, handler->error);
    return (json_check_keys(value, STRINGS(COMPARE_SETTING_KEYS), handler->error) &&
            read_settings(handler, value, settings)) ||
           fail_with_context(handler->error, "\"verify\"");
}

bool api_verify_result(HandlerContext *handler, const CompareSettings *settings, const GraphHead *head,
                       Graph *result, Buffer *report) {
    TestedVersion from, to = {.arena = arena_new_child(handler->arena)};
    Comparator *comparator;
    to.model = test_model_from_graph(to.arena, result, "the result", false);
    TRY(load_version(handler, head, head->version, &from) &&
        compare_pair(handler, *settings, &from, &to, &comparator));
    TRY(comparator_locate_divergence(comparator, &from.model, &to.model, &to.result, handler->error));
    if (to.result.kind != COMPARISON_EQUAL) {
        const char *tensor = json_get_string(json_get_field(to.result.divergence, "name"));
        return fail(
            handler->error, ERROR_UNPROCESSABLE, "verification failed, and nothing was stored: %.700s%s",
            to.result.reason,
            tensor ? arena_printf(handler->arena, "; the first tensor that diverges is \"%.200s\"", tensor)
                   : "");
    }
    json_write_open_field(report, "verification", '{');
    comparator_write_result(comparator, &to.result, report);
    json_write_close(report, '}');
    arena_clear(comparator->arena);
    arena_clear(to.arena);
    return true;
}
