#include "formats/diff/diff.h"

#include "formats/text/text.h"

#include <stdlib.h>

constexpr size_t MAX_PRINTED_ATTR_COUNT = 8;
constexpr size_t MAX_PRINTED_PORT_ATTR_COUNT = 3;
constexpr size_t MAX_VALUE_LENGTH = 160;
constexpr size_t CONTEXT_LENGTH = 40;

typedef struct {
    JsonEncoder encoder;
    Buffer *renames;
    size_t minor_change_counts[DIFFERENCE_SEMANTIC]; // by DifferenceKind: the nodes without a full entry
    uint32_t scope;                                  // of the last entry
    size_t changed_weight_count;                     // tensors whose elements changed
    double max_difference;
    const char *max_difference_label;
} DiffPrinter;

typedef struct {
    const char *op;
    long long net_change;
} OpCount;
typedef VEC(OpCount *) OpCounts;

static void count_op(HashMap *counts_by_op, OpCounts *op_counts, const NodeRecord *node, int step) {
    if (!node) return;
    HashMapEntry *entry = hash_map_get_or_add(counts_by_op, bytes_from_string(node->op->name));
    if (!entry->value) {
        entry->value = CLONE(counts_by_op->arena, (&(OpCount){.op = entry->key}), 1);
        PUSH(counts_by_op->arena, *op_counts, entry->value);
    }
    ((OpCount *)entry->value)->net_change += step;
}

static int compare_net_changes(const void *left, const void *right) {
    const OpCount *a = *(OpCount *const *)left, *b = *(OpCount *const *)right;
    return llabs(a->net_change) != llabs(b->net_change) ? COMPARE(llabs(b->net_change), llabs(a->net_change))
                                                        : strcmp(a->op, b->op);
}

static void print_op_counts(Buffer *out, const Delta *delta, Arena *scratch) {
    HashMap counts_by_op = hash_map_new(scratch);
    OpCounts op_counts = {};
    EACH (change, delta->nodes) {
        count_op(&counts_by_op, &op_counts, change->before, -1);
        count_op(&counts_by_op, &op_counts, change->after, 1);
    }
    if (op_counts.count) qsort(op_counts.items, op_counts.count, sizeof(OpCount *), compare_net_changes);
    EACH (op_count, op_counts) {
        if (!(*op_count)->net_change) break;
        buffer_printf(out, "%+7lld ", (*op_count)->net_change);
        text_print_name(out, (*op_count)->op);
        buffer_append_char(out, '\n');
    }
}

static void print_summary(Buffer *out, const Delta *delta, const DiffPrinter *printer, Arena *scratch) {
    ChangeCounts counts = diff_count_changes(delta);
    size_t renamed_count = printer->minor_change_counts[DIFFERENCE_NAME];
    buffer_printf(out, "%zu added, %zu removed, %zu changed", counts.added, counts.removed,
                  counts.changed - renamed_count);
    if (renamed_count) buffer_printf(out, ", %zu renamed", renamed_count);
    buffer_append_char(out, '\n');
    print_op_counts(out, delta, scratch);
    if (printer->changed_weight_count) {
        buffer_printf(out, "weights: %zu changed, by at most %g in ", printer->changed_weight_count,
                      printer->max_difference);
        text_print_name(out, printer->max_difference_label);
        buffer_append_char(out, '\n');
    }
    buffer_append_char(out, '\n');
}

// Prints `value`. A long value is abbreviated around its first difference from `other`.
static void print_value(Buffer *out, const char *value, const char *other) {
    Bytes bytes = bytes_from_string(!value ? "none" : *value ? value : "\"\"");
    size_t prefix_length = 0;
    while (other && prefix_length < bytes.size && bytes.data[prefix_length] == other[prefix_length])
        prefix_length++;
    size_t start =
        bytes.size > MAX_VALUE_LENGTH && prefix_length > CONTEXT_LENGTH ? prefix_length - CONTEXT_LENGTH : 0;
    if (start) buffer_append_string(out, "...");
    buffer_append_escaped(out, (Bytes){bytes.data + start, MIN(bytes.size - start, MAX_VALUE_LENGTH)});
    if (bytes.size - start > MAX_VALUE_LENGTH) buffer_append_string(out, "...");
}

static void print_difference(Buffer *out, const Difference *difference) {
    const WeightDistance *distance = &difference->distance;
    buffer_append_escaped(out, bytes_from_string(difference->field));
    buffer_append_string(out, ": ");
    print_value(out, difference->before, difference->after);
    buffer_append_string(out, " -> ");
    print_value(out, difference->after, difference->before);
    if (distance->count)
        buffer_printf(out, "; largest difference %g at %lld, %lld of %lld differ", distance->max_difference,
                      (long long)distance->max_index, (long long)distance->differing_count,
                      (long long)distance->count);
}

// A newly added type is skipped, since the node's line shows it.
static void print_differences(Buffer *out, Differences differences) {
    EACH (difference, differences) {
        if (difference->kind == DIFFERENCE_TYPE_ADDED) continue;
        buffer_append_string(out, "      ");
        print_difference(out, difference);
        buffer_append_char(out, '\n');
    }
}

