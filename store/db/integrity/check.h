// The integrity check behind `passbook check`: verifies the stored rows, runs and weights against their
// hashes. Pass db_check_integrity a CheckReport that has only `arena` set.
#pragma once

#include "db/db.h"

constexpr int MAX_CHECK_PROBLEMS = 1000;

typedef struct {
    const char *graph;   // nullptr if the problem concerns no single graph
    int64_t version;     // 0 if the problem concerns no single version
    const char *message; // describes the problem
} CheckProblem;

typedef struct {
    Arena *arena;                                  // owns the report's contents
    VEC(CheckProblem) problems;                    // the first MAX_CHECK_PROBLEMS
    VEC(GraphHead) graphs;                         // those that were checked
    int64_t version_count, run_count, chunk_count; // how many were checked
} CheckReport;

// Adds a problem with a printf-style message, unless `report` has MAX_CHECK_PROBLEMS already.
void check_report_add_problem(CheckReport *report, const char *graph, int64_t version, const char *format,
                              ...) PRINTF_LIKE(4);

// Checks one snapshot: of a graph with its runs and weights or, if `graph` is nullptr, of the whole file.
// A cancellation point.
void db_check_integrity(Session *session, const char *graph, CheckReport *report);

// The inputs with which a version can be reproduced.
typedef struct {
    const char *pass, *params, *build; // `params` is JSON; `build` is the release that committed the version
    uint32_t next_node, next_scope;    // the graph's next ids before the pass; 0 unless a pass produced it
    int64_t revision;                  // of that pass
} ReplayRecord;

// Reads the record of `version`. Its strings are allocated in the session's arena.
ReplayRecord db_get_replay_record(Session *session, const GraphHead *head, int64_t version);
