#include "db/history/forks.h"

bool forks_add_parent(Connection *connection, int64_t graph, int64_t parent, int64_t parent_version,
                      Error *error) {
    return statement_execute(connection_prepare(
               connection, "INSERT INTO fork_rows SELECT ?1, id, ?3 FROM graph_rows WHERE id = ?2", "iii",
               graph, parent, parent_version)) ||
           fail(error, ERROR_NOT_FOUND,
                "the source graph was deleted while version %lld was being forked; nothing was stored",
                (long long)parent_version);
}

// Restores the rows of a deleted graph to their state at `version`, so that its hashes still verify.
static void truncate_history(Connection *connection, int64_t graph, int64_t version) {
    static const char *const statements[] = {"DELETE FROM node_rows WHERE graph = ?1 AND born > ?2",
                                             "DELETE FROM edge_rows WHERE graph = ?1 AND born > ?2",
                                             "DELETE FROM tensor_rows WHERE graph = ?1 AND born > ?2",
                                             "DELETE FROM scope_rows WHERE graph = ?1 AND born > ?2",
                                             "DELETE FROM change_rows WHERE graph = ?1 AND version > ?2",
                                             "DELETE FROM origin_rows WHERE graph = ?1 AND version > ?2",
                                             "DELETE FROM version_rows WHERE graph = ?1 AND version > ?2",
                                             ("UPDATE node_rows SET died = " OPEN_VALID_TO
                                              " WHERE graph = ?1 AND died > ?2 AND died < " OPEN_VALID_TO),
                                             ("UPDATE scope_rows SET died = " OPEN_VALID_TO
                                              " WHERE graph = ?1 AND died > ?2 AND died < " OPEN_VALID_TO),
                                             "UPDATE deleted_graph_rows SET head = ?2 WHERE id = ?1"};
    for (size_t i = 0; i < COUNT_OF(statements); i++)
        statement_execute(connection_prepare(connection, statements[i], "ii", graph, version));
}

// Deletes the versions of `graph` that no fork inherits, if it is a deleted graph. Returns its parent if that
// lost a fork, else 0.
static int64_t prune_deleted_graph(Connection *connection, int64_t graph) {
    int64_t head = statement_fetch_integer(
        connection_prepare(connection, "SELECT head FROM deleted_graph_rows WHERE id = ?", "i", graph));
    if (!head) return 0;
    int64_t last_forked_version = statement_fetch_integer(connection_prepare(
        connection, "SELECT max(parent_version) FROM fork_rows WHERE parent = ?", "i", graph));
    if (last_forked_version < head) truncate_history(connection, graph, last_forked_version);
    if (last_forked_version) return 0;
    statement_execute(
        connection_prepare(connection, "DELETE FROM deleted_graph_rows WHERE id = ?", "i", graph));
    int64_t parent = statement_fetch_integer(
        connection_prepare(connection, "SELECT parent FROM fork_rows WHERE graph = ?", "i", graph));
    statement_execute(connection_prepare(connection, "DELETE FROM fork_rows WHERE graph = ?", "i", graph));
    return parent;
}

void forks_delete_graph(Connection *connection, int64_t graph, int64_t run_id) {
    statement_execute(connection_prepare(
        connection, "INSERT INTO deleted_graph_rows SELECT id, name, head, ?2 FROM graph_rows WHERE id = ?1",
        "ii", graph, run_id));
    statement_execute(connection_prepare(connection, "DELETE FROM graph_rows WHERE id = ?", "i", graph));
    statement_execute(connection_prepare(connection, "DELETE FROM weight_rows WHERE graph = ?", "i", graph));
    while (graph) graph = prune_deleted_graph(connection, graph);
}
