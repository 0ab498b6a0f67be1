#include "transforms/partition/limits.h"

#include "base/suggest.h"
#include "ir/constant.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "manager/measurements.h"
#include "rewrite/constant_copies.h"

#include <math.h>

constexpr char ATTR_PREFIX[] = "attr:";

static const Attr *find_cost_attr(const Limit *limit, const Node *node) {
    const char *key = limit->name + strlen(ATTR_PREFIX);
    return attrs_find(node->annotations, key) ? attrs_find(node->annotations, key)
                                              : attrs_find(node->attrs, key);
}

// Returns the value of `attr`, or -1 unless it is one finite number.
static double read_cost_attr(const Attr *attr) {
    if (attr->is_list || !attr->count) return -1;
    return attr->kind == ATTR_INT                                  ? (double)attr->ints[0]
           : attr->kind == ATTR_FLOAT && isfinite(attr->floats[0]) ? attr->floats[0]
                                                                   : -1;
}

static bool check_cost_attrs(const Graph *graph, const Limit *limit, Error *error) {
    bool has_cost = false;
    EACH (node, graph->nodes) {
        cancellation_check();
        const Attr *cost = *node ? find_cost_attr(limit, *node) : nullptr;
        has_cost |= cost != nullptr;
        if (!cost || read_cost_attr(cost) >= 0) continue;
        error_set(error, ERROR_UNPROCESSABLE, "attribute or mark \"%.200s\" must be a non-negative number",
                  cost->name);
        return fail_at_node(*node, error);
    }
    return has_cost || fail(error, ERROR_UNPROCESSABLE,
                            "no node has the attribute or mark for the limit \"%.200s\"", limit->name);
}

bool limits_read_params(PassRun *run, Limits *limits) {
    const json_t *limits_json = json_get_field(run->params, "limits");
    limits->count = 0;
    if (json_object_size(limits_json) > MAX_LIMITS)
        return fail(run->error, ERROR_TOO_LARGE,
                    "parameter \"limits\" has %zu entries, but the maximum is %d",
                    json_object_size(limits_json), MAX_LIMITS);
    for (const char **key = json_get_sorted_keys(run->arena, limits_json); *key; key++) {
        size_t kind = LIMIT_ATTR;
        TRY(bytes_start_with(bytes_from_string(*key), ATTR_PREFIX) ||
            suggestion_find_name(
                *key,
                STRINGS("nodes", "weight_bytes", "flops", "activation_bytes", "duration_us", "attr:KEY"),
                "limit", &kind, run->error));
        Limit *limit = &limits->items[limits->count++];
        *limit = (Limit){.kind = (LimitKind)kind,
                         .name = *key,
                         .run = run,
                         .max = json_number_value(json_object_get(limits_json, *key))};
        if (!(limit->max > 0))
            return fail(run->error, ERROR_INVALID, "the limit \"%.200s\" must be a number above zero", *key);
        TRY(kind != LIMIT_ATTR || check_cost_attrs(run->graph, limit, run->error));
    }
    return true;
}

void limits_analyse_graph(Limits *limits, Analysis *analysis) {
    limits->estimates = estimates_analyse_graph(analysis);
    for (size_t i = 0; i < limits->count; i++) limits->items[i].estimates = limits->estimates;
}

void limits_report_exceeded(PassRun *run, const Node *node, const Limit *limit, double cost) {
    if (isinf(cost))
        pass_emit_remark(run, node, "the node's %s cannot be estimated, and may exceed the limit of %.15g",
                         limit->name, limit->max);
    else
        pass_emit_remark(run, node, "the node alone has %.15g of %s, which exceeds the limit of %.15g", cost,
                         limit->name, limit->max);
}

bool limits_include_kind(const Limits *limits, LimitKind kind) {
    for (size_t i = 0; i < limits->count; i++)
        if (limits->items[i].kind == kind) return true;
    return false;
}

bool limits_counts_node(const Node *node) {
    return node_is_operation(node) && !constant_is_any_dialect(node);
}

double limits_count_constant_bytes(const Node *constant) {
    int64_t bytes = attrs_count_payload_bytes(constant->attrs);
    return (double)(bytes || !constant_is_any_dialect(constant)
                        ? bytes
                        : MAX(type_count_bytes(constant->outputs->info.type), 0));
}

static double compute_direct_cost(const Limit *limit, const Node *node) {
    if (limit->kind == LIMIT_WEIGHT_BYTES)
        return node_get_opcode(node) == OP_Data ? 0 : limits_count_constant_bytes(node);
    if (limit->kind == LIMIT_ATTR)
        return find_cost_attr(limit, node) ? read_cost_attr(find_cost_attr(limit, node)) : 0;
    return limits_counts_node(node) && !node->bodies && !node_get_callee(node) &&
           node_get_opcode(node) != OP_NoOp && !node_is_memory_access(node);
}

// An unknown cost is infinite, since no partition that holds the node is certain to be within `limit`.
static double get_estimated_cost(const Limit *limit, const Node *node) {
    if (!limits_counts_node(node)) return 0;
    Cost cost = estimates_get_node_cost(limit->estimates, node);
    if (limit->kind == LIMIT_FLOPS) return cost.unknown_flops_nodes ? INFINITY : cost.flops;
    return cost.unknown_size_tensors ? INFINITY : cost.activation_bytes;
}

// Likewise for a node that the profile does not cover, such as one in a loop body.
static double get_measured_cost(const Limit *limit, const Node *node) {
    if (!limits_counts_node(node)) return 0;
    double duration_us = pass_get_duration_us(limit->run, node);
    return duration_us < 0 ? INFINITY : duration_us;
}

static double compute_scope_cost(const Analysis *analysis, const Limit *limit, Scope *scope) {
    double total = 0;
    cancellation_check();
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) total += limits_compute_node_cost(analysis, limit, *member);
    return total;
}

double limits_compute_node_cost(const Analysis *analysis, const Limit *limit, const Node *node) {
    if (limit->kind == LIMIT_FLOPS || limit->kind == LIMIT_ACTIVATION_BYTES)
        return get_estimated_cost(limit, node);
    if (limit->kind == LIMIT_DURATION) return get_measured_cost(limit, node);
    double total = compute_direct_cost(limit, node);
    for (Scope *body = node->bodies; body; body = body->next_body)
        total += compute_scope_cost(analysis, limit, body);
    if (node_get_callee(node)) total += compute_scope_cost(analysis, limit, node_get_callee(node));
    return total;
}

const Limit *limits_find_exceeded(const Analysis *analysis, const Limits *limits, Node *node, double *cost) {
    for (const Limit *limit = limits->items; limit < limits->items + limits->count; limit++) {
        uint32_t visit_id = graph_allocate_visit_id(analysis->graph);
        *cost = limits_compute_node_cost(analysis, limit, node);
        for (uint32_t i = 0; i < node->input_count && limit->kind == LIMIT_WEIGHT_BYTES; i++) {
            Node *constant = constant_copies_get_movable(&node->inputs[i]);
            if (constant && constant->visit_id != visit_id) *cost += limits_count_constant_bytes(constant);
            if (constant) constant->visit_id = visit_id;
        }
        if (*cost > limit->max) return limit;
    }
    return nullptr;
}
