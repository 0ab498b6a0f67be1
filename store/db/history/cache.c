// Keeps recent graphs in memory, so that a pass or an export right after a commit loads nothing.
#include "db/internal.h"

static constexpr int MAX_GRAPH_COUNT = 16;
static constexpr size_t MAX_CACHE_BYTES = (size_t)768 << 20;

typedef struct {
    Graph *graph;
    int64_t id, version;
} CacheEntry;

struct GraphCache {
    pthread_mutex_t lock;
    CacheEntry entries[MAX_GRAPH_COUNT + 1]; // oldest first
    size_t count, bytes;
    bool borrows_graphs; // from a database in memory, whose deltas and weights refer to them until it closes
};

static Graph *remove_entry(GraphCache *cache, size_t index) {
    Graph *graph = cache->entries[index].graph;
    cache->bytes -= arena_get_size(graph->arena);
    memmove(&cache->entries[index], &cache->entries[index + 1],
            (--cache->count - index) * sizeof(CacheEntry));
    return graph;
}

static void free_graph(const GraphCache *cache, Graph *graph) {
    if (!cache->borrows_graphs) arena_free(graph->arena);
}

static void clear_cache(void *context) {
    GraphCache *cache = context;
    while (cache->count) free_graph(cache, remove_entry(cache, 0));
}

GraphCache *cache_new(Arena *arena, bool borrows_graphs) {
    GraphCache *cache = NEW(arena, GraphCache);
    cache->borrows_graphs = borrows_graphs;
    pthread_mutex_init(&cache->lock, nullptr);
    return arena_defer(arena, clear_cache, cache);
}

static Graph *take_cached_graph(GraphCache *cache, int64_t id, int64_t version) {
    Graph *graph = nullptr;
    pthread_mutex_lock(&cache->lock);
    for (size_t i = cache->count; i-- && !graph;)
        if (cache->entries[i].id == id && cache->entries[i].version == version)
            graph = remove_entry(cache, i);
    pthread_mutex_unlock(&cache->lock);
    return graph;
}

static void put_cached_graph(GraphCache *cache, Graph *graph, int64_t id, int64_t version) {
    pthread_mutex_lock(&cache->lock);
    cache->entries[cache->count++] = (CacheEntry){.graph = graph, .id = id, .version = version};
    cache->bytes += arena_get_size(graph->arena);
    while (cache->count > MAX_GRAPH_COUNT || (cache->bytes > MAX_CACHE_BYTES && !cache->borrows_graphs))
        free_graph(cache, remove_entry(cache, 0));
    pthread_mutex_unlock(&cache->lock);
}

void cache_evict_graph(GraphCache *cache, int64_t id) {
    pthread_mutex_lock(&cache->lock);
    for (size_t i = cache->count; i--;)
        if (cache->entries[i].id == id) free_graph(cache, remove_entry(cache, i));
    pthread_mutex_unlock(&cache->lock);
}

void lease_release(Lease *lease) {
    if (!lease->graph) return;
    if (lease->version)
        put_cached_graph(lease->session->database->cache, lease->graph, lease->id, lease->version);
    else
        free_graph(lease->session->database->cache, lease->graph);
    lease->graph = nullptr;
}

static void release_deferred_lease(void *lease) {
    lease_release(lease);
}

static Lease *create_lease(Session *session) {
    Lease *lease = NEW(session->arena, Lease);
    lease->session = session;
    return arena_defer(session->arena, release_deferred_lease, lease);
}

static void attach_graph(Lease *lease, Graph *cached) {
    // Until the graph exists, a placeholder owns its arena, so that a throw does not leak it.
    lease->graph = cached ? cached : NEW(lease->session->arena, Graph);
    if (!cached) {
        Database *database = lease->session->database;
        lease->graph->arena =
            database->cache->borrows_graphs ? arena_new_child(database->arena) : arena_new();
        lease->graph = graph_new(lease->graph->arena, nullptr);
    }
    lease->graph->weights.store = chunks_get_store(lease->session->chunks);
}

Lease *lease_acquire_empty(Session *session) {
    Lease *lease = create_lease(session);
    attach_graph(lease, nullptr);
    return lease;
}

bool lease_acquire_version(Session *session, const GraphHead *head, int64_t version, Lease **result,
                           Error *error) {
    TRY(pin_graph(session, head, error));
    Lease *lease = *result = create_lease(session);
    Graph *cached = take_cached_graph(session->database->cache, head->id, version);
    attach_graph(lease, cached);
    TRY(cached || rows_load_version(session, head, version, lease->graph, error));
    graph_reserve_ids(lease->graph, head->next_node, head->next_scope);
    lease->id = head->id;
    lease->version = version;
    return true;
}
