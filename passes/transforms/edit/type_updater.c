#include "transforms/edit/type_updater.h"

#include "ir/order.h"
#include "ops/op_table.h"
#include "rewrite/declared_types.h"
#include "rewrite/type_check.h"

// How much of a tensor's declared type may be invalid. Each level includes the preceding ones.
typedef enum { CHANGE_NONE, CHANGE_VALUES, CHANGE_SIZES, CHANGE_RANK, CHANGE_DTYPE } TypeChange;

// A list of the abstract values of the tensors that one substitute replaces.
typedef struct ReplacedValue {
    const AbstractValue *abstract_value;
    const struct ReplacedValue *next;
    // In the head of a list: `max_change` is the largest difference between the list's entries and
    // `compared`.
    const AbstractValue *compared;
    TypeChange max_change;
} ReplacedValue;

TypeUpdater type_updater_new(PassRun *run) {
    TypeUpdater updater = {.run = run};
    updater.invalidated = updater.substitutes = updater.declared = updater.required = updater.changes =
        updater.causes = updater.mismatched = hash_map_new(run->arena);
    return updater;
}

static void schedule_update(TypeUpdater *updater, const Node *node) {
    while (updater->needs_update.count <= node->id) PUSH(updater->run->arena, updater->needs_update, false);
    updater->needs_update.items[node->id] = true;
}

static bool is_update_needed(const TypeUpdater *updater, const Node *node) {
    return updater->in_function || node->id >= updater->first_unanalysed_id ||
           (node->id < updater->needs_update.count && updater->needs_update.items[node->id]);
}

void type_updater_set_cause(TypeUpdater *updater, const Node *node, json_t *step) {
    hash_map_get_or_add(&updater->causes, HASH_KEY(node))->value = step;
    schedule_update(updater, node);
}

json_t *type_updater_get_cause(const TypeUpdater *updater, const Node *node) {
    return hash_map_get(&updater->causes, HASH_KEY(node));
}

// Records the mismatches that the graph already has, since an edit is not rejected for those.
static void record_mismatches(TypeUpdater *updater) {
    Analysis *analysis = updater->analysis;
    bool has_size_mismatch = analysis->mismatch_count;
    EACH (entry, analysis->graph->nodes) {
        Node *node = *entry;
        if (node && (type_check_find_mismatch(updater->run->arena, node) ||
                     (has_size_mismatch && !type_check_operands(analysis, node, &(Error){}))))
            hash_map_get_or_add(&updater->mismatched, HASH_KEY(node))->value = node;
    }
}

void type_updater_invalidate_node(TypeUpdater *updater, Node *node, json_t *step) {
    Graph *graph = updater->run->graph;
    if (!updater->analysis) {
        analysis_infer_scope(updater->analysis = pass_begin_analysis(updater->run, updater->run->arena),
                             graph->root);
        updater->first_unanalysed_id = (uint32_t)graph->nodes.count;
        record_mismatches(updater);
    }
    updater->in_function |= scope_get_top_level(node->scope) != graph->root;
    for (; node; node = node->scope->owner) {
        hash_map_get_or_add(&updater->invalidated, HASH_KEY(node))->value = node;
        type_updater_set_cause(updater, node, step);
    }
}

void type_updater_record_substitution(TypeUpdater *updater, const Value *old, const Value *value) {
    HashMapEntry *entry = hash_map_get_or_add(&updater->substitutes, HASH_KEY(value));
    const ReplacedValue *latest = entry->value;
    if (old && (!latest || latest->abstract_value != abstract_value_get(old)))
        entry->value =
            CLONE(updater->run->arena,
                  (&(ReplacedValue){.abstract_value = abstract_value_get(old), .next = latest}), 1);
}

void type_updater_record_declaration(TypeUpdater *updater, const Value *value) {
    hash_map_get_or_add(&updater->declared, HASH_KEY(value))->value = (void *)value;
}

void type_updater_require_type(TypeUpdater *updater, const ValueInfo *output, json_t *step) {
    hash_map_get_or_add(&updater->required, HASH_KEY(output))->value = step;
}

