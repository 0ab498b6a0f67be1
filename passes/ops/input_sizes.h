// The symbolic sizes of the graph's inputs. An analysis creates one InputSizes, and gets the abstract values
// of the inputs from it.
//
// Exporters give one name to sizes that differ, and runtimes do not check the names. So each axis of each
// input has its own symbol, and symbols that share a name are merged only where a node proves them equal. If
// a name then denotes several symbols, they are numbered, as in batch.1 and batch.2. None keeps the
// unnumbered name, which a runtime would equate with every input that declares it.
#pragma once

#include "ops/analysis_state.h"

// Lists the named sizes of the inputs of `graph`.
InputSizes *input_sizes_new(Graph *graph, Arena *arena);
// Returns whether two of the sizes were declared with one name.
bool input_sizes_has_shared_name(const InputSizes *sizes);
// Returns whether an input declares a size with this name.
bool input_sizes_is_declared_name(const InputSizes *sizes, Bytes name);
// Returns the abstract value of `input`, which is a Data node of the root scope.
AbstractValue input_sizes_get_abstract_value(Analysis *analysis, const Node *input);
// Records that `a` equals `b` in every successful run. Where that equates two input sizes of one name, they
// are one symbol in each later analysis that uses the same InputSizes.
void input_sizes_record_equality(Analysis *analysis, const Expr *a, const Expr *b);
// Records, at the end of the preliminary analysis, which sizes it has proved positive.
void input_sizes_record_bounds(InputSizes *sizes);
