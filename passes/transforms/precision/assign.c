// Chooses between float32 and the target dtype for the groups without a demand. A tensor needs one Cast if
// its producer and consumers disagree, however many they are, so the optimum is a minimum cut of a
// hypergraph. Only free groups are vertices, so the network consists of small components.
#include "transforms/precision/precision.h"

constexpr int32_t UNLIMITED_CAPACITY = INT32_MAX / 2;

// Edges 2i and 2i + 1 are each other's reverse. The indices 0 and 1 mean none.
typedef struct {
    uint32_t destination, next; // `next` has the same origin
    int32_t capacity;           // what remains of it
} FlowEdge;

typedef struct {
    uint32_t first_edge;
    uint32_t search_id, entry_edge; // the last search that reached it, and the edge by which it did
    bool is_sink;                   // tied to the target dtype
    bool is_float32;                // on the source's side of the cut
} FlowVertex;

typedef struct {
    Arena *arena;
    VEC(FlowVertex) vertices; // index 0 is unused
    VEC(FlowEdge) edges;
    VEC(uint32_t) sources, queue;
    uint32_t search_id;
} FlowNetwork;

static uint32_t add_vertex(FlowNetwork *network) {
    PUSH(network->arena, network->vertices, (FlowVertex){});
    return (uint32_t)network->vertices.count - 1;
}

static void add_half_edge(FlowNetwork *network, uint32_t origin, uint32_t destination, int32_t capacity) {
    uint32_t *first = &network->vertices.items[origin].first_edge;
    PUSH(network->arena, network->edges, (FlowEdge){destination, *first, capacity});
    *first = (uint32_t)network->edges.count - 1;
}

static void add_edge(FlowNetwork *network, uint32_t origin, uint32_t destination, int32_t capacity) {
    add_half_edge(network, origin, destination, capacity);
    add_half_edge(network, destination, origin, 0);
}

static void augment_path(FlowNetwork *network, uint32_t source, uint32_t sink) {
    for (uint32_t vertex = sink; vertex != source;) {
        uint32_t edge = network->vertices.items[vertex].entry_edge;
        network->edges.items[edge].capacity--;
        network->edges.items[edge ^ 1].capacity++;
        vertex = network->edges.items[edge ^ 1].destination;
    }
}

// Sends one unit from `source` to the nearest sink. If there is none, no later path can leave the vertices
// that were reached, so they are on the source's side for good.
static bool send_flow(FlowNetwork *network, uint32_t source) {
    FlowVertex *vertices = network->vertices.items;
    MATCH(!vertices[source].is_float32);
    cancellation_check();
    network->queue.count = 0;
    PUSH(network->arena, network->queue, source);
    vertices[source].search_id = ++network->search_id;
    for (size_t i = 0; i < network->queue.count; i++) {
        uint32_t index = vertices[network->queue.items[i]].first_edge;
        for (; index; index = network->edges.items[index].next) {
            const FlowEdge *edge = &network->edges.items[index];
            FlowVertex *next = &vertices[edge->destination];
            if (!edge->capacity || next->is_float32 || next->search_id == network->search_id) continue;
            next->search_id = network->search_id;
            next->entry_edge = index;
            if (next->is_sink) {
                augment_path(network, source, edge->destination);
                return true;
            }
            PUSH(network->arena, network->queue, edge->destination);
        }
    }
    EACH (vertex, network->queue) vertices[*vertex].is_float32 = true;
    return false;
}

static PortGroup *find_root(PortGroup *group) {
    while (group->parent) {
        if (group->parent->parent) group->parent = group->parent->parent;
        group = group->parent;
    }
    return group;
}

// No Cast accepts a sequence or an optional, so its producer and its consumers share their dtype.
static void join_container_groups(const Converter *converter) {
    EACH (tensor, converter->tensors) {
        if (!(*tensor)->is_container) continue;
        EACH (use, (*tensor)->uses) {
            PortGroup *producer = find_root((*tensor)->producer), *consumer = find_root((*use)->group);
            if (producer == consumer || (*use)->group->kind == GROUP_ANY_DTYPE) continue;
            consumer->parent = producer;
            producer->demand = MAX(producer->demand, consumer->demand);
        }
    }
}

// Returns the dtype that the demands give `group`, or DT_UNDEFINED if it is free.
static DType get_demanded_dtype(const Converter *converter, PortGroup *group) {
    if (group->kind == GROUP_ANY_DTYPE) return DT_UNDEFINED;
    switch (find_root(group)->demand) {
    case DEMAND_SOURCE: return group->source_dtype;
    case DEMAND_FLOAT32: return DT_FLOAT32;
    case DEMAND_TARGET: return converter->target;
    default: return converter->target == DT_FLOAT32 ? DT_FLOAT32 : DT_UNDEFINED;
    }
}

