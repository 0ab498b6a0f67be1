// cse: common subexpression elimination. Of two nodes in a scope that compute the same result, keeps the
// first. That includes equal constants. Attributes and constants are compared bitwise. Random and unknown
// operators, and nodes with bodies, are never merged. Linear.
#include "rewrite/attrs_key.h"
#include "transforms/simplify/cleanup_rules.h"

// Returns the hash key of `node`. Equivalent nodes have equal keys; is_same_computation() resolves
// collisions.
static Bytes compute_node_key(Rewriter *rewriter, const Node *node, bool hashes_weights) {
    Buffer *key = rewriter->key;
    const void *head[] = {node->scope, node->op, node->outer ? node->outer->value : nullptr};
    key->size = 0;
    buffer_append(key, head, sizeof head);
    for (uint32_t i = 0; i < node->operand_count; i++)
        buffer_append(key, &node->inputs[i].value, sizeof(Value *));
    attrs_key_append(key, &rewriter->graph->weights, node->attrs, hashes_weights);
    return buffer_get_bytes(key);
}

static bool has_same_annotations(Rewriter *rewriter, const Node *a, const Node *b) {
    const Attrs *annotations[] = {a->annotations, b->annotations};
    for (int i = 0; i < 2; i++)
        annotations[i] =
            attrs_remove(rewriter->scratch, attrs_remove(rewriter->scratch, annotations[i], ANNOTATION_FORM),
                         ANNOTATION_INPUT);
    return attrs_equal(annotations[0], annotations[1]);
}

// A rule may have changed or removed `first` since it was inserted into the map.
static bool is_same_computation(Rewriter *rewriter, Node *first, Node *node) {
    MATCH(first->scope == node->scope && first->op == node->op &&
          has_same_annotations(rewriter, first, node));
    MATCH(first->operand_count == node->operand_count && first->output_count == node->output_count);
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(first->inputs[i].value == node->inputs[i].value && !first->inputs[i].info &&
              !node->inputs[i].info);
    for (uint32_t i = 0; i < node->output_count; i++) {
        const Value *kept = &first->outputs[i], *old = &node->outputs[i];
        MATCH(!kept->name->size == !old->name->size && attrs_equal(kept->info.attrs, old->info.attrs));
    }
    if (node->outer) return first->outer->value == node->outer->value;
    if (node_get_opcode(node) == OP_Const && value_get_literal(node->outputs) &&
        value_get_literal(first->outputs))
        return literal_equal(value_get_literal(first->outputs), value_get_literal(node->outputs));
    return attrs_equal(first->attrs, node->attrs);
}

// Returns an earlier node that is equivalent to `node`, or else inserts `node` into the map and returns
// nullptr. Whole weights are hashed only if the key of their prefixes collides.
static Node *find_duplicate(Rewriter *rewriter, Node *node) {
    for (int hashes_weights = 0;; hashes_weights++) {
        HashMapEntry *entry =
            hash_map_get_or_add(&rewriter->expressions, compute_node_key(rewriter, node, hashes_weights));
        Node *first = entry->value;
        if (first && first != node && is_same_computation(rewriter, first, node)) return first;
        if (!hashes_weights && first && first != node && first->scope) continue;
        entry->value = node;
        return nullptr;
    }
}

static bool merge_duplicate(Rewriter *rewriter, Node *node) {
    MATCH(node->output_count && !node->bodies && (node_get_opcode(node) != OP_Data || node->outer));
    MATCH(effect_classify_node(&rewriter->effects, node) == EFFECT_NONE);
    Node *first = find_duplicate(rewriter, node);
    MATCH(first);
    for (uint32_t i = 0; i < node->output_count; i++)
        MATCH(rewriter_can_replace_uses(rewriter, &node->outputs[i], &first->outputs[i]));
    for (uint32_t i = 0; i < node->output_count; i++)
        rewriter_replace_uses(rewriter, &node->outputs[i], &first->outputs[i]);
    rewriter_erase_replaced_if_dead(rewriter, node, first);
    return true;
}

const Rule cse_rule = {.name = "cse", .ops = nullptr, .apply = merge_duplicate};

static bool run_cse(PassRun *run) {
    return rewriter_run_rules(run, (const Rule *[]){&cse_rule, nullptr});
}

const Pass cse_pass = {.name = "cse",
                       .summary = "Merges nodes that compute the same result, and equal constants.",
                       .params = (const Param[]){KEEP_PARAM, {}},
                       .run = run_cse,
                       .is_exact = true,
                       .analyses = ANALYSIS_LOAD_CHECKS};
