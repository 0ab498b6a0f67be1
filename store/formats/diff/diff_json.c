#include "base/json_write.h"
#include "formats/diff/diff.h"

ChangeCounts diff_count_changes(const Delta *delta) {
    ChangeCounts counts = {};
    EACH (change, delta->nodes) {
        counts.added += !change->before;
        counts.removed += !change->after;
    }
    counts.changed = delta->nodes.count - counts.added - counts.removed;
    return counts;
}

static void write_distance(Buffer *out, const WeightDistance *distance) {
    json_write_double_field(out, "largest_difference", distance->max_difference, false);
    json_write_integer_field(out, "at", distance->max_index);
    json_write_integer_field(out, "differing", distance->differing_count);
}

void diff_write_differences(Buffer *out, const char *key, Differences differences) {
    json_write_open_field(out, key, '[');
    EACH (difference, differences) {
        json_write_open(out, '{');
        json_write_string_field(out, "field", difference->field);
        json_write_string_field(out, "from", difference->before);
        json_write_string_field(out, "to", difference->after);
        if (difference->distance.count) write_distance(out, &difference->distance);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
}

// Returns whether the node was only renamed.
static bool write_node_differences(Buffer *out, Differences differences) {
    bool is_rename = diff_get_most_significant_kind(differences) == DIFFERENCE_NAME;
    if (is_rename) json_write_bool_field(out, "renamed", true);
    diff_write_differences(out, "changes", differences);
    return is_rename;
}

// Writes the nodes whose change is of `kind`. Returns the number that were only renamed.
static size_t write_nodes(Buffer *out, const char *kind, const Delta *delta, Weights *weights,
                          Arena *scratch) {
    size_t renamed_count = 0;
    json_write_open_field(out, kind, '[');
    EACH (change, delta->nodes) {
        if (!string_equal(change_get_kind_name(change->before, change->after), kind)) continue;
        const NodeRecord *node = change_get_latest_record(change);
        json_write_open(out, '{');
        json_write_integer_field(out, "id", node->id);
        json_write_string_field(out, "name", record_get_label(node));
        json_write_string_field(out, "op", node->op->name);
        json_write_optional_field(out, "domain", node->op->domain);
        json_write_integer_field(out, "scope", node->scope);
        json_write_optional_field(out, "rule", change->rule);
        if (change->before && change->after)
            renamed_count += write_node_differences(
                out, diff_compare_nodes(scratch, weights, change->before, change->after));
        json_write_close(out, '}');
        arena_clear(scratch);
    }
    json_write_close(out, ']');
    return renamed_count;
}

// Writes the input edges of `node` that `other` lacks.
static void write_missing_edges(Buffer *out, const NodeRecord *node, const NodeRecord *other) {
    for (uint32_t i = 0; node && i < node->input_count; i++) {
        const InputRecord *input = &node->inputs[i];
        if (!input->source || record_has_edge(other, node, i)) continue;
        json_write_open(out, '{');
        json_write_integer_field(out, "src", input->source);
        json_write_integer_field(out, "src_port", input->port);
        json_write_integer_field(out, "dst", node->id);
        json_write_integer_field(out, "dst_port", input->port == CONTROL_PORT ? CONTROL_PORT : (int64_t)i);
        json_write_string_field(out, "kind", input->port == CONTROL_PORT ? "control" : "data");
        json_write_close(out, '}');
    }
}

static void write_scopes(Buffer *out, const char *kind, const Delta *delta, Weights *weights,
                         Arena *scratch) {
    json_write_open_field(out, kind, '[');
    EACH (change, delta->scopes) {
        if (!string_equal(change_get_kind_name(change->before, change->after), kind)) continue;
        const ScopeRecord *scope = change->after ? change->after : change->before;
        json_write_open(out, '{');
        json_write_integer_field(out, "id", scope->id);
        json_write_optional_field(out, "name", scope->info->name);
        json_write_optional_field(out, "slot", scope->info->attribute_name);
        if (scope->owner) json_write_integer_field(out, "owner", scope->owner);
        if (change->before && change->after)
            diff_write_differences(out, "changes",
                                   diff_compare_scopes(scratch, weights, change->before, change->after));
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
}

void diff_write_json(Buffer *out, const Delta *delta, Weights *weights, Arena *scratch) {
    static const char *const kinds[] = {"added", "removed", "changed"};
    ChangeCounts counts = diff_count_changes(delta);
    Buffer *nodes = buffer_new(scratch);
    size_t renamed_count = 0;
    scratch = arena_new_child(scratch);
    json_write_open(nodes, '{');
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        renamed_count += write_nodes(nodes, kinds[i], delta, weights, scratch);
    json_write_close(nodes, '}');
    json_write_open_field(out, "summary", '{');
    json_write_integer_field(out, "added", (int64_t)counts.added);
    json_write_integer_field(out, "removed", (int64_t)counts.removed);
    json_write_integer_field(out, "changed", (int64_t)counts.changed);
    json_write_integer_field(out, "renamed", (int64_t)renamed_count);
    json_write_close(out, '}');
    json_write_raw_field(out, "nodes", buffer_get_string(nodes));
    json_write_open_field(out, "edges", '{');
    json_write_open_field(out, "added", '[');
    EACH (change, delta->nodes) write_missing_edges(out, change->after, change->before);
    json_write_close(out, ']');
    json_write_open_field(out, "removed", '[');
    EACH (change, delta->nodes) write_missing_edges(out, change->before, change->after);
    json_write_close(out, ']');
    json_write_close(out, '}');
    json_write_open_field(out, "scopes", '{');
    for (size_t i = 0; i < COUNT_OF(kinds); i++) write_scopes(out, kinds[i], delta, weights, scratch);
    json_write_close(out, '}');
}
