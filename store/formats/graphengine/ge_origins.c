// A fused operator lists the names of the original operators that it replaces. Some of those were fused in an
// earlier stage, so a name resolves to the node that has it and to the removed nodes that listed it.
#include "formats/graphengine/ge_read.h"

#include <stdlib.h>

// Bounds the work when many nodes list one name.
constexpr size_t MAX_IDS_PER_NAME = 64;

typedef VEC(uint32_t) NodeIds;

static const Attr *get_original_names(const NodeRecord *node) {
    const Attr *names =
        node ? attrs_find_list(node->attrs, "_datadump_original_op_names", ATTR_STRING) : nullptr;
    return names && names->count ? names : nullptr;
}

static void add_name_to_index(HashMap *ids_by_name, Bytes name, uint32_t id) {
    HashMapEntry *entry = hash_map_get_or_add(ids_by_name, name);
    if (!entry->value) entry->value = NEW(ids_by_name->arena, NodeIds);
    NodeIds *ids = entry->value;
    if (ids->count < MAX_IDS_PER_NAME) PUSH(ids_by_name->arena, *ids, id);
}

static void build_name_index(HashMap *ids_by_name, const Delta *delta, const Graph *before) {
    EACH (node, before->nodes)
        if (*node)
            add_name_to_index(ids_by_name, (Bytes){(*node)->name->string, (*node)->name->size}, (*node)->id);
    EACH (change, delta->nodes) {
        const Attr *names = change->after ? nullptr : get_original_names(change->before);
        for (size_t i = 0; names && i < names->count; i++)
            add_name_to_index(ids_by_name, names->strings[i], change->before->id);
    }
}

static int compare_ids(const void *a, const void *b) {
    return COMPARE(*(const uint32_t *)a, *(const uint32_t *)b);
}

static void set_origins(NodeChange *change, const Attr *names, const HashMap *ids_by_name) {
    NodeIds origins = {};
    for (size_t i = 0; i < names->count; i++) {
        const NodeIds *ids = hash_map_get(ids_by_name, names->strings[i]);
        if (ids)
            EACH (id, *ids) PUSH(ids_by_name->arena, origins, *id);
    }
    if (origins.count) qsort(origins.items, origins.count, sizeof(uint32_t), compare_ids);
    EACH (id, origins)
        if (*id != change->after->id && (id == origins.items || *id != id[-1]))
            PUSH(ids_by_name->arena, change->origins, *id);
}

void ge_add_origins(Arena *arena, Delta *delta, const Graph *before) {
    HashMap ids_by_name = hash_map_new(arena);
    EACH (change, delta->nodes) {
        const Attr *names = get_original_names(change->after),
                   *previous_names = get_original_names(change->before);
        if (!names || (previous_names && attr_equal(names, previous_names))) continue;
        if (!ids_by_name.count) build_name_index(&ids_by_name, delta, before);
        set_origins(change, names, &ids_by_name);
    }
}