static TypeChange classify_change(const AbstractValue *old, const AbstractValue *new) {
    if (old == new) return CHANGE_NONE;
    if (old->kind != new->kind || old->dtype != new->dtype) return CHANGE_DTYPE;
    if (old->rank != new->rank) return CHANGE_RANK;
    if (!abstract_value_has_same_shape(old, new)) return CHANGE_SIZES;
    if (!old->literal && !new->literal && !old->elements && !new->elements) return CHANGE_NONE;
    // An operator without a rule may take its sizes from a few integers.
    return dtype_is_integer(new->dtype) && abstract_value_count_elements(new) <= MAX_TRACKED_ELEMENTS
               ? CHANGE_SIZES
               : CHANGE_VALUES;
}

static TypeChange get_input_change(const TypeUpdater *updater, const Input *input, bool is_invalidated) {
    const Value *value = input->value;
    const TypeChange *known = hash_map_get(&updater->changes, HASH_KEY(value));
    TypeChange change = known ? *known : CHANGE_NONE;
    ReplacedValue *head = is_invalidated ? hash_map_get(&updater->substitutes, HASH_KEY(value)) : nullptr;
    if (!head) return change;
    // Many inputs may use one substitute, so its list is compared only once.
    if (head->compared != abstract_value_get(value)) {
        head->compared = abstract_value_get(value);
        head->max_change = CHANGE_NONE;
        for (const ReplacedValue *old = head; old; old = old->next)
            head->max_change = MAX(head->max_change, classify_change(old->abstract_value, head->compared));
    }
    return MAX(change, head->max_change);
}

static const Type *relax_type(Graph *graph, const Type *declared, TypeChange change) {
    if (!declared || change < CHANGE_SIZES) return declared;
    if (change == CHANGE_SIZES || declared->kind != TYPE_TENSOR)
        return declared_types_erase_sizes(graph, declared);
    return CLONE(graph->arena,
                 (&(Type){.kind = TYPE_TENSOR,
                          .dtype = declared->dtype,
                          .rank = -1,
                          .passthrough_fields = declared->passthrough_fields}),
                 1);
}

// An operator without a shape rule is assumed to produce its declared or previously inferred type, relaxed by
// the change of its operands.
static void relax_declared_type(TypeUpdater *updater, Value *value, TypeChange incoming) {
    if (hash_map_get(&updater->declared, HASH_KEY(value))) return;
    const Type *type = value->info.type
                           ? value->info.type
                           : abstract_value_to_type(updater->analysis, abstract_value_get(value), nullptr);
    type_updater_declare_type(
        value, incoming == CHANGE_DTYPE ? nullptr : relax_type(updater->run->graph, type, incoming));
}

static void update_output_type(TypeUpdater *updater, Value *value, const AbstractValue *old,
                               TypeChange incoming) {
    const AbstractValue *inferred = abstract_value_get(value);
    bool is_declared = hash_map_get(&updater->declared, HASH_KEY(value)),
         has_rule = op_get_info(value->node)->infer || !node_is_operation(value->node);
    TypeChange change = has_rule || is_declared ? classify_change(old, inferred) : CHANGE_NONE;
    if (!is_declared && (!has_rule || inferred->rank < 0) && incoming > CHANGE_VALUES)
        change = MAX(change, incoming);
    if (change == CHANGE_NONE) {
        value->pass_data = (void *)old;
        return;
    }
    hash_map_get_or_add(&updater->changes, HASH_KEY(value))->value = CLONE(updater->run->arena, &change, 1);
    EACH_USE (use, value) schedule_update(updater, use->user);
    if (!has_rule || is_declared || !value->info.type) return;
    bool is_lost = change == CHANGE_DTYPE && !inferred->dtype && !value_is_output(value);
    type_updater_declare_type(
        value, is_lost ? nullptr
                       : abstract_value_to_type(updater->analysis, inferred,
                                                relax_type(updater->run->graph, value->info.type, change)));
}

static void reanalyse_node(TypeUpdater *updater, Node *node, TypeChange incoming) {
    const AbstractValue **old = NEW_ARRAY(updater->run->arena, const AbstractValue *, node->output_count);
    for (uint32_t i = 0; i < node->output_count; i++) {
        old[i] = abstract_value_get(&node->outputs[i]);
        if (node_is_operation(node) && !op_get_info(node)->infer)
            relax_declared_type(updater, &node->outputs[i], incoming);
    }
    type_updater_clear_nested_types(updater, node);
    analysis_infer_node(updater->analysis, node);
    type_updater_record_nested_types(updater, node);
    for (uint32_t i = 0; i < node->output_count; i++)
        update_output_type(updater, &node->outputs[i], old[i], incoming);
}

