// Read-only queries of graphs, versions, runs and nodes. The listing_write_ functions write fields into the
// JSON object that is open in `out`.
#pragma once

#include "db/db.h"

// One page of a list. If more items follow, the list is followed by "next", the `after` of the next page.
typedef struct {
    const char *after; // the key of the last item of the previous page; nullptr for the first page
    int64_t limit;     // the maximum number of items
} Page;

struct sqlite3_stmt;
// Writes up to `limit` of `rows` as an array of objects under `key`. The first column is the pagination key.
void listing_write_page(Session *session, const char *key, struct sqlite3_stmt *rows, int64_t limit,
                        Buffer *out);
// Writes the first row's fields, and returns whether there is one.
bool listing_write_row(Buffer *out, struct sqlite3_stmt *row);

// Writes "graphs", ordered by name.
void listing_write_graphs(Session *session, Page page, Buffer *out);
// Writes "versions", oldest first.
void listing_write_versions(Session *session, const GraphHead *head, Page page, Buffer *out);
// Writes "runs", newest first: those of `graph`, or all if it is nullptr.
void listing_write_runs(Session *session, const char *graph, Page page, Buffer *out);
// Writes the fields of run `id`, and returns whether it exists.
bool listing_write_run(Session *session, int64_t id, Buffer *out);
// Writes the fields of `version`, and returns whether it exists.
bool listing_write_version(Session *session, const GraphHead *head, int64_t version, Buffer *out);
// Writes the consumers ("readers"), "origins", successors ("heirs") and "sources" of node `id`.
void listing_write_node_relations(Session *session, const GraphHead *head, int64_t version, int64_t id,
                                  Buffer *out);
// Returns the last version up to `version` that contains node `id`, or 0 if there is none.
int64_t db_find_last_version_with_node(Session *session, const GraphHead *head, int64_t version, int64_t id);

// One change of a node, in this graph or in one that it was forked from.
typedef struct {
    int64_t version; // that made the change
    bool is_edit;    // neither an addition nor a removal
    Bytes json;      // the entry as a JSON object
    GraphHead owner; // the graph that has the version, for db_read_node; it may be deleted
} BlameEntry;
typedef VEC(BlameEntry) BlameEntries;

// Returns the changes of node `id`, oldest first.
BlameEntries db_get_blame(Session *session, const GraphHead *head, int64_t id);

typedef VEC(int64_t) NodeIds;
// Returns the nodes that most recently had `name`, up to `version`. If there are none, returns those with an
// output of that name.
NodeIds db_find_nodes_by_name(Session *session, const GraphHead *head, int64_t version, const char *name);
