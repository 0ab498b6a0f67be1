// The passes that a request may name. registry_parse_step() converts one entry of a request into a PassStep,
// which runner.h runs.
#pragma once

#include "manager/pass.h"

typedef struct {
    const Pass *pass; // the descriptor
    int revision;     // see passes.def
} RegisteredPass;

// passes/builtin.h has the registry of Passbook's passes.
typedef struct {
    const RegisteredPass *items; // in the order in which they are listed to users
    size_t count;                // of `items`
} PassRegistry;

// One invocation of a pass.
typedef struct {
    const Pass *pass;                  // the descriptor
    json_t *params;                    // validated, with defaults filled in
    struct Measurements *measurements; // see manager/measurements.h; may be nullptr
} PassStep;

// Parses and validates `request`, which is "name" or {"name": …, "params": {…}}.
[[nodiscard]] bool registry_parse_step(const PassRegistry *registry, Arena *arena, const json_t *request,
                                       PassStep *step, Error *error);
// Returns the revision that passes.def declares for the pass, or 0 if no pass is named `pass_name`.
int registry_get_revision(const PassRegistry *registry, const char *pass_name);
// Returns Pass.is_exact, or false if no pass is named `pass_name`.
bool registry_is_exact_pass(const PassRegistry *registry, const char *pass_name);
// Writes the field "passes", with the parameters of each pass, into the JSON object that is open.
void registry_write_descriptions(const PassRegistry *registry, Buffer *out);
// Appends the name of each pass to `out`, followed by a space.
void registry_list_names(const PassRegistry *registry, Buffer *out);