static void update_node(TypeUpdater *updater, Node *node) {
    bool is_invalidated = hash_map_get(&updater->invalidated, HASH_KEY(node)) ||
                          (updater->in_function && (node->bodies || node_get_callee(node)));
    // A node without abstract values is newer than the analysis, and its users are invalidated or new too.
    if (node->output_count && !node->outputs->pass_data && !is_invalidated) {
        analysis_infer_node(updater->analysis, node);
        return;
    }
    TypeChange incoming = CHANGE_NONE;
    for (uint32_t i = 0; i < node->input_count; i++) {
        TypeChange change = get_input_change(updater, &node->inputs[i], is_invalidated);
        if (change > incoming && !is_invalidated)
            type_updater_set_cause(updater, node,
                                   type_updater_get_cause(updater, node->inputs[i].value->node));
        incoming = MAX(incoming, change);
    }
    if (is_invalidated || incoming) reanalyse_node(updater, node, incoming);
}

// Branches and loop bodies are not checked, since they may never run with these sizes.
static bool check_operand_types(TypeUpdater *updater, const Node *node) {
    Nodes members = node_get_opcode(node) == OP_PartitionedCall ? scope_get_nodes(node->bodies) : (Nodes){};
    EACH (member, members) TRY(check_operand_types(updater, *member));
    return hash_map_get(&updater->mismatched, HASH_KEY(node)) ||
           type_check_operands(updater->analysis, node, updater->run->error);
}

static bool update_port_type(TypeUpdater *updater, Input *port) {
    Graph *graph = updater->run->graph;
    const AbstractValue *inferred = abstract_value_get(port->value);
    TypeChange change = get_input_change(updater, port, true);
    bool is_required = hash_map_get(&updater->required, HASH_KEY(port->info));
    if (change < CHANGE_SIZES && !is_required) return true;
    // If the producer has no shape rule, the tensor's own declaration has been updated, and may have symbols.
    const Type *value_type = port->value->info.type,
               *declared = port->info && !is_required ? port->info->type : value_type;
    bool uses_value_type =
        value_type &&
        (is_required || (node_is_operation(port->value->node) && !op_get_info(port->value->node)->infer));
    const Type *type = abstract_value_to_type(
        updater->analysis, inferred, uses_value_type ? value_type : relax_type(graph, declared, change));
    if (!type) return !is_required;
    if (change == CHANGE_DTYPE && !inferred->dtype)
        pass_emit_remark(updater->run, port->value->node,
                         "the dtype of the output \"%.200s\" may have changed, and cannot be inferred",
                         port->value->name->string);
    if (port->info)
        declared_types_set_port(graph, port, type);
    else
        type_updater_declare_type(port->value, type);
    return true;
}

bool type_updater_finish(TypeUpdater *updater, json_t **step) {
    if (!updater->analysis) return true;
    Error *error = updater->run->error;
    Scope *root = updater->run->graph->root;
    Nodes sorted = scope_get_sorted_nodes(root, updater->run->arena);
    EACH (node, sorted) {
        if (!is_update_needed(updater, *node)) continue;
        cancellation_check();
        if (*node != root->output) update_node(updater, *node);
        *step = type_updater_get_cause(updater, *node);
        TRY(!*step || (check_operand_types(updater, *node) &&
                       analysis_check_kernel_types(updater->analysis->mismatched_kernel, error)));
    }
    for (uint32_t i = 0; i < root->output->operand_count; i++) {
        Input *port = &root->output->inputs[i];
        *step = hash_map_get(&updater->required, HASH_KEY(port->info));
        if (!update_port_type(updater, port))
            return fail(
                error, ERROR_UNPROCESSABLE,
                "\"output\": the type of \"%.200s\" cannot be inferred; give its \"dtype\" and \"shape\"",
                port->value->name->string);
    }
    return true;
}
