#include "api/pass_measurements.h"

#include "compare/measurement_codec.h"
#include "compare/profile_matching.h"
#include "compare/profiler.h"
#include "db/integrity/check.h"
#include "db/profiles/profiles.h"
#include "passes/builtin.h"

// How many of a graph's profiles are searched for a valid one, as after a revert.
static constexpr int MAX_TRIED_PROFILES = 8;

typedef struct {
    StoredInputs inputs; // first, so that its callback can cast it
    Session *session;
    const StoredProfile *profile;
} ProfileInputs;

typedef struct {
    HandlerContext *handler;
    const GraphHead *head;
    NewVersions uncommitted;
    Graph *graph;
    unsigned needs;               // MeasurementFlag bits
    Arena *scratch;               // cleared before the pass runs
    const StoredProfile *profile; // the chosen one
    Measurements *measurements;   // its valid part
} Resolver;

static bool read_profile_inputs(const StoredInputs *inputs, size_t index, Arena *arena, Bytes *blob,
                                Error *error) {
    const ProfileInputs *self = (const ProfileInputs *)inputs;
    return profile_read_blob(self->session, &self->profile->inputs.items[index], arena, blob, error);
}

static const StoredInputs *make_profile_inputs(HandlerContext *handler, const StoredProfile *profile) {
    ProfileInputs inputs = {.inputs = {.count = profile->inputs.count, .read = read_profile_inputs},
                            .session = handler->session,
                            .profile = profile};
    return CLONE(handler->arena, &inputs, 1);
}

static bool fail_without_profile(const GraphHead *head, Error *error) {
    return fail(error, ERROR_UNPROCESSABLE,
                "the graph has no profile; run `passbook profile %s --inputs FILE.npz` first", head->name);
}

bool api_find_profile_inputs(HandlerContext *handler, const GraphHead *head, const StoredInputs **inputs) {
    StoredProfiles profiles = profile_list_newest(handler->session, head, 1);
    TRY(profiles.count || fail_without_profile(head, handler->error));
    *inputs = make_profile_inputs(handler, profiles.items);
    return true;
}

// Returns whether only exact passes have run since the profile, which therefore still describes the same
// model.
static bool can_remeasure(const Resolver *resolver, const StoredProfile *profile) {
    EACH (version, resolver->uncommitted) MATCH(registry_is_exact_pass(&builtin_passes, version->pass));
    for (int64_t version = resolver->head->version; version > profile->version; version--) {
        ReplayRecord record = db_get_replay_record(resolver->handler->session, resolver->head, version);
        MATCH(record.next_node && registry_is_exact_pass(&builtin_passes, record.pass));
    }
    return true;
}

// Chooses the newest profile that is valid or can be measured again, or else the one with the fewest stale
// nodes.
static bool choose_profile(Resolver *resolver, StoredProfiles profiles, const TestModel *model) {
    HandlerContext *handler = resolver->handler;
    Arena *best_arena = nullptr;
    EACH (profile, profiles) {
        Arena *arena = arena_new_child(handler->arena);
        Bytes statistics;
        Measurements measurements;
        TRY(profile_read_blob(handler->session, &profile->statistics, arena, &statistics, handler->error) &&
            profile_match_graph(arena, statistics, model, resolver->needs, &measurements, handler->error));
        bool is_usable = !measurements.stale_nodes.count || can_remeasure(resolver, profile);
        if (best_arena && !is_usable &&
            measurements.stale_nodes.count >= resolver->measurements->stale_nodes.count) {
            arena_clear(arena);
            continue;
        }
        if (best_arena) arena_clear(best_arena);
        best_arena = arena;
        resolver->profile = profile;
        *resolver->measurements = measurements;
        if (is_usable) break;
    }
    return true;
}

