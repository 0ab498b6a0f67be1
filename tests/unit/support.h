// Shared by the unit tests. Register each test with TEST, which passes it a new arena as its state.
#pragma once

#include "../support/local_api.h"
#include "formats/import.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

// cmocka has a `fail` of its own.
#undef fail
#include <cmocka.h>

static inline int create_test_arena(void **state) {
    *state = arena_new();
    return 0;
}

static inline int free_test_arena(void **state) {
    arena_free(*state);
    return 0;
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, create_test_arena, free_test_arena)

// Imports a JSON graph that is written with single quotes. Fails the test on an error.
static inline Graph *graph_from_json(Arena *arena, const char *quoted) {
    Graph *graph = graph_new(arena, nullptr);
    Error error = {};
    (void)import_graph(graph,
                       (ImportOptions){stream_from_bytes(arena, json_from_single_quoted(arena, quoted))},
                       arena, &error);
    assert_string_equal(error.message, "");
    return graph;
}

// Returns the first node called `name`, which must exist.
static inline Node *find_node_by_name(const Graph *graph, const char *name) {
    EACH (node, graph->nodes)
        if (*node && string_equal((*node)->name->string, name)) return *node;
    abort();
}
