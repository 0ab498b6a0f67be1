// The shape analysis: infers each tensor's dtype and symbolic shape, and the elements of small tensors. Call
// analysis_begin(), then analysis_infer_scope() on the root, and read the results with abstract_value_get().
// They are stored in Value.pass_data until the next analysis begins.
//
// Of the declared types, the analysis trusts only those of the graph's inputs, since exporters leave stale
// shapes behind. Only for an operator without a shape rule does it use the declared static sizes. Input sizes
// that share a name are equal only where a node proves it: see ops/input_sizes.h.
#pragma once

#include "analysis/effects.h"
#include "ops/analysis_state.h"

// Discards the results of any earlier analysis of `graph`, and returns a new analysis in `arena`. If input
// sizes share a name, a preliminary analysis first proves which of them are equal.
Analysis *analysis_begin(Graph *graph, Arena *arena);
// As analysis_begin(), but omits the preliminary analysis, which doubles the time.
Analysis *analysis_begin_without_proofs(Graph *graph, Arena *arena);
// Infers the outputs and the bodies of `node`, whose inputs must have been inferred. It is a cancellation
// point.
void analysis_infer_node(Analysis *analysis, Node *node);
// Infers every node of `scope`. Unless it is the root, the abstract values of its inputs must be set.
void analysis_infer_scope(Analysis *analysis, Scope *scope);
// Discards the abstract values in `scope` and its bodies, so that a function can be analysed without a call.
void analysis_clear_scope(Analysis *analysis, Scope *scope);

// Converts `inferred` to a type in the graph's arena. `declared`, which may be nullptr, supplies the parts
// that are unknown.
const Type *abstract_value_to_type(Analysis *analysis, const AbstractValue *inferred, const Type *declared);
// Stores the inferred types on the tensors outside functions and kernels. With `in_value_info`, an export
// also lists them in value_info.
void analysis_record_types(Analysis *analysis, bool in_value_info);
// Infers a type for each output of the graph that was submitted without one, since ONNX requires it.
void analysis_infer_missing_output_types(Graph *graph, Arena *scratch);