// Replaces the measurements by those of `model` on the profile's inputs. The stored profile stays as it is.
static bool remeasure(Resolver *resolver, const TestModel *model) {
    HandlerContext *handler = resolver->handler;
    Error *error = handler->error;
    Arena *input_arena = arena_new_child(resolver->scratch), *arena = resolver->measurements->arena;
    CompareSettings settings;
    Profiler *profiler;
    ProfilerResult result;
    ASSERT_SUCCEEDS(compare_parse_settings(nullptr, &settings, error));
    settings.timeout_ms = MAX_COMPARE_TIMEOUT_MS;
    TRY(profiler_open(resolver->scratch, settings, model, &profiler, error));
    EACH (digest, resolver->profile->inputs) {
        Bytes inputs;
        TRY(profile_read_blob(handler->session, digest, input_arena, &inputs, error) &&
            profiler_add_inputs(profiler, inputs, error));
        arena_clear(input_arena);
    }
    TRY(profiler_finish(profiler, &result, error));
    arena_clear(arena);
    return profile_match_graph(arena, bytes_copy(arena, result.statistics), model, resolver->needs,
                               resolver->measurements, error);
}

static bool resolve_statistics(Resolver *resolver, StoredProfiles profiles, MeasuredStep *measured) {
    Error *error = resolver->handler->error;
    bool is_optional = resolver->needs & MEASURE_OPTIONAL;
    TestModel model = test_model_flatten(resolver->scratch, resolver->graph, "the graph");
    if (model.failure_reason)
        return is_optional ||
               fail(error, ERROR_UNPROCESSABLE, "no profile applies to the graph: %s", model.failure_reason);
    TRY(choose_profile(resolver, profiles, &model));
    if (resolver->measurements->stale_nodes.count && can_remeasure(resolver, resolver->profile)) {
        measured->is_remeasured = remeasure(resolver, &model);
        TRY(measured->is_remeasured || (is_optional && error->kind == ERROR_UNPROCESSABLE) ||
            fail_with_context(error,
                              "the profile is stale, and the graph cannot be measured again on its inputs"));
    }
    if (is_optional) resolver->measurements->stale_nodes.count = 0;
    return true;
}

bool pass_measurements_resolve(HandlerContext *handler, const GraphHead *head, NewVersions uncommitted,
                               Graph *graph, MeasuredStep *measured) {
    PassStep *step = &measured->step;
    unsigned needs = step->pass->get_measurement_needs ? step->pass->get_measurement_needs(step->params) : 0;
    bool has_bound = json_get_field(step->params, "max_error");
    if (!needs && !has_bound) return true;
    StoredProfiles profiles = profile_list_newest(handler->session, head, MAX_TRIED_PROFILES);
    if (!profiles.count)
        return (needs & MEASURE_OPTIONAL && !has_bound) || fail_without_profile(head, handler->error) ||
               fail_with_context(handler->error, "pass \"%s\"", step->pass->name);
    Resolver resolver = {.handler = handler,
                         .head = head,
                         .uncommitted = uncommitted,
                         .graph = graph,
                         .needs = needs,
                         .scratch = arena_new_child(handler->arena),
                         .profile = profiles.items,
                         .measurements = CLONE(handler->arena, &(Measurements){.arena = handler->arena}, 1)};
    bool is_resolved = !needs || resolve_statistics(&resolver, profiles, measured);
    arena_clear(resolver.scratch);
    TRY(is_resolved || fail_with_context(handler->error, "pass \"%s\"", step->pass->name));
    step->measurements = resolver.measurements;
    measured->profile_version = resolver.profile->version;
    if (!has_bound) return true;
    measured->search = NEW(handler->arena, SearchResult);
    return error_search_choose_nodes(handler->arena, graph, step, handler_make_sql_selector(handler),
                                     make_profile_inputs(handler, resolver.profile), measured->search,
                                     handler->error);
}

Bytes pass_measurements_encode(HandlerContext *handler, const MeasuredStep *measured) {
    if (!measured->step.measurements) return (Bytes){};
    Buffer *encoded = buffer_new(handler->arena);
    measurement_codec_encode(measured->step.measurements, encoded);
    return buffer_get_bytes(encoded);
}

void pass_measurements_write_report(HandlerContext *handler, const MeasuredStep *measured, Bytes encoded,
                                    PassResult *result, Buffer *out) {
    if (!measured->step.measurements) return;
    json_write_open_field(out, "profile", '{');
    if (measured->profile_version) json_write_integer_field(out, "version", measured->profile_version);
    json_write_bool_field(out, "remeasured", measured->is_remeasured);
    json_write_close(out, '}');
    if (encoded.size) {
        Digest digest = digest_compute(encoded.data, encoded.size);
        json_write_string_field(out, "measurements", digest_to_hex(&digest).string);
    }
    if (measured->search) error_search_write_report(handler->arena, measured->search, result, out);
}
