// Opcodes, and their mapping to operator names and domains. schema.h describes the operands and attributes.
#pragma once

#include "base/error.h"

#define CONTRIB_DOMAIN "com.microsoft"
#define ML_DOMAIN "ai.onnx.ml"
#define PASSBOOK_DOMAIN "passbook"

// The maximum count of a variadic operand.
constexpr int VARIADIC = 1 << 30;
// The opset of a graph that declares none.
constexpr int DEFAULT_OPSET = 21;
// The range of opsets of the default domain that the passes support.
constexpr int OLDEST_KNOWN_OPSET = 7;
constexpr int NEWEST_KNOWN_OPSET = 27;

typedef enum {
    OP_Unknown,
    OP_Call, // of one of the model's functions
#define OPERATOR(name, ...) OP_##name,
#define CONTRIB(name, ...) MS_##name,
#define ML(name, ...) ML_##name,
#define PASSBOOK(name, ...) PB_##name,
#include "ir/schema/operators.def"
#undef OPERATOR
#undef CONTRIB
#undef ML
#undef PASSBOOK
    OP_COUNT
} OpCode;

typedef struct {
    const char *name, *domain; // both "" for OP_Unknown and OP_Call
} Signature;

// Returns the name and domain of `opcode`.
const Signature *schema_get_signature(OpCode opcode);
// Returns the opcode of an operator, or OP_Unknown. Linear in the number of opcodes.
OpCode opcode_find(const char *domain, const char *name);
// Returns "" for "ai.onnx", the alias of the default domain, and otherwise `domain`.
const char *domain_normalize(const char *domain);
// Compares two domains after normalization.
bool domain_equal(const char *a, const char *b);
