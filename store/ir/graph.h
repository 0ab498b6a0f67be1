// The intermediate representation that every stage shares: scopes of nodes, connected by data and control
// edges.
//
// Inputs (Data), constants (Const) and a scope's outputs (NetOutput) are nodes too. No edge crosses a scope
// boundary: a body that uses an outer tensor has a Data node for it, a capture, which an input of the body's
// owner feeds.
//
// Read these structs directly, but modify them only through edit.h, whose log becomes the stored version.
#pragma once

#include "base/hash_map.h"
#include "base/vec.h"
#include "ir/attr.h"
#include "ir/schema/opcode.h"

constexpr int MAX_NODES = 4000000;
constexpr int MAX_SCOPE_NESTING = 100;
constexpr int CONTROL_PORT = -1;

// Annotations, which users see as "marks", are Passbook's own metadata on a node. Unlike attributes, they are
// not part of an ONNX export. The names are macros so that they concatenate with string literals.
#define ANNOTATION_FORM "form"         // a Const that was a Constant node: the name of that node's attribute
#define ANNOTATION_INPUT "input"       // a Const that IR version 3 lists as an input: its index
#define ANNOTATION_OVERLOAD "overload" // a call: the overload of the function
#define ANNOTATION_PARTITION "partition" // a call that runs entirely on an accelerator
#define ANNOTATION_SCOPE_ID "scope_id"   // a member of a partition: the id of the partition's scope
#define ANNOTATION_COPY_OF "copy_of"     // a Const duplicated for another partition: the original's tensor
#define ANNOTATION_PINNED "pinned"       // the file refers to the node by name, so passes preserve it

typedef struct Graph Graph;
typedef struct Scope Scope;
typedef struct Node Node;
typedef struct Value Value;
typedef struct Input Input;
typedef VEC(Node *) Nodes;
typedef VEC(Value *) Values;
typedef VEC(Scope *) Scopes;

// An interned name. Within a graph, equal names are equal pointers.
typedef struct {
    const char *string;                // zero-terminated
    uint32_t size;                     // in bytes
    uint32_t tensor_count, node_count; // how many tensors and nodes have the name, without captures
    Value *bound;                      // the current binding during name resolution; else nullptr
    // The last node that got the name, and the last whose output got it. Either may be stale.
    Node *last_named_node, *last_producer;
} Name;

// An interned operator.
typedef struct {
    const char *name, *domain; // interned
    OpCode opcode;             // OP_Unknown if it has no schema and is not a function
} Op;

// The type and metadata of a tensor or of an input port.
typedef struct {
    const Type *type;         // nullptr if unknown
    const Attrs *attrs;       // layout, strides, placement
    Bytes passthrough_fields; // see type.h
    bool in_value_info;       // an ONNX export lists the tensor in value_info
} ValueInfo;

// A tensor: one output of a node. An omitted output has an empty name.
struct Value {
    Node *node;         // the producer
    int32_t port;       // the output index, or CONTROL_PORT
    uint32_t use_count; // the length of `uses`
    Input *uses;        // linked by next_use, in unspecified order
    Name *name;         // a capture has the name of the tensor that it captures
    ValueInfo info;     // its type and metadata
    void *pass_data;    // belongs to the running pass
};

// The destination of an edge: one use of a value.
struct Input {
    Value *value;                     // nullptr for an omitted operand; a node's `control` for a control edge
    Node *user;                       // the node that has this input
    Node *capture;                    // the Data node, in a body of `user`, that this input feeds
    const ValueInfo *info;            // may be nullptr; on a NetOutput, the output as it was declared
    Input *next_use, **previous_link; // the links of the use list of `value`
};

