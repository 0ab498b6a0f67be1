#include "analysis/estimates.h"

#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ops/infer/rules.h"
#include "ops/sharding/sharded_graph.h"

#include <math.h>

typedef struct {
    Cost cost;
    bool is_pending; // the node was analysed after the cost of its scope was last summed
} NodeEstimate;

typedef VEC(Attr) AttrList;

struct Estimates {
    NodeEstimate *nodes; // by id
    size_t node_count;
    const AbstractValue ***abstract_values; // the basis of the estimates, by node id and port
    Cost total;
    const Attrs *assumptions;
    bool substitutes_assumptions; // the observed analysis has the assumed values as constants
    int64_t device_id;            // the assumed one, or -1 if the graph is not sharded
};

static double count_bytes(const AbstractValue *tensor) {
    double count = cost_estimate_elements(tensor);
    return count >= 0 && dtype_get_bit_width(tensor->dtype) ? count * dtype_get_bit_width(tensor->dtype) / 8
                                                            : -1;
}

static void add_cost(Cost *sum, Cost part) {
    // Nested calls multiply the counts, so they saturate.
    constexpr int64_t MAX_COUNT = INT64_MAX / 2;
    sum->flops += part.flops;
    sum->activation_bytes += part.activation_bytes;
    sum->unknown_flops_nodes = MIN(sum->unknown_flops_nodes + part.unknown_flops_nodes, MAX_COUNT);
    sum->unknown_size_tensors = MIN(sum->unknown_size_tensors + part.unknown_size_tensors, MAX_COUNT);
}

// A member that the owner's rule did not analyse, such as one of a recursive function, is unknown.
static Cost sum_scope_cost(Estimates *estimates, Scope *scope) {
    Cost sum = {};
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) {
        if (!node_is_operation(*member) || loops_is_loop_level_node(*member)) continue;
        NodeEstimate *estimate = &estimates->nodes[(*member)->id];
        add_cost(&sum, estimate->is_pending ? estimate->cost
                                            : (Cost){.unknown_flops_nodes = 1, .unknown_size_tensors = 1});
        estimate->is_pending = false;
    }
    return sum;
}

static void set_output_bytes(Cost *cost, const Node *node) {
    cost->activation_bytes = 0;
    cost->unknown_size_tensors = 0;
    // An unknown operator without operands, such as GraphEngine's Const, is a constant.
    if (node_get_opcode(node) == OP_Unknown && !node->operand_count) return;
    for (uint32_t i = 0; i < node->output_count; i++) {
        double bytes = node->outputs[i].name->size ? count_bytes(abstract_value_get(&node->outputs[i])) : 0;
        cost->activation_bytes += fmax(bytes, 0);
        cost->unknown_size_tensors += bytes < 0;
    }
}

static Cost compute_operator_cost(const OpContext *context) {
    const OpInfo *info = op_get_info(context->node);
    double flops = info->count_flops ? info->count_flops(context) : info->infer ? 0 : -1;
    Cost cost = {.flops = fmax(flops, 0), .unknown_flops_nodes = flops < 0};
    set_output_bytes(&cost, context->node);
    return cost;
}

static Cost compute_branching_cost(Estimates *estimates, const OpContext *context) {
    double condition, max_flops = 0;
    bool is_decided = context->code == OP_If &&
                      abstract_value_get_scalar(context->analysis, op_get_input(context, 0), &condition);
    const Scope *taken_branch =
        is_decided ? node_find_body(context->node, condition != 0 ? "then_branch" : "else_branch") : nullptr;
    Cost cost = {};
    for (Scope *body = context->node->bodies; body; body = body->next_body) {
        Cost branch = sum_scope_cost(estimates, body);
        if (taken_branch && body != taken_branch) continue;
        max_flops = fmax(max_flops, branch.flops);
        add_cost(&cost, branch);
    }
    cost.flops = max_flops;
    return cost;
}

static Cost compute_node_cost(Estimates *estimates, const OpContext *context) {
    const Node *node = context->node;
    if (context->code == OP_Call) return sum_scope_cost(estimates, node_get_callee(node));
    if (!node->bodies) return compute_operator_cost(context);
    if (control_flow_is_branch(control_flow_get_inferable_kind(node)))
        return compute_branching_cost(estimates, context);
    Cost cost = {};
    for (Scope *body = node->bodies; body; body = body->next_body)
        add_cost(&cost, sum_scope_cost(estimates, body));
    if (context->code == PB_Kernel) set_output_bytes(&cost, node);
    double trip_count = node_is_wrapper(node) ? 1 : cost_estimate_size(context->trip_count);
    if (trip_count < 0)
        cost.unknown_flops_nodes++;
    else
        cost.flops = fmin(cost.flops * trip_count, 0x1p200);
    return cost;
}

