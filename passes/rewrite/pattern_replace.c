// Builds a rule's replacement next to the match. The replacement is committed only if the types of its
// results agree with the matched ones, and is otherwise removed again.
#include "ops/op_table.h"
#include "rewrite/match.h"
#include "rewrite/pattern.h"
#include "rewrite/type_check.h"

// Folds a CastLike of a constant, so that one rule serves every float dtype, even in an opset without
// CastLike. Returns nullptr if it cannot be folded.
static Value *cast_constant(PatternMatch *match, const Node *cast) {
    Rewriter *rewriter = match->rewriter;
    const Literal *literal = value_get_literal(fragment_get_copy(node_get_operand(cast, 0)));
    DType dtype = abstract_value_get(fragment_get_copy(node_get_operand(cast, 1)))->dtype;
    if (!literal || !dtype_is_numeric(literal->dtype) || !dtype_is_float(dtype)) return nullptr;
    if (literal->dtype == dtype) return fragment_get_copy(node_get_operand(cast, 0));
    const void *from = blob_load(&rewriter->graph->weights, literal->blob, rewriter->scratch);
    void *to = arena_alloc_raw(rewriter->scratch, (size_t)dtype_count_bytes(dtype, literal->count));
    for (int64_t i = 0; i < literal->count; i++)
        element_set_double(dtype, to, i, element_get_double(literal->dtype, from, i));
    Value *constant = rewriter_emit_constant(rewriter, match->root, dtype, literal->rank, literal->dims, to);
    PUSH(rewriter->scratch, match->created_nodes, constant->node);
    return constant;
}

static bool build_node(PatternMatch *match, const InsertionPoint *insertion, Node *original) {
    Error error;
    Value *folded = nullptr;
    if (node_get_opcode(original) == OP_Identity && !node_has_control_edges(original))
        folded = fragment_get_copy(node_get_operand(original, 0));
    if (node_get_opcode(original) == OP_CastLike && !node_has_control_edges(original))
        folded = cast_constant(match, original);
    if (folded) {
        original->outputs->pass_data = folded;
        return true;
    }
    size_t first = match->created_nodes.count;
    Node *copy = fragment_copy_node(insertion, original);
    for (size_t i = first; i < match->created_nodes.count; i++) {
        Node *node = match->created_nodes.items[i];
        MATCH(pattern_substitute_attrs(match, node));
        if (!type_check_node(node, &error) || !type_check_operands(match->rewriter->analysis, node, &error))
            return pattern_report_match_failure(match, "in the replacement, %.300s", error.message);
    }
    rewriter_notify_inserted(match->rewriter, copy);
    return true;
}

static bool is_plain_size(const Expr *size) {
    return sym_is_constant(size) || (sym_get_atom(size) && sym_get_atom(size)->name);
}

static bool has_type_conflict(const AbstractValue *old, const AbstractValue *new) {
    MATCH(old->kind != TYPE_OTHER && new->kind != TYPE_OTHER);
    if (old->kind != new->kind || (old->dtype && new->dtype && old->dtype != new->dtype)) return true;
    MATCH(old->rank >= 0 && new->rank >= 0);
    for (int i = 0; i < old->rank && old->rank == new->rank; i++)
        if (old->dims[i] != new->dims[i] && is_plain_size(old->dims[i]) && is_plain_size(new->dims[i]))
            return true;
    return old->rank != new->rank;
}

static bool can_replace_result(PatternMatch *match, const Value *old, const Value *value) {
    Rewriter *rewriter = match->rewriter;
    if (!old) return true;
    if (rewrite_is_identity_of(old, value) && !rewriter_can_replace_uses(rewriter, old, value))
        return pattern_report_match_failure(match, "the output \"%.150s\" needs an Identity",
                                            old->name->string);
    return !has_type_conflict(abstract_value_get(old), abstract_value_get(value)) ||
           pattern_report_match_failure(match, "the replacement would make \"%.150s\" %.100s, not %.100s",
                                        old->name->string,
                                        type_check_format_type(rewriter->analysis, value, rewriter->scratch),
                                        type_check_format_type(rewriter->analysis, old, rewriter->scratch));
}

