// Formats API responses as text for a terminal. A subcommand passes one of these formatters to the functions
// of requests.h. Control characters in user-supplied strings are escaped.
#pragma once

#include "base/json_read.h"

// Appends `response` to `out`. `arena` is for temporary allocations.
typedef void ResponseFormatter(Buffer *out, const json_t *response, Arena *arena);

// Formats any object, with each field on its own line.
void format_fields(Buffer *out, const json_t *response, Arena *arena);
// Formats the version that a request added to each graph.
void format_commit(Buffer *out, const json_t *response, Arena *arena);
// Formats the stats and remarks of each pass of a run, and the totals before and after the run.
void format_report(Buffer *out, const json_t *response, Arena *arena);
// Formats a page of graphs as a table.
void format_graphs(Buffer *out, const json_t *response, Arena *arena);
// Formats a page of versions as a table.
void format_history(Buffer *out, const json_t *response, Arena *arena);
// Formats a page of runs as a table.
void format_runs(Buffer *out, const json_t *response, Arena *arena);
// Formats the passes with their parameters.
void format_passes(Buffer *out, const json_t *response, Arena *arena);
// Formats the result of an SQL query as a table.
void format_rows(Buffer *out, const json_t *response, Arena *arena);
