#include "passes/builtin.h"

#define PASS(name, revision) extern const Pass name;
#include "passes/passes.def"
#undef PASS

static const RegisteredPass entries[] = {
#define PASS(name, revision) {&(name), revision},
#include "passes/passes.def"
#undef PASS
};

const PassRegistry builtin_passes = {.items = entries, .count = COUNT_OF(entries)};
