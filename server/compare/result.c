// Converts the distances between outputs to a ComparisonResult, and writes that as JSON.
#include "base/json_write.h"
#include "compare/comparator.h"

#include <math.h>
#include <stdlib.h>

// Returns the reference's output names, with null for each that `test_model` lacks, or nullptr if it lacks
// all.
static json_t *list_shared_outputs(const Comparator *comparator, const TestModel *test_model,
                                   Arena *scratch) {
    json_t *names = test_model_list_outputs(scratch, test_model), *shared = json_own(scratch, json_array()),
           *name;
    HashMap name_set = hash_map_new(scratch);
    size_t i, shared_count = 0;
    json_array_foreach(names, i, name) hash_map_get_or_add(&name_set, json_get_bytes(name))->value = name;
    json_array_foreach(comparator->outputs, i, name) {
        bool is_shared = hash_map_get(&name_set, json_get_bytes(name));
        json_append_item(shared, is_shared ? json_incref(name) : json_null());
        shared_count += is_shared;
    }
    return shared_count ? shared : nullptr;
}

double compare_get_relative_l2_error(const json_t *output) {
    const json_t *error = json_get_field(output, "relative_l2_error");
    return json_is_number(error) ? json_number_value(error) : error ? INFINITY : NAN;
}

static void find_largest_l2_error(ComparisonResult *comparison) {
    for (size_t i = 0; i < json_array_size(comparison->outputs); i++) {
        json_t *output = json_array_get(comparison->outputs, i);
        double error = compare_get_relative_l2_error(output);
        int64_t sample = json_integer_value(json_get_field(output, "worst_l2_sample"));
        json_object_del(output, "worst_l2_sample");
        if (isnan(error) && json_is_false(json_get_field(output, "equal"))) error = INFINITY;
        if (!(error > comparison->relative_l2_error)) continue;
        comparison->relative_l2_error = error;
        comparison->worst_sample = sample;
    }
}

static const char *describe_difference(const Comparator *comparator, const json_t *output) {
    const char *name = json_get_string(json_get_field(output, "name")),
               *mismatch = json_get_string(json_get_field(output, "mismatch"));
    const json_t *error = json_get_field(output, "error");
    double l2_error = compare_get_relative_l2_error(output), max_error = comparator->settings.max_error;
    if (max_error > 0 && l2_error > max_error)
        return arena_printf(comparator->arena,
                            "the output \"%s\" has a relative L2 error of %.3g, and \"max_error\" is %g",
                            name, l2_error, max_error);
    if (mismatch) return arena_printf(comparator->arena, "the output \"%s\" has %s", name, mismatch);
    if (json_is_number(error))
        return arena_printf(comparator->arena, "the output \"%s\" has an error of %.3g", name,
                            json_number_value(error));
    return arena_printf(comparator->arena, "the output \"%s\" has %s instead of %s", name,
                        json_serialize_compact(comparator->arena, json_get_field(output, "actual")),
                        json_serialize_compact(comparator->arena, json_get_field(output, "expected")));
}

static void classify_outputs(const Comparator *comparator, const TestModel *test_model,
                             ComparisonResult *comparison) {
    json_t *output;
    size_t i;
    bool has_elements = false;
    find_largest_l2_error(comparison);
    json_array_foreach(comparison->outputs, i, output) {
        has_elements |= json_integer_value(json_get_field(output, "elements")) > 0;
        if (json_is_false(json_get_field(output, "equal"))) {
            comparison->kind = COMPARISON_DIFFERENT;
            comparison->reason = describe_difference(comparator, output);
            comparison->sample = comparator->settings.max_error > 0
                                     ? comparison->worst_sample
                                     : json_integer_value(json_get_field(output, "sample"));
            break;
        }
        if (!json_equal(json_get_field(output, "not_finite"), json_get_field(output, "elements"))) continue;
        comparison->kind = COMPARISON_INCONCLUSIVE;
        comparison->reason =
            arena_printf(comparator->arena,
                         "the output \"%s\" has no finite value in either version, so give other inputs",
                         json_get_string(json_get_field(output, "name")));
    }
    if (comparison->kind == COMPARISON_EQUAL && !has_elements) {
        comparison->kind = COMPARISON_INCONCLUSIVE;
        comparison->reason = "every output is empty in both versions, so give other inputs";
    }
    if (comparison->kind != COMPARISON_DIFFERENT ||
        bytes_equal(HASH_KEY(test_model->random_identity), HASH_KEY(comparator->reference.random_identity)))
        return;
    comparison->kind = COMPARISON_INCONCLUSIVE;
    comparison->reason =
        arena_printf(comparator->arena, "%s, but the versions' random operators differ", comparison->reason);
}

