// Detects misspelled operator names. A pass calls these functions on the operator names in its parameters,
// and selection.c on SQL queries.
#pragma once

#include "base/json_read.h"
#include "ir/graph.h"

// Returns whether Passbook or ONNX Runtime knows an operator `name`, or a node of `graph` has one. If
// `domain` is nullptr, the operator may be in any domain.
bool operator_name_exists(const Graph *graph, const char *domain, const char *name);

// Fails, with a suggestion, if no operator `name` exists and one differs from it only by case or a typo.
// A name in a custom `domain` is always accepted.
[[nodiscard]] bool operator_name_check_spelling(const Graph *graph, const char *domain, const char *name,
                                                Error *error);

// Applies operator_name_check_spelling to each string that the SQL `query` compares with the column `op` by
// "=", "!=",
// "<>" or IN. `params` has the values of its "?" placeholders, and may be nullptr.
[[nodiscard]] bool operator_name_check_query(const Graph *graph, const char *query, const json_t *params,
                                             Error *error);
