// Validates the parameters of a request against the Param declarations of a pass, and describes those
// declarations as JSON. The registry calls it; a pass reads the validated values through pass.h.
#pragma once

#include "manager/pass.h"

// Validates `requested`, which may be nullptr, and sets `*params` to a new object in `arena`. In that object,
// defaults are filled in, and a single item for a list is wrapped in an array.
[[nodiscard]] bool parameters_validate_request(const Pass *pass, const json_t *requested, Arena *arena,
                                               json_t **params, Error *error);

// Writes the field "params", which describes each parameter of `pass`, into the JSON object that is open.
void parameters_write_descriptions(const Pass *pass, Buffer *out);
