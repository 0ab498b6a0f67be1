// Recognises control-flow nodes. ONNX's If, Loop and Scan have opcodes. Case and While exist only in JSON
// graphs and GraphEngine's files, and are recognised by name.
#pragma once

#include "ir/graph.h"

typedef enum {
    CONTROL_FLOW_NONE,
    CONTROL_FLOW_IF,
    CONTROL_FLOW_CASE,
    CONTROL_FLOW_WHILE,
    CONTROL_FLOW_LOOP,
    CONTROL_FLOW_SCAN,
} ControlFlowKind;

// Returns the kind of `node`, in the default domain or GraphEngine's. Its bodies may be missing or malformed.
ControlFlowKind control_flow_get_kind(const Node *node);
// As control_flow_get_kind, but returns CONTROL_FLOW_NONE unless the node has bodies whose types can be
// inferred, which excludes GraphEngine's domain.
ControlFlowKind control_flow_get_inferable_kind(const Node *node);

// Returns whether a node of this kind runs exactly one of its bodies.
static inline bool control_flow_is_branch(ControlFlowKind kind) {
    return kind == CONTROL_FLOW_IF || kind == CONTROL_FLOW_CASE;
}