struct Node {
    uint32_t id;                      // stable across versions, and never reused
    uint32_t visit_id;                // see graph_allocate_visit_id
    Scope *scope;                     // nullptr once removed
    int64_t order;                    // the order key: with the id, it orders independent nodes
    Name *name;                       // may be empty, and need not be unique
    const Op *op;                     // the operator
    const Attrs *attrs, *annotations; // nullptr if empty
    Bytes passthrough_fields;         // see type.h
    Input *inputs;                    // the operands, then captures and control edges
    uint32_t operand_count, input_count, input_capacity; // of `inputs`
    uint32_t output_count;                               // the length of `outputs`
    uint32_t member_index;                               // the index in `scope->members`
    Value *outputs;                                      // indexed by port
    Value *control;    // the source of its control edges; nullptr until there is one
    Scope *bodies;     // linked by next_body
    Input *outer;      // of a capture: the input that feeds it
    struct Edit *edit; // its entry in the open edit log, or nullptr
    void *pass_data;   // belongs to the running pass
};

// The import of an operator set.
typedef struct {
    const char *domain; // "" or "ai.onnx" for the default domain
    int64_t version;    // the opset of the domain
} Opset;

// The properties of a scope other than its nodes. An absent string is nullptr.
typedef struct {
    const char *name;           // of the graph or function
    const char *attribute_name; // of a body: the owner's attribute that holds it
    int64_t position;           // from 1, among the functions or in a list of graphs; else 0
    const Attrs *attrs;         // nullptr if empty
    Bytes passthrough_fields;   // see type.h

    // Only for the root and functions.
    const char *domain; // of the operator that a function defines
    VEC(Opset) opsets;  // the imports

    // Only for functions.
    const char *overload;         // distinguishes functions with the same name and domain
    VEC(const char *) parameters; // the attributes that have no default
    const Attrs *defaults;        // the attributes that have one

    // Only for the root: the fields of ONNX's ModelProto.
    int64_t ir_version, model_version;
    const char *producer_name, *producer_version;
    Bytes model_passthrough_fields;
} ScopeInfo;

// The root, a body that a node owns, or a function.
struct Scope {
    uint32_t id;                // stable across versions, and never reused
    bool is_removed;            // set by scope_remove
    Graph *graph;               // the graph that contains it
    Node *owner;                // nullptr for the root and functions
    Scope *next_body;           // the next body of `owner`
    const ScopeInfo *info;      // immutable; see scope_set_info
    Node *output;               // its NetOutput
    Nodes members;              // may contain stale entries: use scope_get_nodes
    size_t sorted_member_count; // the length of the prefix of `members` that is sorted by order key
    bool has_stale_members;     // a node was moved or removed since the last scope_get_nodes
    Nodes topological_order;    // the cached topological order; empty if invalid
    bool is_in_order;           // `topological_order` equals `members`
    struct ScopeEdit *edit;     // its entry in the open edit log, or nullptr
    void *pass_data;            // belongs to the running pass
};

struct Graph {
    Arena *arena;                  // owns the graph and all its parts
    Weights weights;               // the storage of its tensor payloads
    Scope *root;                   // the main graph
    Nodes nodes;                   // by id; nullptr where there is none
    Scopes scopes;                 // by id, likewise
    size_t node_count;             // the number of nodes in all scopes
    Name *empty_name;              // the interned ""
    const Op *known_ops[OP_COUNT]; // the cache of graph_get_known_op
    HashMap names, ops, functions; // the interning tables, and the functions by operator and overload
    bool may_have_passbook_ops;    // if false, the graph contains no kernel and no plan
    uint32_t last_visit_id;        // see graph_allocate_visit_id
    struct Log *log;               // nullptr while edits are not recorded
};

// Returns a graph in `arena`, without a root. `store` may be nullptr.
Graph *graph_new(Arena *arena, ChunkStore *store);
// Returns the unique Name for `string`.
Name *graph_intern_name(Graph *graph, Bytes string);
// Returns the Name for `string`, or nullptr if it was never interned.
Name *graph_find_name(const Graph *graph, const char *string);
// Returns a shared copy of a recurring string, such as an attribute's name, with the lifetime of the graph.
const char *graph_intern_string(Graph *graph, Bytes string);
// Returns the unique Op for `domain` and `name`.
const Op *graph_intern_op(Graph *graph, const char *domain, const char *name);
// Returns the Op for `opcode`.
const Op *graph_get_known_op(Graph *graph, OpCode opcode);
// Returns the node `id`, or nullptr.
Node *graph_find_node(const Graph *graph, int64_t id);
// Returns a value that no node's `visit_id` has, for marking the visited nodes of one traversal.
uint32_t graph_allocate_visit_id(Graph *graph);

