// The analyses at the old, the symbolic and the trial sizes, and the traversal that rewrites each node.
#include "transforms/shapes/size_change.h"

#include "ir/order.h"
#include "ir/verify.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

// The values that an analysis gives to the changed sizes.
typedef enum { SIZES_OLD, SIZES_SYMBOLIC, SIZES_LARGER, SIZES_SMALLER } SizeChoice;

bool size_change_replaces_number(const Dim *old_dim, const Dim *new_dim) {
    return old_dim->has_size && old_dim->size >= 0 && (!new_dim->has_size || new_dim->size != old_dim->size);
}

const AbstractValue *size_change_get_old_abstract_value(const SizeChange *change, const Value *value) {
    const AbstractValue *abstract_value = hash_map_get(&change->old_abstract_values, HASH_KEY(value));
    return abstract_value ? abstract_value : abstract_value_get(nullptr);
}

bool size_change_affects_size(const SizeChange *change, const Expr *size) {
    for (int term = 0; size && term < size->term_count; term++) {
        for (int i = 0; i < SYM_MAX_FACTORS && size->terms[term].factors[i]; i++) {
            const Atom *atom = size->terms[term].factors[i];
            if (hash_map_get(&change->changed_sizes, HASH_KEY(atom)) ||
                size_change_affects_size(change, atom->left) || size_change_affects_size(change, atom->right))
                return true;
        }
    }
    return false;
}

const ChangedSize *size_change_find_factor(const SizeChange *change, const Expr *size) {
    if (!size || size->term_count != 1 || size->constant) return nullptr;
    const ChangedSize *found = nullptr;
    for (int i = 0; i < SYM_MAX_FACTORS && size->terms->factors[i]; i++) {
        const Atom *atom = size->terms->factors[i];
        if (!size_change_affects_size(change, atom->expr)) continue;
        if (found || atom->kind != ATOM_SYMBOL) return nullptr;
        found = hash_map_get(&change->changed_sizes, HASH_KEY(atom));
    }
    return found;
}

