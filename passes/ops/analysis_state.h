// The state of a shape analysis, which operator rules reach through OpContext.analysis. analysis/analysis.h
// creates and drives it.
#pragma once

#include "ops/abstract_value.h"

// A node that fails whenever it runs, because the sizes of its operands are incompatible.
typedef struct {
    const Node *node;    // nullptr if there is no mismatch
    const char *message; // names the sizes, but not the node
} SizeMismatch;

// An entry of the stack of calls whose functions are being analysed.
typedef struct ActiveCall {
    const Scope *function;           // the callee
    const struct ActiveCall *caller; // nullptr for the outermost call
    bool is_unconditional;           // op_is_unconditional() of the call node
} ActiveCall;

typedef struct InputSizes InputSizes;
struct OpContext;

struct Analysis {
    Graph *graph;                  // the graph that is analysed
    Arena *arena;                  // owns the analysis and its abstract values
    Symbols *symbols;              // owns the size expressions
    Weights computed_weights;      // owns the literals that the analysis computes
    Arena *scratch;                // cleared after each node
    Buffer *text_buffer;           // reused for printing expressions and messages
    const Attrs *call_attrs;       // inside a function: the call's attributes merged with the defaults
    const ActiveCall *calls;       // the innermost active call, or nullptr
    int depth;                     // the nesting depth of bodies and calls
    int64_t step_budget;           // decremented per node; bounds the work on nested loops and calls
    struct LoopContext *loops;     // parses kernels; created for the first kernel
    const Node *mismatched_kernel; // the first kernel whose buffers provably lack their declared types
    const Node *unproven_kernel;   // the first kernel whose buffers are not proved to have them
    bool assume_equal_symbols;     // input sizes that share a symbol are equal without a proof
    InputSizes *input_sizes;       // see input_sizes.h
    bool is_proving;               // this is the preliminary analysis: see analysis_begin()
    SizeMismatch mismatch;         // the first mismatch among the nodes that always run
    // The first mismatch in a branch, a loop body, or a function that is analysed without a call.
    SizeMismatch conditional_mismatch;
    int64_t mismatch_count; // of both kinds
    // If set, is called after each operation is inferred, and so after the nodes of its bodies and callee.
    void (*observe_node)(const struct OpContext *context);
    void *observer_context; // for `observe_node`
    // The driver in passes/analysis, through which a rule infers the nodes of a body or a function.
    void (*infer_node)(Analysis *analysis, Node *node);
    void (*infer_scope)(Analysis *analysis, Scope *scope);
};

// Discards the abstract values of the inputs of `scope`.
void analysis_clear_inputs(Analysis *analysis, Scope *scope);

// Fails, naming `kernel`, unless it is nullptr. Pass the `mismatched_kernel` or `unproven_kernel` of an
// analysis.
[[nodiscard]] bool analysis_check_kernel_types(const Node *kernel, Error *error);

// Fails, naming the node and the sizes, if `analysis` has found a `mismatch`.
[[nodiscard]] bool analysis_check_sizes(const Analysis *analysis, Error *error);
