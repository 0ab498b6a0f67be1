// The abstract domain of the shape analysis: what is proved about a value in every run, namely its dtype, its
// symbolic shape and, for a small tensor, its elements. After an analysis, abstract_value_get() returns the
// result for any Value.
#pragma once

#include "ir/graph.h"
#include "ir/symbolic/sym.h"

typedef struct Analysis Analysis;

// The analysis tracks the elements of tensors with at most this many elements.
constexpr int MAX_TRACKED_ELEMENTS = 64;
// The estimates of a symbolic size: on the first axis of an input, and on any other axis.
constexpr int ESTIMATED_BATCH_SIZE = 1;
constexpr int ESTIMATED_AXIS_SIZE = 128;

typedef struct AbstractValue {
    TypeKind kind;                    // TYPE_OTHER if unknown
    DType dtype;                      // DT_UNDEFINED if unknown
    int rank;                         // -1 if unknown
    const Expr **dims;                // `rank` sizes, none of which is nullptr
    const Literal *literal;           // the constant value, or nullptr
    const Expr **elements;            // of a small integer tensor; an unknown element is nullptr
    const struct AbstractValue *item; // of a sequence or optional; nullptr for an empty sequence
} AbstractValue;

// Returns the result of the current analysis for `value`, which may be nullptr. Never returns nullptr.
const AbstractValue *abstract_value_get(const Value *value);
// Returns the number of elements, or -1 unless the shape is static.
int64_t abstract_value_count_elements(const AbstractValue *tensor);
// Fills `sizes`, whose capacity is MAX_RANK. Returns false unless the shape is static.
[[nodiscard]] bool abstract_value_get_static_sizes(const AbstractValue *tensor, int64_t *sizes);
// Returns whether `a` and `b` provably have the same shape.
bool abstract_value_has_same_shape(const AbstractValue *a, const AbstractValue *b);
// Returns the elements of a small integer or bool tensor, or nullptr if they are not tracked.
const Expr **abstract_value_get_elements(Analysis *analysis, const AbstractValue *tensor);
// Returns `element`, or nullptr if computing it in `dtype` may wrap around.
const Expr *abstract_value_drop_overflow(const Expr *element, DType dtype);
// Returns the data of `tensor->literal`, which must not be nullptr. Data that is not resident is loaded into
// `scratch`.
const void *abstract_value_load_data(Analysis *analysis, const AbstractValue *tensor, Arena *scratch);
// Returns the size in bytes with each symbol at its estimate; negative if the rank or the dtype is unknown.
double abstract_value_estimate_bytes(const AbstractValue *tensor);

// Returns the abstract value of the constant `literal`.
AbstractValue abstract_value_from_literal(Analysis *analysis, const Literal *literal);
// Returns whether `symbol` is nullptr, or a name that exporters use for any unknown size.
bool abstract_value_is_placeholder_symbol(const char *symbol);
// Converts a declared `type`, which may be nullptr. Unless `keep_symbols` is set, each named size becomes a
// new anonymous symbol.
AbstractValue abstract_value_from_type(Analysis *analysis, const Type *type, bool keep_symbols);
// Returns `original` without its literal and elements, and with a new anonymous symbol for each size that
// contains a symbol with an id above `max_symbol_id`.
AbstractValue abstract_value_widen(Analysis *analysis, const AbstractValue *original, uint32_t max_symbol_id);
// Returns an abstract value that describes both `a` and `b`.
AbstractValue abstract_value_join(Analysis *analysis, const AbstractValue *a, const AbstractValue *b);