bool size_change_fail_at_node(SizeChange *change, const Node *node, const char *format, ...) {
    char reason[sizeof change->run->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    error_set(change->run->error, ERROR_UNPROCESSABLE, "%s", reason);
    return fail_at_node(node, change->run->error);
}

// Sizes that change in the same way share a symbol.
static const Expr *get_changed_symbol(SizeChange *change, int64_t old_size, const Dim *new_dim, int axis) {
    Arena *arena = change->run->arena;
    const char *name = new_dim->has_size
                           ? arena_printf(arena, "%" PRId64 "->%" PRId64, old_size, new_dim->size)
                       : new_dim->symbol ? arena_printf(arena, "%" PRId64 "->%s", old_size, new_dim->symbol)
                                         : arena_printf(arena, "%" PRId64 "->[%d]", old_size, axis);
    const Expr *symbol = sym_make_symbol(change->analysis->symbols, name, (double)old_size);
    const Atom *atom = sym_get_atom(symbol);
    HashMapEntry *entry = hash_map_get_or_add(&change->changed_sizes, HASH_KEY(atom));
    if (!entry->value) entry->value = CLONE(arena, &(ChangedSize){.old_size = old_size}, 1);
    ((ChangedSize *)entry->value)->is_batch |= axis == 0;
    return symbol;
}

static const Expr *choose_size(SizeChange *change, SizeChoice choice, int64_t old_size, const Dim *new_dim,
                               int axis) {
    Symbols *symbols = change->analysis->symbols;
    if (choice == SIZES_OLD) return sym_make_constant(symbols, old_size);
    if (choice == SIZES_SYMBOLIC) return get_changed_symbol(change, old_size, new_dim, axis);
    if (new_dim->has_size) return sym_make_constant(symbols, new_dim->size);
    // Multiples and halves keep the divisibility that strides need.
    if (choice == SIZES_LARGER) return sym_make_constant(symbols, 3 * MIN(MAX(old_size, 1), INT32_MAX / 3));
    return sym_make_constant(symbols, old_size > 3 ? old_size / 2 : old_size + 2);
}

static void set_input_abstract_values(SizeChange *change, SizeChoice choice) {
    for (size_t i = 0; i < change->inputs.count; i++) {
        Value *input = change->inputs.items[i]->outputs;
        const Type *old_type = change->old_types[i], *type = input->info.type;
        AbstractValue abstract_value = abstract_value_from_type(change->analysis, type, true);
        for (int axis = 0; old_type && old_type->rank == abstract_value.rank && axis < abstract_value.rank;
             axis++)
            if (size_change_replaces_number(&old_type->dims[axis], &type->dims[axis]))
                abstract_value.dims[axis] =
                    choose_size(change, choice, old_type->dims[axis].size, &type->dims[axis], axis);
        input->pass_data = CLONE(change->analysis->arena, &abstract_value, 1);
    }
}

static void analyse_root(SizeChange *change, SizeChoice choice) {
    Analysis *analysis = change->analysis;
    Nodes sorted = scope_get_sorted_nodes(change->run->graph->root, analysis->arena);
    set_input_abstract_values(change, choice);
    analysis->mismatch.node = nullptr;
    analysis->depth++;
    EACH (node, sorted) {
        cancellation_check();
        if (node_get_opcode(*node) != OP_Data) analysis_infer_node(analysis, *node);
    }
    analysis->depth--;
}

static void save_old_abstract_values(SizeChange *change, Scope *root) {
    Scopes tree = scope_list_subtree(root, change->run->arena);
    EACH (scope, tree) {
        Nodes members = scope_get_nodes(*scope);
        EACH (node, members) {
            cancellation_check();
            for (uint32_t port = 0; port < (*node)->output_count; port++) {
                const Value *value = &(*node)->outputs[port];
                hash_map_get_or_add(&change->old_abstract_values, HASH_KEY(value))->value = value->pass_data;
            }
        }
    }
}

void size_change_record_old_sizes(SizeChange *change) {
    PassRun *run = change->run;
    change->analysis = analysis_begin_without_proofs(run->graph, run->arena);
    change->rewriter = rewriter_new(run);
    change->changed_sizes = change->old_abstract_values = change->outer_sizes = change->assumptions =
        change->data_dependent_values = hash_map_new(run->arena);
    analyse_root(change, SIZES_OLD);
    save_old_abstract_values(change, run->graph->root);
}

static bool visit_scope(SizeChange *change, Scope *scope);

// A function's abstract values are those of its latest call, so the old and new ones are recomputed per call.
static bool visit_function(SizeChange *change, Node *call) {
    Analysis *analysis = change->analysis;
    Scope *callee = node_get_callee(call);
    if (analysis->depth >= MAX_SCOPE_NESTING || analysis->step_budget <= 0) return true;
    void **new_abstract_values = NEW_ARRAY(change->run->arena, void *, call->operand_count);
    for (uint32_t i = 0; i < call->operand_count; i++)
        if (node_get_operand(call, i)) new_abstract_values[i] = node_get_operand(call, i)->pass_data;
    for (uint32_t i = 0; i < call->operand_count; i++)
        if (node_get_operand(call, i))
            node_get_operand(call, i)->pass_data =
                (void *)size_change_get_old_abstract_value(change, node_get_operand(call, i));
    analysis_infer_node(analysis, call);
    save_old_abstract_values(change, callee);
    for (uint32_t i = 0; i < call->operand_count; i++)
        if (node_get_operand(call, i)) node_get_operand(call, i)->pass_data = new_abstract_values[i];
    analysis_infer_node(analysis, call);
    const Attrs *outer_attrs = analysis->call_attrs;
    const Node *outer_call = change->call;
    analysis->call_attrs =
        attrs_merge(analysis->arena, callee->info->defaults, op_make_context(analysis, call).attrs);
    change->call = outer_call ? outer_call : call;
    bool is_adapted = visit_scope(change, callee);
    analysis->call_attrs = outer_attrs;
    change->call = outer_call;
    return is_adapted;
}

static bool visit_bodies(SizeChange *change, Node *node) {
    int64_t rewritten_count = change->rewritten_count;
    for (Scope *body = node_is_fused(node) ? nullptr : node->bodies; body; body = body->next_body)
        TRY(visit_scope(change, body));
    if (change->rewritten_count > rewritten_count) analysis_infer_node(change->analysis, node);
    return true;
}

static void record_data_dependent_outputs(SizeChange *change, const Node *node) {
    bool is_data_dependent =
        node_get_opcode(node) == OP_Data
            ? !node->outer
            : node_is_operation(node) && effect_classify_node(&change->rewriter.effects, node) != EFFECT_NONE;
    if (node->outer)
        is_data_dependent = hash_map_get(&change->data_dependent_values, HASH_KEY(node->outer->value));
    for (uint32_t i = 0;
         i < node->input_count && node_get_opcode(node) != OP_Shape && node_get_opcode(node) != OP_Size; i++)
        is_data_dependent |=
            hash_map_get(&change->data_dependent_values, HASH_KEY(node->inputs[i].value)) != nullptr;
    for (uint32_t port = 0; port < node->output_count && is_data_dependent; port++) {
        Value *value = &node->outputs[port];
        hash_map_get_or_add(&change->data_dependent_values, HASH_KEY(value))->value = value;
    }
}

static bool visit_node(SizeChange *change, Node *node) {
    cancellation_check();
    record_data_dependent_outputs(change, node);
    if (node_get_opcode(node) == OP_Data && !node->outer) return true;
    bool is_affected = node_is_operation(node) && node->id < change->affected_id_count &&
                       change->is_affected[node->id] && op_get_info(node)->infer;
    TRY(!is_affected || size_change_adapt_operands(change, node));
    analysis_infer_node(change->analysis, node);
    if (!is_affected) return true;
    if (node_get_opcode(node) == OP_Reshape || node_get_opcode(node) == OP_Flatten)
        return size_change_adapt_reshape(change, node);
    if (node_get_opcode(node) == OP_Call) return visit_function(change, node);
    return node->bodies ? visit_bodies(change, node) : size_change_check_rows(change, node);
}

static bool visit_scope(SizeChange *change, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, change->run->arena);
    sorted.items = CLONE(change->run->arena, sorted.items, sorted.count);
    change->analysis->depth++;
    EACH (node, sorted) TRY(!(*node)->scope || visit_node(change, *node));
    change->analysis->depth--;
    return true;
}

// A symbolic size never provably differs from a constant, so sizes that became symbolic are tested at other
// values. A graph may have an upper bound, such as the length of a position table, so one valid trial
// suffices.
static bool check_trial_sizes(SizeChange *change) {
    analyse_root(change, SIZES_SMALLER);
    if (!change->analysis->mismatch.node) return true;
    analyse_root(change, SIZES_LARGER);
    return analysis_check_sizes(change->analysis, change->run->error) ||
           fail_with_context(change->run->error, "the graph does not run at other input sizes");
}

bool size_change_rewrite_graph(SizeChange *change) {
    set_input_abstract_values(change, SIZES_SYMBOLIC);
    TRY(visit_scope(change, change->run->graph->root) && size_change_check_outputs(change) &&
        check_trial_sizes(change));
    pass_set_stat(change->run, "rewritten_operands", change->rewritten_count);
    return true;
}
