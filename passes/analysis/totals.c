#include "analysis/totals.h"

#include "analysis/estimates.h"
#include "base/json_write.h"
#include "ir/edit.h"
#include "ir/order.h"
#include "ir/plan/plan.h"
#include "ir/schema/graphengine.h"

#include <math.h>
#include <stdlib.h>

// The annotations of a plan's Main node.
constexpr char ANNOTATION_FLOPS[] = "flops";
constexpr char ANNOTATION_UNKNOWN_NODES[] = "flops_unknown_nodes";
constexpr char ANNOTATION_ASSUMED_NAMES[] = "flops_assumed_names";
constexpr char ANNOTATION_ASSUMED_VALUES[] = "flops_assumed_values";

typedef struct {
    const Op *op;
    double count;
} OpCount;

typedef struct {
    Arena *arena;
    HashMap by_op;
    VEC(OpCount *) counts;
    double operator_count, parameter_count, weight_bytes;
} Totals;

static void add_literal(void *context, const Literal *literal) {
    Totals *totals = context;
    totals->parameter_count +=
        dtype_is_integer(literal->dtype) && literal_is_inline(literal) ? 0 : (double)literal->count;
    totals->weight_bytes += (double)literal->blob->size;
}

// Appends `top_level` and the functions that it calls to `postorder`, each after its callees. In a cycle of
// calls, the back edge is ignored.
static void append_functions_postorder(Scope *top_level, bool *is_visited, Scopes *postorder, Arena *arena,
                                       int depth) {
    is_visited[top_level->id] = true;
    Scopes subtree = top_level->graph->functions.count ? scope_list_subtree(top_level, arena) : (Scopes){};
    EACH (scope, subtree) {
        EACH (node, (*scope)->members) {
            Scope *callee = node_get_callee(*node);
            if (callee && !is_visited[callee->id] && depth < MAX_SCOPE_NESTING)
                append_functions_postorder(callee, is_visited, postorder, arena, depth + 1);
        }
    }
    PUSH(arena, *postorder, top_level);
}

// Most GraphEngine dumps have no weights, so the descriptor gives the size.
static void add_described_weight(Totals *totals, const Type *type) {
    totals->parameter_count += (double)MAX(type_count_elements(type), 0);
    totals->weight_bytes += (double)MAX(type_count_bytes(type), 0);
}

static void count_node(Totals *totals, const Node *node, double call_count, double *call_counts) {
    const Scope *callee = node_get_callee(node);
    if (!node_is_operation(node) && !attrs_find(node->annotations, ANNOTATION_COPY_OF))
        attrs_visit_literals(node->attrs, add_literal, totals);
    if (ge_schema_get_family(node) == GE_FAMILY_CONSTANT &&
        !attrs_find(node->annotations, ANNOTATION_COPY_OF))
        add_described_weight(totals, node->outputs->info.type);
    if (node_get_opcode(node) == PB_ConstData) {
        totals->parameter_count += (double)MAX(attrs_get_int(node->annotations, ANNOTATION_PARAMETERS, 0), 0);
        totals->weight_bytes += (double)MAX(attrs_get_int(node->annotations, ANNOTATION_WEIGHT_BYTES, 0), 0);
    }
    if (callee) call_counts[callee->id] += call_count;
    if (callee || !node_is_operation(node) || node_is_wrapper(node) || node_is_memory_access(node)) return;
    HashMapEntry *entry = hash_map_get_or_add(&totals->by_op, HASH_KEY(node->op));
    if (!entry->value) {
        entry->value = CLONE(totals->arena, (&(OpCount){.op = node->op}), 1);
        PUSH(totals->arena, totals->counts, entry->value);
    }
    ((OpCount *)entry->value)->count += call_count;
    totals->operator_count += call_count;
}

static void count_nodes(Totals *totals, Graph *graph) {
    Scopes postorder = {};
    double *call_counts = NEW_ARRAY(totals->arena, double, graph->scopes.count);
    append_functions_postorder(graph->root, NEW_ARRAY(totals->arena, bool, graph->scopes.count), &postorder,
                               totals->arena, 0);
    call_counts[graph->root->id] = 1;
    while (postorder.count) {
        Scope *top_level = POP(postorder);
        Scopes subtree = scope_list_subtree(top_level, totals->arena);
        double call_count = call_counts[top_level->id];
        EACH (scope, subtree)
            EACH (node, (*scope)->members) count_node(totals, *node, call_count, call_counts);
    }
}

static int compare_op_counts(const void *left, const void *right) {
    const OpCount *a = *(OpCount *const *)left, *b = *(OpCount *const *)right;
    if (a->count != b->count) return COMPARE(b->count, a->count);
    return string_equal(a->op->name, b->op->name) ? strcmp(a->op->domain, b->op->domain)
                                                  : strcmp(a->op->name, b->op->name);
}

