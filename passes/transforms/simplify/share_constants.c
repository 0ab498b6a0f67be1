// share-constants: stores equal constants of different branches and loop bodies once, in the innermost scope
// that encloses them. Small constants stay, since runtimes infer shapes only from those of the same scope.
#include "ir/order.h"
#include "rewrite/attrs_key.h"
#include "transforms/simplify/rules.h"

// Returns the outermost scope to which a constant of `scope` may move. A partition or kernel keeps its own.
static const Scope *get_outermost_scope(const Rewriter *rewriter, const Scope *scope) {
    while (scope->owner && control_flow_get_inferable_kind(scope->owner) &&
           !rewriter_is_opaque(rewriter, scope->owner))
        scope = scope->owner->scope;
    return scope;
}

// A scope must produce its own outputs.
static bool is_shareable(Rewriter *rewriter, Node *node) {
    const Literal *literal = node_get_opcode(node) == OP_Const ? value_get_literal(node->outputs) : nullptr;
    MATCH(literal && literal->blob->size > NEGLIGIBLE_CONSTANT_BYTES && node->outputs->uses);
    size_t format_annotation_count = (attrs_find(node->annotations, ANNOTATION_FORM) != nullptr) +
                                     (attrs_find(node->annotations, ANNOTATION_INPUT) != nullptr);
    return attrs_count(node->annotations) == format_annotation_count && !node->outputs->info.attrs &&
           !rewriter_is_opaque(rewriter, node) && !value_is_output(node->outputs);
}

// Returns the entry of an earlier constant that equals `node`, or else inserts `node` and returns nullptr.
// Whole weights are hashed only if their prefixes are equal.
static HashMapEntry *find_equal_constant(Rewriter *rewriter, HashMap *constants, Node *node) {
    const Scope *outermost = get_outermost_scope(rewriter, node->scope);
    for (int hashes_weights = 0; hashes_weights < 2; hashes_weights++) {
        rewriter->key->size = 0;
        buffer_append(rewriter->key, &outermost->id, sizeof outermost->id);
        attrs_key_append(rewriter->key, &rewriter->graph->weights, node->attrs, hashes_weights);
        HashMapEntry *entry = hash_map_get_or_add(constants, buffer_get_bytes(rewriter->key));
        const Node *first = entry->value;
        if (!first) {
            entry->value = node;
            return nullptr;
        }
        if (literal_equal(value_get_literal(first->outputs), value_get_literal(node->outputs))) return entry;
    }
    return nullptr;
}

static void replace_by_capture(Rewriter *rewriter, Node *constant, Node *shared) {
    value_replace_uses(constant->outputs, scope_ensure_capture(constant->scope, shared->outputs));
    rewriter_erase_replaced_if_dead(rewriter, constant, shared);
}

// Scopes are visited in preorder, so an earlier constant is never in a scope that `node` encloses.
static bool share_constant(Rewriter *rewriter, HashMap *constants, Node *node) {
    HashMapEntry *entry =
        is_shareable(rewriter, node) ? find_equal_constant(rewriter, constants, node) : nullptr;
    MATCH(entry);
    Node *first = entry->value, *anchor = first;
    MATCH(first->scope != node->scope);
    while (!scope_is_within(node->scope, anchor->scope)) anchor = anchor->scope->owner;
    if (anchor != first) {
        entry->value = rewriter_emit_literal(rewriter, anchor, value_get_literal(first->outputs))->node;
        replace_by_capture(rewriter, first, entry->value);
    }
    replace_by_capture(rewriter, node, entry->value);
    return true;
}

// Waits for the other rules to converge, since they fold and fuse only constants that are not shared.
static bool share_constants(Rewriter *rewriter) {
    MATCH(!rewriter->needs_iteration && rewriter->graph->scopes.count > 1);
    Scopes scopes = scope_list_subtree(rewriter->graph->root, rewriter->arena);
    MATCH(scopes.count > 1);
    HashMap constants = hash_map_new(rewriter->arena);
    int64_t applied_count = 0;
    EACH (scope, scopes) {
        Nodes nodes = {};
        if (simplify_is_rewritable_scope(*scope)) scope_append_nodes(rewriter->arena, &nodes, *scope);
        EACH (node, nodes) {
            cancellation_check();
            applied_count += share_constant(rewriter, &constants, *node);
        }
    }
    return simplify_count_rule(rewriter->run, share_constants_rule.name, applied_count);
}

const Rule share_constants_rule = {
    .name = "share-constants", .ops = (const OpCode[]){OP_Unknown}, .apply_to_graph = share_constants};
