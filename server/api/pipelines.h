// Reads the passes that a request is to run: a list, or a stored pipeline. Call handler_expand_pipeline, and
// then handler_read_steps.
#pragma once

#include "api/handler.h"
#include "manager/registry.h"

typedef VEC(PassStep) PassSteps;

// Parses "passes" in `body`, and appends them to `steps`.
[[nodiscard]] bool handler_read_steps(HandlerContext *handler, const json_t *body, PassSteps *steps);
// If `body` has "pipeline", sets its "passes" to those of that pipeline, and replaces the name by an object
// with the name, version and hash. The audit record stores the modified `body`.
[[nodiscard]] bool handler_expand_pipeline(HandlerContext *handler, json_t *body);