// Analysis ignores the symbols that an operator without a rule declares, but they suffice for an estimate.
static void substitute_declared_symbols(const Estimates *estimates, const OpContext *context) {
    for (uint32_t port = 0; port < context->node->output_count; port++) {
        const Type *declared = context->node->outputs[port].info.type;
        const AbstractValue *output = abstract_value_get(&context->node->outputs[port]);
        for (int i = 0; declared && declared->rank == output->rank && i < output->rank; i++) {
            const char *symbol = declared->dims[i].symbol;
            int64_t size = symbol ? attrs_get_int(estimates->assumptions, symbol, -1) : -1;
            if (size >= 0) output->dims[i] = op_make_constant_dim(context, size);
        }
    }
}

static void observe_node(const OpContext *context) {
    Estimates *estimates = context->analysis->observer_context;
    if (estimates->substitutes_assumptions && !op_get_info(context->node)->infer)
        substitute_declared_symbols(estimates, context);
    const AbstractValue *output =
        context->code == PB_HaloExchange ? abstract_value_get(context->node->outputs) : nullptr;
    int axis;
    if (output && estimates->substitutes_assumptions && op_read_axis(context, output->rank, &axis)) {
        const Expr *row_count = infer_halo_row_count(context, estimates->device_id);
        if (sym_is_constant(row_count) && row_count->constant >= 0) output->dims[axis] = row_count;
    }
    estimates->nodes[context->node->id] =
        (NodeEstimate){.cost = compute_node_cost(estimates, context), .is_pending = true};
}

static void add_assumption(HashMap *seen, Attr attr, Arena *arena, AttrList *list) {
    HashMapEntry *entry = hash_map_get_or_add(seen, bytes_from_string(attr.name));
    if (!entry->value) PUSH(arena, *list, attr);
    entry->value = entry;
}

// The inputs must have been inferred. The last device is assumed, since it has the largest shard of an uneven
// split.
static void list_assumptions(Estimates *estimates, const Analysis *analysis) {
    Arena *arena = analysis->arena;
    HashMap seen = hash_map_new(arena);
    AttrList list = {};
    Nodes inputs = scope_list_inputs(analysis->graph->root, arena);
    estimates->device_id = -1;
    EACH (input, inputs) {
        const AbstractValue *tensor = abstract_value_get((*input)->outputs);
        const char *input_name = (*input)->outputs->name->string;
        if (attrs_get_int((*input)->annotations, ANNOTATION_DEVICES, 0) > 0) {
            estimates->device_id = attrs_get_int((*input)->annotations, ANNOTATION_DEVICES, 0) - 1;
            add_assumption(&seen, attr_from_int(arena, input_name, estimates->device_id), arena, &list);
        }
        for (int i = 0; i < tensor->rank; i++) {
            const Atom *atom = sym_get_atom(tensor->dims[i]);
            if (!atom) continue;
            const char *name =
                atom->declared_name ? atom->declared_name : arena_printf(arena, "%s[%d]", input_name, i);
            add_assumption(&seen, attr_from_int(arena, name, (int64_t)atom->estimate), arena, &list);
        }
    }
    ASSERT_SUCCEEDS(attrs_create(arena, list.items, list.count, &estimates->assumptions, &(Error){}));
}

static Estimates *create_estimates(const Analysis *analysis) {
    size_t count = analysis->graph->nodes.count;
    Estimates estimates = {.nodes = NEW_ARRAY(analysis->arena, NodeEstimate, count), .node_count = count};
    return CLONE(analysis->arena, &estimates, 1);
}

// Returns the current abstract values, by node id and port.
static const AbstractValue ***save_abstract_values(const Graph *graph, Arena *arena) {
    const AbstractValue ***abstract_values = NEW_ARRAY(arena, const AbstractValue **, graph->nodes.count);
    EACH (entry, graph->nodes) {
        const Node *node = *entry;
        if (!node) continue;
        abstract_values[node->id] = NEW_ARRAY(arena, const AbstractValue *, node->output_count);
        for (uint32_t i = 0; i < node->output_count; i++)
            abstract_values[node->id][i] = node->outputs[i].pass_data;
    }
    return abstract_values;
}

static void finish_estimates(Estimates *estimates, const Analysis *analysis) {
    estimates->total = sum_scope_cost(estimates, analysis->graph->root);
    estimates->abstract_values = save_abstract_values(analysis->graph, analysis->arena);
}