static bool build_replacement(PatternMatch *match) {
    const Pattern *pattern = match->pattern;
    Node *root = match->root;
    InsertionPoint insertion = {.scope = root->scope,
                                .order = root->order,
                                .anchor = root,
                                .created_nodes = &match->created_nodes,
                                .arena = match->rewriter->scratch};
    EACH (pair, pattern->forwarded) pair->replacement->pass_data = pattern_get_matched_value(pair->matched);
    EACH (original, pattern->replacement.nodes) MATCH(build_node(match, &insertion, *original));
    EACH (result, pattern->results)
        MATCH(can_replace_result(match, pattern_get_matched_value(result->matched),
                                 fragment_get_copy(result->replacement)));
    return true;
}

// Redirects the uses of `old` to `value`. A new value inherits the name and ValueInfo of `old`, and also its
// inferred type if the producer has no shape rule.
static void replace_result(PatternMatch *match, Value *old, Value *value, bool is_new) {
    Rewriter *rewriter = match->rewriter;
    Name *name = old->name;
    ValueInfo info = old->info;
    if (is_new && !op_get_info(value->node)->infer && node_is_operation(value->node)) {
        info.type = value->info.type
                        ? value->info.type
                        : abstract_value_to_type(rewriter->analysis, abstract_value_get(old), info.type);
        info.in_value_info = info.type && !value_is_output(old);
    }
    if (is_new && node_is_operation(value->node)) value_set_info(value, info);
    rewriter_replace_uses(rewriter, old, value);
    if (!is_new || old->uses || old->name != name) return;
    value_set_name(old, graph_make_unique_name(rewriter->graph, name->string, old->node->id));
    value_set_name(value, name);
}

static void remove_matched_nodes(PatternMatch *match, Node *replacement) {
    Rewriter *rewriter = match->rewriter;
    Nodes producers = {};
    EACH (expected, match->tensors)
        if (pattern_get_matched_value(*expected) && !node_is_operation((*expected)->node))
            PUSH(rewriter->scratch, producers, pattern_get_matched_value(*expected)->node);
    // The rule names these operators explicitly, so they are removed even if their side effects are unknown.
    EACH (expected, match->pattern->match_order) {
        Node *node = (*expected)->pass_data;
        if (!node->scope || rewrite_has_users(node)) continue;
        edit_log_add_origin(replacement, node);
        rewriter->saved_bytes += rewrite_estimate_node_bytes(node);
        node_remove(node);
    }
    for (size_t i = match->created_nodes.count; i--;)
        if (node_get_opcode(match->created_nodes.items[i]) == OP_Const &&
            match->created_nodes.items[i] != replacement)
            rewriter_erase_if_dead(rewriter, match->created_nodes.items[i]);
    EACH (producer, producers) rewriter_erase_replaced_if_dead(rewriter, *producer, replacement);
}

static void commit_replacement(PatternMatch *match, uint32_t first_new_id) {
    Node *root = match->root, *replacement = nullptr;
    HashMap named = hash_map_new(match->rewriter->scratch);
    EACH (result, match->pattern->results) {
        Value *old = pattern_get_matched_value(result->matched),
              *value = fragment_get_copy(result->replacement);
        if (!replacement && result->matched->node->pass_data == root) replacement = value->node;
        if (!old || old == value) continue;
        HashMapEntry *entry = hash_map_get_or_add(&named, HASH_KEY(value));
        replace_result(match, old, value, value->node->id >= first_new_id && !entry->value);
        entry->value = value;
    }
    assert(replacement); // pattern_read() checks that the replacement defines the root
    if (replacement->id >= first_new_id && root->name->size && node_is_operation(replacement))
        node_set_name(replacement, root->name);
    if (replacement->id >= first_new_id && !replacement->passthrough_fields.size)
        node_set_passthrough_fields(replacement, root->passthrough_fields);
    remove_matched_nodes(match, replacement);
}

bool pattern_replace(PatternMatch *match) {
    Graph *graph = match->rewriter->graph;
    Scope *importers[] = {graph->root, scope_get_top_level(match->root->scope)};
    const ScopeInfo *infos[] = {importers[0]->info, importers[1]->info};
    uint32_t first_new_id = (uint32_t)graph->nodes.count;
    match->best_matched_count = 0;
    if (build_replacement(match)) {
        commit_replacement(match, first_new_id);
        return true;
    }
    while (match->created_nodes.count) {
        Node *node = POP(match->created_nodes);
        if (node->scope) node_remove(node);
    }
    for (int i = 0; i < 2; i++) scope_set_info(importers[i], infos[i]);
    // Release the ids, so that a rule that fails repeatedly does not exhaust them.
    graph_reserve_ids(graph, first_new_id, (uint32_t)graph->scopes.count);
    return false;
}
