// The greedy rewrite driver, which runs every pass that is a set of local rules. A pass defines Rules and
// calls one of the rewriter_run_* functions. Rules change the graph through the functions here and in
// match.h.
//
// Each iteration visits every scope in topological order and applies the rules to each node. Nodes that a
// rule creates or changes join a worklist, which is drained before the iteration continues, and nodes that
// become dead are erased at once. Iterations repeat until one changes nothing, so running the same rules
// again has no effect.
#pragma once

#include "analysis/analysis.h"
#include "manager/pass.h"

typedef struct Rewriter Rewriter;

// A local rewrite. The driver tries rules in the order in which they are listed.
typedef struct {
    const char *name;  // as in the parameter "skip", the statistics and the edit log
    const OpCode *ops; // the root operators, terminated by OP_Unknown; nullptr for all
    // Optional: operators that the rule creates, or whose attributes, dtypes or ranks it changes. The rule is
    // skipped unless rewriter_can_create_op() holds for all of them.
    const OpCode *created_ops;
    // Either changes the graph and returns true, or changes nothing and returns false.
    bool (*apply)(Rewriter *rewriter, Node *node);
    // Optional: runs in each iteration between the root and the functions. Returns whether it changed the
    // graph.
    bool (*apply_to_graph)(Rewriter *rewriter);
    bool accepts_all_nodes;    // also applies to opaque nodes and to operators without a shape rule
    bool exposes_constants;    // may show a runtime a constant operand; see failing_nodes.h
    bool inlines_constant_ifs; // removes the untaken branch of an If with a constant condition
} Rule;

// A value for Rule.ops.
#define OPS(...) ((const OpCode[]){__VA_ARGS__, OP_Unknown})

struct Rewriter {
    PassRun *run;   // the run of the pass
    Graph *graph;   // run->graph
    Arena *arena;   // cleared before each iteration that analyses the graph
    Arena *scratch; // cleared after each node
    // nullptr unless the rules need shapes. Every node up to the current one has its abstract values.
    Analysis *analysis;
    int64_t saved_bytes; // by how much an export has shrunk since the pass began

    const Rule *rule;               // the rule that is being applied
    bool is_aborted;                // a rule or the visit limit has stopped the driver
    int iteration_count;            // iterations finished so far
    bool needs_iteration;           // another iteration must follow this one
    EffectCache effects;            // the side effects of bodies and functions, per iteration
    HashMap shape_values;           // for shape-arithmetic, per iteration: from elements to a tensor
    HashMap shape_sources;          // likewise: from one element to the vector that holds it
    HashMap function_sizes;         // the memo of splice_count_inlined_nodes(), per iteration
    HashMap expressions;            // the cache of cse and merge-ifs, per iteration
    HashMap parsed_rules;           // the cache of pattern_apply_json_rules()
    Buffer *key;                    // a reusable buffer for hash keys
    Nodes worklist, erase_worklist; // nodes to visit; candidates for erasure
    bool *is_kept;                  // by node id; nullptr if no node is kept
    const bool *is_restricted_op;   // by opcode; nullptr unless the graph has a recorded target
    size_t kept_count;              // the length of `is_kept`
};

// The declaration of the parameter "keep".
#define KEEP_PARAM        \
    {.name = "keep",      \
     .kind = PARAM_NODES, \
     .summary = "Nodes to leave unchanged, including the names of their outputs."}

// Applies `rules`, which ends with nullptr, to a fixed point, without a shape analysis. Reads the parameters
// "keep" and "skip", and reports how often each rule applied. Returns true, for a pass to return.
bool rewriter_run_rules(PassRun *run, const Rule *const *rules);
// As rewriter_run_rules(), but infers shapes in each iteration, and finally stores them as declared types.
bool rewriter_run_rules_with_analysis(PassRun *run, const Rule *const *rules);
// As rewriter_run_rules(), for rules that need shapes and preserve them. Stores no types. Returns false,
// without setting an error, if a rule aborts or the rules do not converge.
[[nodiscard]] bool rewriter_run_to_fixed_point(PassRun *run, const Rule *const *rules);

// Returns a rewriter for a pass that uses the functions below without the driver. Reads the parameter "keep".
Rewriter rewriter_new(PassRun *run);

// The marks, on the root's NetOutput, by which legalize records its target. Each is a list of operator names.
#define ANNOTATION_TARGET_SUPPORTED "target_supported"     // if present, the only ones that may be created
#define ANNOTATION_TARGET_UNSUPPORTED "target_unsupported" // those that the target rejects in some form
// Returns whether the recorded target, if there is one, accepts every form of the operator `code`.
bool rewriter_can_create_op(const Rewriter *rewriter, OpCode code);

// Protects `node` and its enclosing nodes, as the parameter "keep" does. Call it before any node is added.
void rewriter_keep_node(Rewriter *rewriter, const Node *node);
// Returns whether `node` is kept or pinned.
bool rewriter_is_protected(const Rewriter *rewriter, const Node *node);
// Returns whether rules must neither change `node` nor look through it: it is protected, has control edges,
// or takes an attribute from the caller of its function.
bool rewriter_is_opaque(const Rewriter *rewriter, const Node *node);
// Returns whether any output of `node` is used. Control edges do not count.
bool rewrite_has_users(const Node *node);
// Returns whether `old` is the output of an Identity of `value`.
bool rewrite_is_identity_of(const Value *old, const Value *value);
// Adds `node` to the worklist.
void rewriter_enqueue_node(Rewriter *rewriter, Node *node);
// For a rewrite that could prevent a better one: returns false in the first iteration, and requests a second.
bool rewriter_defer_to_second_iteration(Rewriter *rewriter);
// Erases `node` if it is dead, and then the producers that become dead. Returns whether `node` was erased.
bool rewriter_erase_if_dead(Rewriter *rewriter, Node *node);
// As rewriter_erase_if_dead(), and records the erased nodes as origins of `replacement`.
bool rewriter_erase_replaced_if_dead(Rewriter *rewriter, Node *node, Node *replacement);
// Infers the shapes of `node`, which a rule has just created, adds it to the worklist and returns it.
Node *rewriter_notify_inserted(Rewriter *rewriter, Node *node);
// Returns the approximate size of `node` in an ONNX file.
int64_t rewrite_estimate_node_bytes(const Node *node);
// Returns whether `value` can replace every use of `old` directly, including a use as a scope output.
bool rewriter_can_replace_uses(const Rewriter *rewriter, const Value *old, const Value *value);
// Makes an export write `constant` as a Constant node, which an output requires, if the opset allows its
// dtype.
void rewrite_set_constant_node_form(Node *constant);
// Redirects the uses of `old` to `value`, through an Identity if a scope output needs one. Erases nothing.
void rewriter_replace_uses(Rewriter *rewriter, Value *old, Value *value);
// As rewriter_replace_uses(), for scope outputs only. Returns the value that they then use.
Value *rewriter_replace_output_uses(Rewriter *rewriter, Value *old, Value *value);
// Redirects the uses of the first output of `node` to `value`, and erases what becomes dead. Returns true,
// for a rule to return.
bool rewriter_replace_node(Rewriter *rewriter, Node *node, Value *value);