// Registers `function` under its name, domain and overload, for node_get_callee.
void graph_register_function(Scope *function);
// Returns the function that `node` calls, or nullptr.
Scope *node_get_callee(const Node *node);
// Returns the functions in file order.
Scopes graph_list_functions(const Graph *graph, Arena *arena);

// Returns whether `scope` is neither the root nor a body.
static inline bool scope_is_function(const Scope *scope) {
    return !scope->owner && scope != scope->graph->root;
}

// Returns the root or function that is, or encloses, `scope`.
Scope *scope_get_top_level(const Scope *scope);
// Returns the version of `domain` that applies in `scope`, or 0 if it is not imported.
int64_t scope_get_opset(const Scope *scope, const char *domain);

// Returns the opcode of the node's operator.
static inline OpCode node_get_opcode(const Node *node) {
    return node->op->opcode;
}

// Returns whether `node` is a PartitionedCall that runs on an accelerator.
static inline bool node_is_partition(const Node *node) {
    return node_get_opcode(node) == OP_PartitionedCall && attrs_find(node->annotations, ANNOTATION_PARTITION);
}

// Returns whether `node` is a kernel or a fused graph, whose body ordinary rewrites must not modify (see
// loops/loops.h).
static inline bool node_is_fused(const Node *node) {
    return node_get_opcode(node) == PB_Kernel || node_get_opcode(node) == PB_FusedGraph;
}

// Returns whether `node` only runs its single body, whose inputs and results are the node's operands and
// outputs.
static inline bool node_is_wrapper(const Node *node) {
    return node_get_opcode(node) == OP_PartitionedCall || node_is_fused(node);
}

// Returns whether `node` is a Load, Store or Output of a kernel.
static inline bool node_is_memory_access(const Node *node) {
    return node_get_opcode(node) == PB_Load || node_get_opcode(node) == PB_Store ||
           node_get_opcode(node) == PB_Output;
}

// Returns operand `index`, or nullptr if it is omitted or out of range.
static inline Value *node_get_operand(const Node *node, size_t index) {
    return index < node->operand_count ? node->inputs[index].value : nullptr;
}

// Returns whether `input` is the destination of a control edge.
static inline bool input_is_control(const Input *input) {
    return input->value && input->value->port == CONTROL_PORT;
}

// Returns the index of `input` in its user's `inputs`.
static inline uint32_t input_get_index(const Input *input) {
    return (uint32_t)(input - input->user->inputs);
}

// Iterates over the uses of `value`. The loop body must not disconnect `use`.
#define EACH_USE(use, value) for (Input *use = (value)->uses; use; use = use->next_use)

// Returns the first body of `node` in the attribute `attribute_name`, or nullptr.
Scope *node_find_body(const Node *node, const char *attribute_name);
// Returns whether `node` is neither Data, Const nor NetOutput.
bool node_is_operation(const Node *node);
// Returns whether `node` is the source or destination of a control edge.
bool node_has_control_edges(const Node *node);
// Returns a name for messages: that of the node, else that of its first output, else that of its operator.
const char *node_get_label(const Node *node);
// Follows captures outwards, and returns the first value that is not one.
Value *value_get_origin(Value *value);
// Returns the outer value that a capture or an input of a wrapper's body receives; else nullptr.
Value *value_get_outer(const Value *value);
// Returns the tensor of a dense Const, also through captures; else nullptr. `value` may be nullptr.
const Literal *value_get_literal(Value *value);
// Returns whether `value` is an output of its scope.
bool value_is_output(const Value *value);
// Returns whether `inner` is the scope `outer`, or is nested in it.
bool scope_is_within(const Scope *inner, const Scope *outer);
