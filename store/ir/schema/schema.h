// The operator schema: for each operator and opset, its inputs, outputs, type constraints, attributes and
// effect. Look up an OpSchema with schema_find or schema_find_for_node. operators.def has the data. Names are
// arrays, not pointers, so that loading the program needs few relocations.
#pragma once

#include "ir/graph.h"

typedef enum : uint8_t { ARITY_ONE, ARITY_OPTIONAL, ARITY_VARIADIC, ARITY_OPTIONAL_VARIADIC } Arity;

// The kind of container of a value's elements. The constants are bits of a set.
typedef enum : uint8_t {
    CONTAINER_UNKNOWN,
    CONTAINER_TENSOR = 1,
    CONTAINER_SEQUENCE = 2,
    CONTAINER_OPTIONAL_TENSOR = 4,
    CONTAINER_OPTIONAL_SEQUENCE = 8,
    CONTAINER_MAP = 16, // the dtype of a map is that of its keys
    CONTAINER_MAP_SEQUENCE = 32,
} Container;

// Values of OperandSchema.type from this one on are type variables.
constexpr uint8_t FIRST_TYPE_VARIABLE = 64;
constexpr int MAX_TYPE_VARIABLES = 20;

// An input or an output. Only the last one may be variadic.
typedef struct {
    Arity arity;              // how many values it takes
    char name[30];            // as in the specification
    uint8_t type;             // the DType of a tensor, a type variable, or DT_UNDEFINED for any type
    bool is_heterogeneous;    // variadic: its values may bind the type variable differently
    char former_attribute[8]; // the attribute of an older opset that this input replaced, or ""
} OperandSchema;

// Allows a type variable to take some types. The constraints on one variable add up.
typedef struct {
    uint8_t variable;   // FIRST_TYPE_VARIABLE or above
    uint32_t dtypes;    // the set of the bits 1 << DType
    uint8_t since;      // the first opset in which the constraint applies
    uint8_t containers; // a set of Container bits; 0 means CONTAINER_TENSOR
} TypeConstraint;

// The declaration of an attribute. `kind`, `is_list` and `name` are as in Attr.
typedef struct {
    AttrKind kind;
    bool is_list;
    char name[32];
    bool is_required;        // a node without it violates the schema
    bool has_default;        // `default_number` or `default_string` is valid
    bool is_incompatible;    // the opsets that lack the attribute do not behave as its default does
    double default_number;   // of a list without `default_string`: the default of each item
    char default_string[20]; // a string, or the items of a list separated by spaces
} AttrSchema;

typedef enum : uint8_t { RANDOM_NEVER, RANDOM_ALWAYS, RANDOM_IN_TRAINING_MODE } Randomness;

// One version of an operator.
typedef struct {
    uint8_t since;          // its first opset
    bool is_removed;        // the operator does not exist from `since` on
    bool is_runtime_only;   // ONNX Runtime accepts it in opsets in which ONNX does not define it
    bool is_open;           // the definition may grow within an opset, by operands, attributes and dtypes
    bool accepts_any_attrs; // attributes that are not listed are ignored
    Randomness randomness;  // the only effect that a known operator has, apart from those of its bodies
    uint8_t input_count, output_count, constraint_count, attr_count; // the lengths of the arrays below
    const OperandSchema *inputs, *outputs;
    const TypeConstraint *constraints;
    const AttrSchema *attrs;
} OpSchema;

// The versions of an operator, oldest first. OP_Unknown and OP_Call have none.
typedef struct {
    const OpSchema *items;
    size_t count;
} OpVersions;

// Returns all versions of `opcode`.
OpVersions schema_get_versions(OpCode opcode);
// The version that applies at `opset` of the operator's domain, or nullptr if that opset lacks the operator.
const OpSchema *schema_find(OpCode opcode, int64_t opset);
// The opset that `scope` imports for the operator's domain. It is 0 if there is no import, or if the opset is
// newer than the schema, which then says nothing about the operator.
int64_t schema_get_opset(const Scope *scope, OpCode opcode);
// The version that applies to `node`, or nullptr.
const OpSchema *schema_find_for_node(const Node *node);
// The first opset in which the operator's specification defines it. `opcode` must have a version.
int schema_get_first_opset(OpCode opcode);

// The description of input or output `index`; nullptr if the operator has no such operand.
const OperandSchema *schema_get_input(const OpSchema *schema, size_t index);
const OperandSchema *schema_get_output(const OpSchema *schema, size_t index);
// The index of the input that replaced the attribute `name` of an older opset, or -1.
int schema_find_replacing_input(const OpSchema *schema, const char *name);
// Whether the operand may be a `container` of `dtype` at `opset`. An unknown container or dtype is allowed.
bool schema_allows_type(const OpSchema *schema, const OperandSchema *operand, int64_t opset,
                        Container container, DType dtype);

// Operand counts. A maximum is VARIADIC for a variadic operand.
typedef struct {
    unsigned required_inputs; // the number of leading inputs that cannot be omitted
    unsigned max_inputs, max_outputs;
} OperandLimits;

// Returns the operand counts that one version allows.
OperandLimits schema_get_limits(const OpSchema *schema);
// The limits that cover every version of the operator.
OperandLimits schema_get_widest_limits(OpCode opcode);

// nullptr if `schema` is nullptr or has no attribute `name`.
const AttrSchema *schema_find_attr(const OpSchema *schema, const char *name);
// The kind of the attribute `name` in the newest version that has it, or ATTR_UNDEFINED.
AttrKind schema_get_attr_kind(OpCode opcode, const char *name);
// The description of the attribute `name` if it has a default, else nullptr. An attribute that only a later
// opset has counts if `opset` behaves as its default does.
const AttrSchema *schema_find_default(OpCode opcode, int64_t opset, const char *name);
// As schema_find_default, for the operator and opset of `node`.
const AttrSchema *schema_find_node_default(const Node *node, const char *name);
// The value that `node` has for an absent attribute `name`. Its kind is ATTR_UNDEFINED if there is no
// default, or if the default is a list whose length depends on the operands.
Attr schema_get_default(Arena *arena, const Node *node, const char *name);
// Whether `attr` has the value that `node` would have for it by default.
bool schema_is_default(Arena *scratch, const Node *node, const Attr *attr);

// The value of the attribute `name` in `attrs`, else the operator's default at `opset`, else 0 or "".
int64_t schema_get_int(OpCode opcode, int64_t opset, const Attrs *attrs, const char *name);
double schema_get_float(OpCode opcode, int64_t opset, const Attrs *attrs, const char *name);
const char *schema_get_string(OpCode opcode, int64_t opset, const Attrs *attrs, const char *name);
