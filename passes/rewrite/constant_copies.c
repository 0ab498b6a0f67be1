#include "rewrite/constant_copies.h"

#include "ir/constant.h"
#include "ir/edit.h"

// The key of an original constant. Sibling bodies may use the same name, so it includes the scope that
// encloses the partitions.
typedef struct {
    const Scope *scope;
    const Name *name;
} OriginalKey;

static OriginalKey make_original_key(const Node *constant, const Name *name) {
    const Scope *scope = constant->scope;
    while (scope->owner && attrs_find(scope->owner->annotations, ANNOTATION_PARTITION))
        scope = scope->owner->scope;
    return (OriginalKey){.scope = scope, .name = name};
}

static void add_copy(HashMap *copies, Node *copy, const Name *original) {
    OriginalKey key = make_original_key(copy, original);
    HashMapEntry *entry = hash_map_get_or_add(copies, HASH_KEY(key));
    if (!entry->value) entry->value = NEW(copies->arena, Nodes);
    PUSH(copies->arena, *(Nodes *)entry->value, copy);
}

HashMap constant_copies_index(const Graph *graph, Arena *arena) {
    HashMap copies = hash_map_new(arena);
    EACH (node, graph->nodes) {
        const char *original =
            *node ? attrs_get_string((*node)->annotations, ANNOTATION_COPY_OF, nullptr) : nullptr;
        if (original && node_get_opcode(*node) == OP_Const)
            add_copy(&copies, *node, graph_find_name(graph, original));
    }
    return copies;
}

Nodes constant_copies_find(const HashMap *copies, const Node *constant) {
    OriginalKey key = make_original_key(constant, constant->outputs->name);
    const Nodes *found = hash_map_get(copies, HASH_KEY(key));
    return found ? *found : (Nodes){};
}

void constant_copies_rename_original(HashMap *copies, const Node *constant, const Name *name) {
    Nodes found = constant_copies_find(copies, constant);
    EACH (copy, found) {
        if (!(*copy)->scope || !attrs_find((*copy)->annotations, ANNOTATION_COPY_OF)) continue;
        node_set_annotation(
            *copy, attr_from_string(constant->scope->graph->arena, ANNOTATION_COPY_OF, name->string));
        add_copy(copies, *copy, name);
    }
    OriginalKey old_key = make_original_key(constant, constant->outputs->name);
    hash_map_get_or_add(copies, HASH_KEY(old_key))->value = nullptr;
}

Node *constant_copies_get_movable(const Input *input) {
    Node *node = input->value ? input->value->node : nullptr;
    return node && constant_is_any_dialect(node) && !node_has_control_edges(node) &&
                   !attrs_find(node->annotations, ANNOTATION_PINNED)
               ? node
               : nullptr;
}

void constant_copies_merge(Rewriter *rewriter) {
    HashMap index = constant_copies_index(rewriter->graph, rewriter->arena);
    EACH (entry, rewriter->graph->nodes) {
        Node *original = *entry;
        if (!original || node_get_opcode(original) != OP_Const) continue;
        cancellation_check();
        Nodes copies = constant_copies_find(&index, original);
        EACH (copy, copies) {
            if (*copy == original || (*copy)->scope != original->scope ||
                !attrs_equal(original->attrs, (*copy)->attrs) || value_is_output((*copy)->outputs))
                continue;
            value_replace_uses((*copy)->outputs, original->outputs);
            rewriter_erase_if_dead(rewriter, *copy);
        }
    }
}
