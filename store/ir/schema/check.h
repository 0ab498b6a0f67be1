// Checks one node against its operator's schema. A submitted graph may violate the schema, so these functions
// list the violations and leave the decision to the caller.
#pragma once

#include "ir/schema/schema.h"

typedef struct {
    const Node *node;    // the node that violates the schema
    const char *key;     // equal for violations of the same requirement, also on different nodes
    const char *message; // does not name the node
} Violation;

// A vector for PUSH and EACH.
typedef struct {
    Arena *arena; // holds the items and their strings
    Violation *items;
    size_t count, capacity;
} Violations;

// The key of the violation that two operands of one type variable differ in type.
#define SCHEMA_KEY_EQUAL_TYPES "equal types"

// The part of a value's type that type constraints restrict. Either field may be unknown.
typedef struct {
    Container container;
    DType dtype;
} ElementType;

// Returns the type of `value`.
typedef ElementType ElementTypeGetter(void *context, const Value *value);

// Appends a violation by `node` of the requirement `key`.
void schema_add_violation(Violations *violations, const Node *node, const char *key, const char *format, ...)
    PRINTF_LIKE(4);
// Checks that the opset has the operator, and the node's operand counts and attributes.
void schema_check_structure(const Node *node, Violations *violations);
// Checks the types that `get_type` gives for the node's inputs and outputs.
void schema_check_types(const Node *node, ElementTypeGetter *get_type, void *context, Violations *violations);