static bool compare_with_reference(Comparator *comparator, const TestModel *test_model, Arena *scratch,
                                   ComparisonResult *comparison, Error *error) {
    json_t *response, *shared = list_shared_outputs(comparator, test_model, scratch);
    *comparison =
        (ComparisonResult){.kind = comparator->failure_reason ? COMPARISON_UNRUNNABLE : COMPARISON_EQUAL,
                           .reason = comparator->failure_reason,
                           .sample = -1};
    if (comparator->failure_reason || (!shared && !test_model->failure_reason)) return true;
    json_t *request = json_own(scratch, json_pack("{sssO*}", "task", "compare", "outputs", shared));
    TRY(comparator_send_request(comparator, test_model, request, nullptr, scratch, &response, error));
    comparison->outputs = json_get_field(response, "outputs");
    if (comparison->outputs)
        classify_outputs(comparator, test_model, comparison);
    else
        *comparison =
            (ComparisonResult){.kind = COMPARISON_UNRUNNABLE,
                               .reason = comparator_get_failure_reason(comparator, test_model, response),
                               .sample = -1};
    return true;
}

// Makes a difference inconclusive if the reference differs from itself. An operator can be random without
// being known as such, or can read arbitrary memory through an out-of-range index.
static bool check_determinism(Comparator *comparator, Arena *scratch, ComparisonResult *comparison,
                              Error *error) {
    if (comparison->kind != COMPARISON_DIFFERENT || comparator->is_deterministic) return true;
    ComparisonResult rerun;
    TRY(compare_with_reference(comparator, &comparator->reference, scratch, &rerun, error));
    comparator->is_deterministic = rerun.kind != COMPARISON_DIFFERENT;
    if (comparator->is_deterministic) return true;
    comparison->kind = COMPARISON_INCONCLUSIVE;
    comparison->reason = arena_printf(comparator->arena, "%s differs from itself in a second run: %s",
                                      comparator->reference.label, rerun.reason);
    return true;
}

bool comparator_compare_model(Comparator *comparator, const TestModel *test_model, Arena *scratch,
                              ComparisonResult *comparison, Error *error) {
    TRY(comparator_start_worker(comparator, error) &&
        compare_with_reference(comparator, test_model, scratch, comparison, error) &&
        check_determinism(comparator, scratch, comparison, error));
    if (test_model->failure_reason || comparator->reference.failure_reason) return true;
    comparison->interface =
        compare_list_interface_changes(comparator->arena, comparator->reference.graph, test_model->graph,
                                       comparator->settings.max_error > 0);
    if (json_array_size(comparison->interface) && comparison->kind != COMPARISON_DIFFERENT) {
        comparison->kind = COMPARISON_DIFFERENT;
        comparison->reason = json_get_string(json_array_get(comparison->interface, 0));
    }
    return true;
}

static void write_nonempty_field(Arena *arena, Buffer *out, const char *key, const json_t *tree) {
    if (!json_array_size(tree) && !json_object_size(tree)) return;

    // As many digits as a float32 has, not the 17 of json_write_tree.
    json_write_raw_field(out, key,
                         arena_defer(arena, free, json_dumps(tree, JSON_COMPACT | JSON_REAL_PRECISION(8))));
}

void comparator_write_result(const Comparator *comparator, const ComparisonResult *comparison, Buffer *out) {
    json_write_bool_field(out, "equal", comparison->kind == COMPARISON_EQUAL);
    json_write_string_field(out, "verdict",
                            STRINGS("equal", "different", "unrunnable", "inconclusive")[comparison->kind]);
    json_write_optional_field(out, "reason", comparison->reason);
    write_nonempty_field(comparator->arena, out, "interface", comparison->interface);
    write_nonempty_field(comparator->arena, out, "samples", comparator->samples);
    write_nonempty_field(comparator->arena, out, "outputs", comparison->outputs);
    write_nonempty_field(comparator->arena, out, "first_divergence", comparison->divergence);
    write_nonempty_field(comparator->arena, out, "layers",
                         comparator->settings.reports_layers ? comparison->layers : nullptr);
    if (comparator->reference.random_node_count)
        json_write_integer_field(out, "random_nodes", comparator->reference.random_node_count);
}
