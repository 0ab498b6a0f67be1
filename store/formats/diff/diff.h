// Formats a Delta as JSON or text. For `weights`, see diff_compare_nodes().
#pragma once

#include "formats/diff/differences.h"

// Writes the members "summary", "nodes", "edges" and "scopes" into the open JSON object.
void diff_write_json(Buffer *out, const Delta *delta, Weights *weights, Arena *scratch);
// Writes `differences` as the array member `key` of the open JSON object.
void diff_write_differences(Buffer *out, const char *key, Differences differences);
// Writes a summary, then one entry per changed scope and node.
void diff_write_text(Buffer *out, const Delta *delta, Weights *weights, Arena *scratch);

typedef struct {
    size_t added, removed, changed; // node counts; `changed` includes renamed nodes
} ChangeCounts;

// Counts the nodes of `delta` by the kind of change.
ChangeCounts diff_count_changes(const Delta *delta);