static void substitute_input(Analysis *concrete, const Estimates *estimates, Node *input,
                             const AbstractValue *symbolic) {
    AbstractValue *assumed = input->outputs->pass_data;
    if (attrs_find(input->annotations, ANNOTATION_DEVICES) && !assumed->rank && assumed->dtype == DT_INT64)
        *assumed = abstract_value_from_literal(
            concrete, literal_new(&concrete->computed_weights, DT_INT64, 0, nullptr, &estimates->device_id));
    for (int i = 0; i < assumed->rank && symbolic && symbolic->rank == assumed->rank; i++)
        assumed->dims[i] = sym_make_constant(concrete->symbols, (int64_t)sym_estimate(symbolic->dims[i]));
}

// Gives each size that symbolic inference lost the value that it has under the assumptions.
static void calibrate_sizes(const AbstractValue *symbolic, const AbstractValue *concrete) {
    for (int i = 0; symbolic && symbolic->rank == concrete->rank && i < symbolic->rank; i++) {
        Atom *atom = sym_get_atom(symbolic->dims[i]);
        if (atom && atom->kind == ATOM_SYMBOL && !atom->name && sym_is_constant(concrete->dims[i]))
            atom->estimate = (double)concrete->dims[i]->constant;
    }
}

const Estimates *estimates_compute_costs(Analysis *analysis) {
    Graph *graph = analysis->graph;
    Estimates *estimates = create_estimates(analysis);
    list_assumptions(estimates, analysis);
    estimates->substitutes_assumptions = true;
    const AbstractValue ***symbolic = save_abstract_values(graph, analysis->arena);
    // The analysis is copied, so that results at the assumed sizes do not affect the caller's analysis.
    Analysis *concrete = CLONE(analysis->arena, analysis, 1);
    concrete->computed_weights = (Weights){.arena = analysis->arena};
    concrete->observe_node = observe_node;
    concrete->observer_context = estimates;
    concrete->depth++;
    Nodes sorted = scope_get_sorted_nodes(graph->root, analysis->arena);
    EACH (node, sorted) {
        analysis_infer_node(concrete, *node);
        if (node_get_opcode(*node) == OP_Data)
            substitute_input(concrete, estimates, *node, symbolic[(*node)->id][0]);
    }
    finish_estimates(estimates, concrete);
    EACH (node, graph->nodes) {
        for (uint32_t i = 0; *node && i < (*node)->output_count; i++) {
            calibrate_sizes(symbolic[(*node)->id][i], abstract_value_get(&(*node)->outputs[i]));
            (*node)->outputs[i].pass_data = (void *)symbolic[(*node)->id][i];
        }
    }
    return estimates;
}

const Estimates *estimates_analyse_graph(Analysis *analysis) {
    Estimates *estimates = create_estimates(analysis);
    analysis->observe_node = observe_node;
    analysis->observer_context = estimates;
    analysis_infer_scope(analysis, analysis->graph->root);
    analysis->observe_node = nullptr;
    list_assumptions(estimates, analysis);
    finish_estimates(estimates, analysis);
    bool is_complete = !estimates->total.unknown_flops_nodes && !estimates->total.unknown_size_tensors;
    return is_complete || !estimates->assumptions ? estimates : estimates_compute_costs(analysis);
}

Cost estimates_get_total_cost(const Estimates *estimates) {
    return estimates->total;
}

Cost estimates_get_node_cost(const Estimates *estimates, const Node *node) {
    return node->id < estimates->node_count ? estimates->nodes[node->id].cost : (Cost){};
}

static const AbstractValue *find_abstract_value(const Estimates *estimates, const Value *value) {
    while (value && value->port != CONTROL_PORT && value->node->id >= estimates->node_count)
        value = node_is_wrapper(value->node)
                    ? node_get_operand(value->node->bodies->output, (size_t)value->port)
                    : value_get_outer(value);
    const AbstractValue *abstract_value = value && value->port != CONTROL_PORT
                                              ? estimates->abstract_values[value->node->id][value->port]
                                              : nullptr;
    return abstract_value ? abstract_value : abstract_value_get(nullptr);
}

double estimates_get_element_count(const Estimates *estimates, const Value *value) {
    return cost_estimate_elements(find_abstract_value(estimates, value));
}

double estimates_get_bytes(const Estimates *estimates, const Value *value) {
    return count_bytes(find_abstract_value(estimates, value));
}

const Attrs *estimates_get_assumptions(const Estimates *estimates) {
    return estimates->assumptions;
}
