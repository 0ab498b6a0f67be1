// Expands operators.def into constant data.
#include "ir/schema/schema.h"

// clang-format off
// The type variables, named as in the operators' specifications.
enum { T = FIRST_TYPE_VARIABLE, I, M, O, QK, S, T1, T2, T3, T8, TA, TB, TIND, TS, TV, TY, TYZ, U, V, TYPE_VARIABLE_END };
static_assert(TYPE_VARIABLE_END <= FIRST_TYPE_VARIABLE + MAX_TYPE_VARIABLES);

// Sets of dtypes.
#define BIT_OF(name) name = 1 << DT_##name
enum {
    BIT_OF(FLOAT16), BIT_OF(FLOAT32), BIT_OF(FLOAT64), BIT_OF(BFLOAT16), BIT_OF(COMPLEX64), BIT_OF(COMPLEX128),
    BIT_OF(INT2), BIT_OF(INT4), BIT_OF(INT8), BIT_OF(INT16), BIT_OF(INT32), BIT_OF(INT64), BIT_OF(BOOL),
    BIT_OF(UINT2), BIT_OF(UINT4), BIT_OF(UINT8), BIT_OF(UINT16), BIT_OF(UINT32), BIT_OF(UINT64), BIT_OF(STRING),
    BIT_OF(FLOAT8E4M3FN), BIT_OF(FLOAT8E4M3FNUZ), BIT_OF(FLOAT8E5M2), BIT_OF(FLOAT8E5M2FNUZ), BIT_OF(FLOAT8E8M0),
    BIT_OF(FLOAT4E2M1),
    FLOATS = FLOAT16 | FLOAT32 | FLOAT64,
    FLOAT8S = FLOAT8E4M3FN | FLOAT8E4M3FNUZ | FLOAT8E5M2 | FLOAT8E5M2FNUZ,
    SIGNED = INT8 | INT16 | INT32 | INT64,
    UNSIGNED = UINT8 | UINT16 | UINT32 | UINT64,
    WIDE_INTEGERS = INT32 | INT64 | UINT32 | UINT64,
    INTEGERS = SIGNED | UNSIGNED,
    NUMBERS = FLOATS | INTEGERS,
    BASIC = NUMBERS | STRING | BOOL | COMPLEX64 | COMPLEX128, // the dtypes of opset 1
    ALL_DTYPES = (1 << DT_COUNT) - 2,
};

enum {
    TENSOR = CONTAINER_TENSOR, SEQUENCE = CONTAINER_SEQUENCE, OPTIONAL_TENSOR = CONTAINER_OPTIONAL_TENSOR,
    OPTIONAL_SEQUENCE = CONTAINER_OPTIONAL_SEQUENCE, MAP = CONTAINER_MAP, MAP_SEQUENCE = CONTAINER_MAP_SEQUENCE,
};

#define LIST(Type, items, count, ...) \
    .items = (const Type[]){__VA_ARGS__}, .count = sizeof((const Type[]){__VA_ARGS__}) / sizeof(Type)
#define INPUTS(...) LIST(OperandSchema, inputs, input_count, __VA_ARGS__)
#define OUTPUTS(...) LIST(OperandSchema, outputs, output_count, __VA_ARGS__)
#define TYPES(...) LIST(TypeConstraint, constraints, constraint_count, __VA_ARGS__)
#define ATTRS(...) LIST(AttrSchema, attrs, attr_count, __VA_ARGS__)

#define VERSION(...) {__VA_ARGS__}
#define REMOVED(opset) {opset, .is_removed = true}
#define RUNTIME_ONLY .is_runtime_only = true
#define OPEN .is_open = true
#define ANY_ATTRS .accepts_any_attrs = true
#define RANDOM .randomness = RANDOM_ALWAYS
#define RANDOM_IN_TRAINING .randomness = RANDOM_IN_TRAINING_MODE

#define ONE(...) {ARITY_ONE, __VA_ARGS__}
#define OPTIONAL(...) {ARITY_OPTIONAL, __VA_ARGS__}
#define VARIADIC(...) {ARITY_VARIADIC, __VA_ARGS__}
#define OPTIONAL_VARIADIC(...) {ARITY_OPTIONAL_VARIADIC, __VA_ARGS__}
#define HETEROGENEOUS .is_heterogeneous = true
#define WAS(attribute) .former_attribute = attribute // NOLINT(bugprone-macro-parentheses): initializes an array

#define SINCE(opset) .since = (opset)
#define AS(set) .containers = (set)

#define FLOAT_ATTR(...) {ATTR_FLOAT, false, __VA_ARGS__}
#define FLOATS_ATTR(...) {ATTR_FLOAT, true, __VA_ARGS__}
#define INT_ATTR(...) {ATTR_INT, false, __VA_ARGS__}
#define INTS_ATTR(...) {ATTR_INT, true, __VA_ARGS__}
#define STRING_ATTR(...) {ATTR_STRING, false, __VA_ARGS__}
#define STRINGS_ATTR(...) {ATTR_STRING, true, __VA_ARGS__}
#define TENSOR_ATTR(...) {ATTR_TENSOR, false, __VA_ARGS__}
#define GRAPH_ATTR(...) {ATTR_GRAPH, false, __VA_ARGS__}
#define SPARSE_ATTR(...) {ATTR_SPARSE, false, __VA_ARGS__}
#define TYPE_ATTR(...) {ATTR_TYPE, false, __VA_ARGS__}
#define REQUIRED .is_required = true
#define INCOMPATIBLE .is_incompatible = true
#define DEFAULT(number) .has_default = true, .default_number = (number)
#define DEFAULT_TEXT(text) .has_default = true, .default_string = text // NOLINT(bugprone-macro-parentheses): as WAS

static const OpVersions versions[OP_COUNT] = {
#define OPERATOR(name, ...) [OP_##name] = {LIST(OpSchema, items, count, __VA_ARGS__)},
#define CONTRIB(name, ...) [MS_##name] = {LIST(OpSchema, items, count, __VA_ARGS__)},
#define ML(name, ...) [ML_##name] = {LIST(OpSchema, items, count, __VA_ARGS__)},
#define PASSBOOK(name, ...) [PB_##name] = {LIST(OpSchema, items, count, __VA_ARGS__)},
#include "ir/schema/operators.def"
};
// clang-format on

OpVersions schema_get_versions(OpCode opcode) {
    return versions[opcode];
}
