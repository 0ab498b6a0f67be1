// Decodes the nodes, inputs and scopes of a JSON graph. Edit steps and rewrite rules use the same syntax.
// Operands are left as names; the caller resolves them (see ir/unresolved_inputs.h).
#pragma once

#include "codec/json/decode.h"

// The keys that graph_decoder_read_scope() reads, for json_check_keys().
#define BODY_KEYS SCOPE_KEYS, "inputs", "nodes", "outputs", "output_node"

typedef struct {
    JsonDecoder json;   // its scratch arena may be cleared between nodes of the root scope
    Arena *link_arena;  // holds the unresolved inputs until the graph is linked
    HashMap node_names; // the (scope, name) pairs seen, to detect duplicates
    int depth;          // nesting depth of the current body
} GraphDecoder;

// Returns a decoder that adds to `graph` and reports failures in `error`.
GraphDecoder graph_decoder_new(Graph *graph, Arena *scratch, Error *error);
// Decodes a port: a tensor name, null, or an object with "name" and value info. `keys` are the allowed keys.
[[nodiscard]] bool graph_decoder_read_port(GraphDecoder *decoder, const json_t *port, const char *const *keys,
                                           Name **name, ValueInfo *info);
// Adds a Data node for `port` to `scope`. `position` is the default of its "index".
[[nodiscard]] bool graph_decoder_read_input(GraphDecoder *decoder, const json_t *port, size_t position,
                                            Scope *scope);
// Adds the node `object` and its bodies to `scope`. `index` identifies an unnamed node in errors.
[[nodiscard]] bool graph_decoder_read_node(GraphDecoder *decoder, const json_t *object, size_t index,
                                           Scope *scope);
// Decodes the info, inputs, nodes and outputs of `scope`. The caller checks for unknown keys.
[[nodiscard]] bool graph_decoder_read_scope(GraphDecoder *decoder, const json_t *object, Scope *scope);
