#include "ir/schema/opcode.h"

#include "base/bytes.h"

static const Signature signatures[OP_COUNT] = {
    [OP_Unknown] = {"", ""},
    [OP_Call] = {"", ""},
#define OPERATOR(name, ...) [OP_##name] = {#name, ""},
#define CONTRIB(name, ...) [MS_##name] = {#name, CONTRIB_DOMAIN},
#define ML(name, ...) [ML_##name] = {#name, ML_DOMAIN},
#define PASSBOOK(name, ...) [PB_##name] = {#name, PASSBOOK_DOMAIN},
#include "ir/schema/operators.def"
};

const Signature *schema_get_signature(OpCode opcode) {
    return &signatures[opcode];
}

const char *domain_normalize(const char *domain) {
    return string_equal(domain, "ai.onnx") ? "" : domain;
}

bool domain_equal(const char *a, const char *b) {
    // The first test is a fast path, which nearly every node of every analysis takes.
    return (!*a && !*b) || string_equal(domain_normalize(a), domain_normalize(b));
}

OpCode opcode_find(const char *domain, const char *name) {
    domain = domain_normalize(domain);
    for (OpCode opcode = OP_Data; opcode < OP_COUNT; opcode++)
        if (string_equal(signatures[opcode].name, name) && string_equal(signatures[opcode].domain, domain))
            return opcode;
    return OP_Unknown;
}