static int64_t round_count(double count) {
    return count < 0x1p63 ? llround(count) : INT64_MAX;
}

static void write_count(Buffer *out, const char *key, double count) {
    json_write_integer_field(out, key, round_count(count));
}

static void write_flops(Buffer *out, double flops, const Attrs *assumptions, int64_t unknown_node_count) {
    write_count(out, "flops", flops);
    json_write_open_field(out, "flops_assume", '{');
    for (size_t i = 0; i < attrs_count(assumptions); i++)
        json_write_integer_field(out, assumptions->items[i].name, assumptions->items[i].ints[0]);
    json_write_close(out, '}');
    json_write_integer_field(out, "flops_unknown_nodes", unknown_node_count);
}

void totals_annotate_plan(Node *main, const Estimates *estimates) {
    Arena *arena = main->scope->graph->arena;
    Cost cost = estimates_get_total_cost(estimates);
    const Attrs *assumptions = estimates_get_assumptions(estimates);
    size_t count = attrs_count(assumptions);
    node_set_annotation(main, attr_from_int(arena, ANNOTATION_FLOPS, round_count(cost.flops)));
    node_set_annotation(main, attr_from_int(arena, ANNOTATION_UNKNOWN_NODES, cost.unknown_flops_nodes));
    if (!count) return;
    Bytes *names = NEW_ARRAY(arena, Bytes, count);
    int64_t *values = NEW_ARRAY(arena, int64_t, count);
    for (size_t i = 0; i < count; i++) {
        names[i] = bytes_copy(arena, bytes_from_string(assumptions->items[i].name));
        values[i] = assumptions->items[i].ints[0];
    }
    node_set_annotation(main, (Attr){.name = ANNOTATION_ASSUMED_NAMES,
                                     .kind = ATTR_STRING,
                                     .is_list = true,
                                     .count = count,
                                     .strings = names});
    node_set_annotation(main, (Attr){.name = ANNOTATION_ASSUMED_VALUES,
                                     .kind = ATTR_INT,
                                     .is_list = true,
                                     .count = count,
                                     .ints = values});
}

// In a plan without the annotations of totals_annotate_plan(), the FLOPs of every launch are unknown.
static void write_plan_flops(Buffer *out, const Node *main, Arena *arena) {
    const Attr *names = attrs_find_list(main->annotations, ANNOTATION_ASSUMED_NAMES, ATTR_STRING),
               *values = attrs_find_list(main->annotations, ANNOTATION_ASSUMED_VALUES, ATTR_INT);
    size_t count = names && values ? MIN(names->count, values->count) : 0;
    Attr *items = NEW_ARRAY(arena, Attr, count);
    for (size_t i = 0; i < count; i++)
        items[i] = attr_from_int(arena, names->strings[i].data, values->ints[i]);
    const Attrs *assumptions = nullptr;
    if (!attrs_create(arena, items, count, &assumptions, &(Error){})) assumptions = nullptr;
    int64_t launch_count = 0;
    EACH (node, main->scope->graph->nodes) launch_count += *node && node_get_opcode(*node) == PB_Launch;
    write_flops(out, (double)attrs_get_int(main->annotations, ANNOTATION_FLOPS, 0), assumptions,
                attrs_get_int(main->annotations, ANNOTATION_UNKNOWN_NODES, launch_count));
}

void totals_write_json(Graph *graph, Buffer *out, Arena *arena) {
    Totals totals = {.arena = arena_new_child(arena)};
    totals.by_op = hash_map_new(totals.arena);
    count_nodes(&totals, graph);
    if (totals.counts.count)
        qsort(totals.counts.items, totals.counts.count, sizeof(OpCount *), compare_op_counts);
    write_count(out, "operator_count", totals.operator_count);
    json_write_open_field(out, "operators", '{');
    EACH (entry, totals.counts) {
        const Op *op = (*entry)->op;
        write_count(out, *op->domain ? arena_printf(totals.arena, "%s.%s", op->domain, op->name) : op->name,
                    (*entry)->count);
    }
    json_write_close(out, '}');
    write_count(out, "parameters", totals.parameter_count);
    write_count(out, "weight_bytes", totals.weight_bytes);
    if (plan_find_main(graph)) {
        write_plan_flops(out, plan_find_main(graph), totals.arena);
    } else {
        Analysis *analysis = analysis_begin_without_proofs(graph, totals.arena);
        analysis->assume_equal_symbols = true; // `flops_assume` has one value for each symbol
        const Estimates *estimates = estimates_analyse_graph(analysis);
        Cost cost = estimates_get_total_cost(estimates);
        write_flops(out, cost.flops, estimates_get_assumptions(estimates), cost.unknown_flops_nodes);
    }
    arena_clear(totals.arena);
}
