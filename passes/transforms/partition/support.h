// Decides which nodes an accelerator supports, from the parameters of partition or legalize. Call
// support_read_params() once, then support_classify_node() for each node.
#pragma once

#include "analysis/analysis.h"
#include "manager/pass.h"

typedef struct Support Support;

// Parses the parameters "supported", "unsupported", "unsupported_nodes", "dtypes" and "static". Fails if one
// is invalid.
[[nodiscard]] bool support_read_params(PassRun *run, Support **result);

typedef enum {
    SUPPORT_REJECTED,
    SUPPORT_ACCEPTED,
    SUPPORT_UNLISTED, // a call or fused node that no list names: support depends on its contents
} SupportStatus;

// Classifies `node` without inspecting its bodies. Its abstract values must be current.
SupportStatus support_classify_node(const Support *support, const Node *node);
// Returns whether `node` would not be rejected if its int64 tensors were int32.
bool support_accepts_narrowed_node(const Support *support, const Node *node);
// The result of support_describe_rejection() for the parameter "static".
#define SUPPORT_DYNAMIC_SHAPE "it has a dynamic shape"
// Returns why the rejected `node` is rejected, without its name.
const char *support_describe_rejection(const Support *support, const Node *node, Arena *arena);

// Returns whether operand `index` of `node` is a constant that acts as an attribute, such as the shape of a
// Reshape. Conditions on dtypes ignore it.
bool support_is_parameter_operand(const Node *node, uint32_t index);
// Returns whether `node` is a Cast that reads an input of the graph or, unless `is_at_input`, writes an
// output.
bool support_is_interface_cast(const Node *node, bool is_at_input);
