// convert-opset: converts a graph to another opset of the default domain, or lists the nodes that prevent it.
// Linear.
#include "transforms/opset/opset.h"

// The failures of one operator for one reason.
typedef struct {
    const OpsetFailure *first;
    VEC(const char *) labels;
} FailureGroup;

typedef VEC(FailureGroup *) FailureGroups;

static FailureGroups group_failures(OpsetFailures failures, Arena *arena) {
    FailureGroups groups = {};
    HashMap groups_by_key = hash_map_new(arena);
    EACH (failure, failures) {
        const char *key = arena_printf(arena, "%s %s", failure->op_name, failure->reason);
        HashMapEntry *entry = hash_map_get_or_add(&groups_by_key, bytes_from_string(key));
        FailureGroup *group = entry->value;
        if (!group) {
            entry->value = group = CLONE(arena, &(FailureGroup){.first = failure}, 1);
            PUSH(arena, groups, group);
        }
        PUSH(arena, group->labels, failure->label);
    }
    return groups;
}

// Names at most `max_label_count` nodes of each of the first `group_count` groups.
static Buffer *format_groups(FailureGroups groups, size_t group_count, size_t max_label_count, Arena *arena) {
    Buffer *text = buffer_new(arena);
    for (size_t i = 0; i < group_count; i++) {
        const FailureGroup *group = groups.items[i];
        buffer_printf(text, "%s%.60s", i ? "; " : "", group->first->op_name);
        for (size_t j = 0; j < MIN(group->labels.count, max_label_count); j++)
            buffer_printf(text, "%s \"%.200s\"", j ? "," : "", group->labels.items[j]);
        if (group->labels.count > max_label_count)
            buffer_printf(text, " and %zu more", group->labels.count - max_label_count);
        buffer_printf(text, ": %s", group->first->reason);
    }
    if (group_count < groups.count) buffer_printf(text, "; and %zu more reasons", groups.count - group_count);
    return text;
}

bool opset_report_failures(PassRun *run, const char *target, OpsetFailures failures) {
    EACH (failure, failures)
        pass_report_failed_node(run, failure->node_id, failure->label, failure->op_name, failure->reason);
    // Leaves room in Error.message for the prefixes.
    constexpr size_t MAX_LIST_SIZE = sizeof run->error->message - 140;
    FailureGroups groups = group_failures(failures, run->arena);
    size_t group_count = MIN(groups.count, MAX_LIST_SIZE / 16),
           max_label_count = MIN(failures.count, MAX_LIST_SIZE / 4);
    Buffer *text = format_groups(groups, group_count, max_label_count, run->arena);
    while (text->size > MAX_LIST_SIZE && (max_label_count > 1 || group_count > 1)) {
        if (max_label_count > 1)
            max_label_count = max_label_count * 3 / 4;
        else
            group_count--;
        text = format_groups(groups, group_count, max_label_count, run->arena);
    }
    return fail(run->error, ERROR_UNPROCESSABLE, "%zu %s cannot be converted to %s: %s", failures.count,
                failures.count == 1 ? "node" : "nodes", target, buffer_get_string(text));
}

static bool run_convert_opset(PassRun *run) {
    return opset_convert_graph(run, pass_get_integer(run, "opset"), nullptr);
}

const Pass convert_opset_pass = {
    .name = "convert-opset",
    .summary = "Converts the graph to another ONNX opset, and decomposes the operators that it lacks.",
    .params = (const Param[]){{.name = "opset",
                               .kind = PARAM_INTEGER,
                               .summary = "The opset of the default domain.",
                               .required = true,
                               .min = OLDEST_KNOWN_OPSET,
                               .max = NEWEST_KNOWN_OPSET},
                              {.name = "allow_missing_kernels",
                               .kind = PARAM_BOOL,
                               .summary = "Keep operators that ONNX Runtime cannot run in the new opset.",
                               .default_value = "false"},
                              {}},
    .run = run_convert_opset,
    .is_exact = true,
    .analyses = ANALYSIS_SHAPES};
