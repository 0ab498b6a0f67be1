// Name resolution for parsers: create each node with its inputs as names (node_set_unresolved_inputs), then
// call scope_resolve_inputs, which creates the edges, and a capture for each use of an outer tensor in a
// body.
#pragma once

#include "ir/constant.h"
#include "ir/edit.h"

// The order keys of the sections of a file, which follow its inputs (key 0) regardless of their order in the
// file.
typedef enum { FILE_SECTION_INITIALIZER = 1, FILE_SECTION_NODE, FILE_SECTION_OUTPUT } FileSection;

typedef struct {
    Name **operands;             // an empty name is an omitted operand
    Name **control_sources;      // names of nodes, or of their outputs, in the same scope
    size_t control_source_count; // the length of `control_sources`
} UnresolvedInputs;

// Gives `node` omitted operands, and keeps `unresolved`, which must remain valid until scope_resolve_inputs.
void node_set_unresolved_inputs(Node *node, const UnresolvedInputs *unresolved, size_t operand_count);
// Resolves the names in a root or function, and in its bodies.
[[nodiscard]] bool scope_resolve_inputs(Scope *scope, Arena *scratch, Error *error);