static ValueInfo abbreviate_value_info(Arena *arena, ValueInfo info) {
    if (attrs_count(info.attrs) <= MAX_PRINTED_PORT_ATTR_COUNT) return info;
    const Attr *layout = attrs_find(info.attrs, "layout");
    info.attrs = layout ? attrs_set(arena, nullptr, *layout) : nullptr;
    return info;
}

// Returns `node` without long attribute lists. Nodes of a compiler dump have dozens, which would obscure the
// change.
static NodeRecord abbreviate_node(Arena *arena, NodeRecord node) {
    if (attrs_count(node.attrs) > MAX_PRINTED_ATTR_COUNT) node.attrs = node.annotations = nullptr;
    node.inputs = CLONE(arena, node.inputs, node.input_count);
    node.outputs = CLONE(arena, node.outputs, node.output_count);
    for (uint32_t i = 0; i < node.input_count; i++) node.inputs[i].info = nullptr;
    for (uint32_t i = 0; i < node.output_count; i++)
        node.outputs[i].info = abbreviate_value_info(arena, node.outputs[i].info);
    return node;
}

static void print_change(DiffPrinter *printer, const NodeChange *change, Differences differences) {
    Buffer *out = printer->encoder.out;
    NodeRecord node = abbreviate_node(printer->encoder.scratch, *change_get_latest_record(change));
    if (node.scope != printer->scope) buffer_printf(out, "@@ scope %u\n", node.scope);
    printer->scope = node.scope;
    buffer_append_string(out, !change->before ? "+ " : change->after ? "~ " : "- ");
    text_print_node(&printer->encoder, &node);
    if (change->rule) {
        buffer_append_string(out, "  [");
        buffer_append_escaped(out, bytes_from_string(change->rule));
        buffer_append_char(out, ']');
    }
    buffer_append_char(out, '\n');
    print_differences(out, differences);
}

static void print_rename(Buffer *out, const NodeRecord *node, Differences differences) {
    const char *separator = "  ";
    buffer_append_string(out, "= ");
    text_print_name(out, node->op->name);
    EACH (difference, differences) {
        if (difference->kind != DIFFERENCE_NAME) continue;
        buffer_append_string(out, separator);
        print_difference(out, difference);
        separator = ", ";
    }
    buffer_append_char(out, '\n');
}

static void process_node_change(DiffPrinter *printer, const NodeChange *change) {
    bool is_edit = change->before && change->after;
    Differences differences = {};
    if (is_edit)
        differences = diff_compare_nodes(printer->encoder.scratch, printer->encoder.weights, change->before,
                                         change->after);
    DifferenceKind kind = is_edit ? diff_get_most_significant_kind(differences) : DIFFERENCE_SEMANTIC;
    if (kind == DIFFERENCE_SEMANTIC)
        print_change(printer, change, differences);
    else
        printer->minor_change_counts[kind]++;
    if (kind == DIFFERENCE_NAME)
        print_rename(printer->renames, change_get_latest_record(change), differences);
    EACH (difference, differences) {
        printer->changed_weight_count += difference->distance.differing_count > 0;
        if (difference->distance.max_difference <= printer->max_difference) continue;
        printer->max_difference = difference->distance.max_difference;
        printer->max_difference_label = record_get_label(change_get_latest_record(change));
    }
}

static void print_scope_change(const JsonEncoder *encoder, const ScopeChange *change) {
    const ScopeRecord *scope = change->after ? change->after : change->before;
    const char *name = scope->info->name ? scope->info->name : scope->info->attribute_name;
    buffer_printf(encoder->out, "%s scope %u ", !change->before ? "+" : change->after ? "~" : "-", scope->id);
    text_print_name(encoder->out, name ? name : "");
    buffer_append_char(encoder->out, '\n');
    if (change->before && change->after)
        print_differences(encoder->out, diff_compare_scopes(encoder->scratch, encoder->weights,
                                                            change->before, change->after));
}

void diff_write_text(Buffer *out, const Delta *delta, Weights *weights, Arena *scratch) {
    if (delta_is_empty(delta)) {
        buffer_append_string(out, "no differences\n");
        return;
    }
    DiffPrinter printer = {.encoder = {.out = buffer_new(scratch),
                                       .weights = weights,
                                       .scratch = arena_new_child(scratch),
                                       .payloads = nullptr},
                           .renames = buffer_new(scratch),
                           .scope = ROOT_SCOPE_ID};
    EACH (change, delta->scopes) print_scope_change(&printer.encoder, change);
    EACH (change, delta->nodes) {
        process_node_change(&printer, change);
        arena_clear(printer.encoder.scratch);
    }
    print_summary(out, delta, &printer, scratch);
    buffer_append(out, printer.encoder.out->data, printer.encoder.out->size);
    buffer_append(out, printer.renames->data, printer.renames->size);
    size_t typed_count = printer.minor_change_counts[DIFFERENCE_TYPE_ADDED],
           moved_count = printer.minor_change_counts[DIFFERENCE_POSITION];
    if (typed_count) buffer_printf(out, "~ %zu more only gained a type\n", typed_count);
    if (moved_count) buffer_printf(out, "~ %zu more only moved in the file\n", moved_count);
}