// Returns the dtype in which the weight `tensor` is stored.
static DType get_weight_dtype(const Converter *converter, const Tensor *tensor) {
    constexpr unsigned NEEDS_FLOAT32 =
        NEEDS_EXACT_WEIGHTS | NEEDS_PRECISION | RANGE_EXCEEDED | RANGE_MEASURED | EPSILON_CONSTANT;
    return tensor->properties & NEEDS_FLOAT32 && tensor->source_dtype != converter->target
               ? DT_FLOAT32
               : converter->target;
}

// Returns the group of port `index` of `tensor`: its consumers, and then its producer. May return nullptr.
static PortGroup *get_port_group(const Tensor *tensor, size_t index) {
    return index < tensor->uses.count ? tensor->uses.items[index]->group : tensor->producer;
}

// Adds a hyperedge of capacity 1 between the groups of `tensor`.
static void add_tensor(const Converter *converter, FlowNetwork *network, const Tensor *tensor) {
    // A small constant is copied instead of cast.
    if (tensor->is_container || (tensor->literal && !precision_is_weight(tensor))) return;
    bool has_float32 = false, has_target = false, has_free_group = false;
    for (size_t i = 0; i <= tensor->uses.count; i++) {
        PortGroup *group = get_port_group(tensor, i);
        DType dtype = group ? group->dtype : get_weight_dtype(converter, tensor);
        has_float32 |= dtype == DT_FLOAT32;
        has_target |= dtype == converter->target;
        has_free_group |= group && find_root(group)->vertex;
    }
    if (!has_free_group || (has_float32 && has_target)) return;
    uint32_t entry = add_vertex(network), exit = add_vertex(network);
    add_edge(network, entry, exit, 1);
    if (has_float32) PUSH(network->arena, network->sources, entry);
    network->vertices.items[exit].is_sink = has_target;
    for (size_t i = 0; i <= tensor->uses.count; i++) {
        PortGroup *group = get_port_group(tensor, i);
        uint32_t vertex = group ? find_root(group)->vertex : 0;
        if (!vertex) continue;
        add_edge(network, vertex, entry, UNLIMITED_CAPACITY);
        add_edge(network, exit, vertex, UNLIMITED_CAPACITY);
    }
}

// Among the minimum cuts, this finds the one with the fewest groups in float32.
static void assign_free_groups(Converter *converter) {
    FlowNetwork network = {.arena = converter->arena};
    add_vertex(&network);
    add_edge(&network, 0, 0, 0);
    EACH (entry, converter->groups) {
        PortGroup *group = *entry;
        if (!group->dtype && group->source_dtype && !group->parent && group->kind != GROUP_ANY_DTYPE)
            group->vertex = add_vertex(&network);
    }
    EACH (tensor, converter->tensors) add_tensor(converter, &network, *tensor);
    EACH (source, network.sources)
        while (send_flow(&network, *source)) continue;
    EACH (group, converter->groups) {
        uint32_t vertex = find_root(*group)->vertex;
        if (vertex)
            (*group)->dtype = network.vertices.items[vertex].is_float32 ? DT_FLOAT32 : converter->target;
    }
}

static DType choose_constant_dtype(const Converter *converter, const Tensor *tensor) {
    uint32_t used_dtypes = 0;
    EACH (use, tensor->uses)
        if ((*use)->group->dtype) used_dtypes |= 1U << (*use)->group->dtype;
    bool is_source_used = used_dtypes >> tensor->source_dtype & 1;
    if (!(used_dtypes & ~(1U << converter->target))) {
        // Only a Cast to another dtype or a Shape reads a constant without `used_dtypes`.
        return used_dtypes || !tensor->uses.count ? converter->target : get_weight_dtype(converter, tensor);
    }
    if (is_source_used && (tensor->source_dtype != DT_FLOAT32 || !precision_is_weight(tensor)))
        return tensor->source_dtype;
    return precision_is_weight(tensor) ? get_weight_dtype(converter, tensor) : DT_FLOAT32;
}

void precision_assign_dtypes(Converter *converter) {
    join_container_groups(converter);
    EACH (group, converter->groups) (*group)->dtype = get_demanded_dtype(converter, *group);
    assign_free_groups(converter);
    EACH (entry, converter->tensors) {
        Tensor *tensor = *entry;
        tensor->dtype = tensor->literal ? choose_constant_dtype(converter, tensor) : tensor->producer->dtype;
    }
}
