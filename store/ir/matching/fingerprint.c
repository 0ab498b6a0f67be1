#include "ir/matching/fingerprint.h"

#include "ir/order.h"

static void flatten_scope(Scope *scope, Arena *arena, Nodes *nodes) {
    Nodes sorted = scope_get_sorted_nodes(scope, arena);
    EACH (node, sorted) {
        for (Scope *body = (*node)->bodies; body; body = body->next_body) flatten_scope(body, arena, nodes);
        PUSH(arena, *nodes, *node);
    }
}

Nodes fingerprint_flatten_graph(Graph *graph, Arena *arena) {
    Nodes nodes = {};
    Scopes functions = graph_list_functions(graph, arena);
    EACH (function, functions) flatten_scope(*function, arena, &nodes);
    flatten_scope(graph->root, arena, &nodes);
    return nodes;
}

static uint64_t mix_integer(uint64_t hash, uint64_t value) {
    hash = (hash ^ hash >> 31) * 0x9e3779b97f4a7c15 + value + 1;
    return (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9;
}

static uint64_t mix_bytes(uint64_t hash, Bytes bytes) {
    for (size_t offset = 0; offset < bytes.size; offset += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes.data + offset, MIN(sizeof word, bytes.size - offset));
        hash = mix_integer(hash, word);
    }
    return mix_integer(hash, bytes.size);
}

static void mix_literal(void *context, const Literal *literal) {
    uint64_t *hash = context;
    *hash = mix_integer(*hash, literal->dtype);
    for (int i = 0; i < literal->rank; i++) *hash = mix_integer(*hash, (uint64_t)literal->dims[i]);
    *hash = mix_bytes(*hash, HASH_KEY(*blob_get_digest(literal->blob)));
}

static uint64_t mix_attrs(uint64_t hash, const Attrs *attrs) {
    if (!attrs) return hash;
    EACH (attr, *attrs) {
        hash = mix_bytes(hash, bytes_from_string(attr->name));
        if (attr->kind == ATTR_FLOAT || attr->kind == ATTR_INT)
            hash = mix_bytes(hash, (Bytes){attr->items, attr->count * attr_get_item_size(attr->kind)});
        for (size_t i = 0; i < attr->count && attr->kind == ATTR_STRING; i++)
            hash = mix_bytes(hash, attr->strings[i]);
    }
    attrs_visit_literals(attrs, mix_literal, &hash);
    return hash;
}

// Control edges and captures are unordered, so callers sum the hashes of edges.
static uint64_t hash_edge(uint64_t hash, const Input *input) {
    uint32_t index = input_get_index(input);
    return mix_integer(mix_integer(hash, index < input->user->operand_count ? index : UINT32_MAX),
                       (uint64_t)input->value->port);
}

static void hash_upstream(Fingerprint *fingerprints, const Node *node) {
    Fingerprint *fingerprint = &fingerprints[node->id];
    fingerprint->op =
        mix_bytes(mix_bytes(0, bytes_from_string(node->op->name)), bytes_from_string(node->op->domain));
    fingerprint->local = fingerprint->upstream = mix_attrs(fingerprint->op, node->attrs);
    if (node->outer)
        fingerprint->upstream += hash_edge(fingerprints[node->outer->value->node->id].upstream, node->outer);
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Input *input = &node->inputs[i];
        if (!input->value) continue;
        uint64_t source = hash_edge(fingerprints[input->value->node->id].upstream, input);
        fingerprint->upstream += source;
        if (node_get_opcode(input->value->node) != OP_Const) continue;
        const Literal *constant = value_get_literal(input->value);
        fingerprint->local += source;
        fingerprint->has_weights |= constant && !literal_is_inline(constant);
    }
    for (const Scope *body = node->bodies; body; body = body->next_body)
        fingerprint->upstream = mix_integer(fingerprint->upstream, fingerprints[body->output->id].upstream);
}

// Nodes are visited in reverse topological order, so the users of `node` have added their contributions.
static void hash_downstream(Fingerprint *fingerprints, const Node *node) {
    Fingerprint *fingerprint = &fingerprints[node->id];
    fingerprint->global = mix_integer(fingerprint->global, fingerprint->upstream);
    fingerprint->neighborhood += mix_integer(fingerprint->local, 0);
    if (node->outer) fingerprints[node->outer->value->node->id].global += fingerprint->global;
    for (uint32_t i = 0; i < node->input_count; i++) {
        const Input *input = &node->inputs[i];
        if (!input->value) continue;
        Fingerprint *source = &fingerprints[input->value->node->id];
        source->global += hash_edge(fingerprint->global, input);
        source->neighborhood += hash_edge(fingerprint->local, input);
        fingerprint->neighborhood += hash_edge(~source->local, input);
    }
}

const Fingerprint *fingerprint_compute_all(const Graph *graph, Nodes flattened, Arena *arena) {
    Fingerprint *fingerprints = NEW_ARRAY(arena, Fingerprint, graph->nodes.count);
    EACH (node, flattened) {
        cancellation_check();
        hash_upstream(fingerprints, *node);
    }
    for (size_t i = flattened.count; i--;) hash_downstream(fingerprints, flattened.items[i]);
    return fingerprints;
}
