// Resolves the tensor names in the parameters of the pass extract. Sibling bodies may use the same name.
#pragma once

#include "manager/pass.h"

// Appends the tensors that the parameters "inputs" and "outputs" name to `inputs` and `outputs`. A name that
// several bodies use resolves to the outermost tensor whose scope encloses, or is nested in, both the scope
// of parameter "body" and the scope of every uniquely named tensor. Fails if a name is unknown or ambiguous.
[[nodiscard]] bool extract_resolve_names(PassRun *run, Values *inputs, Values *outputs);
