// Helpers that update the types that a graph declares, for passes that invalidate them.
#pragma once

#include "analysis/analysis.h"

// Returns a copy of `old` with `rank` writable dims. They keep their sizes if the rank is unchanged.
Type *declared_types_clone(Graph *graph, const Type *old, int rank);
// Returns `old`, which may be nullptr, with all sizes unknown. Ranks and dtypes are kept.
const Type *declared_types_erase_sizes(Graph *graph, const Type *old);
// Sets the declared type of the scope output `port`, which must have a ValueInfo.
void declared_types_set_port(Graph *graph, Input *port, const Type *type);
// Returns whether the sizes that `node` declares are given rather than inferred, as for an input or a
// constant.
bool declared_types_is_node_authoritative(const Node *node);
// Erases the sizes that `node` declares, unless they are authoritative.
void declared_types_clear_node(Graph *graph, Node *node);
// Stores the inferred types as the declared types of the outputs of `scope`.
void declared_types_record_outputs(Analysis *analysis, Scope *scope);
// Fails if the default value of `input` does not match its declared type.
[[nodiscard]] bool declared_types_check_default(const Node *input, Error *error);
