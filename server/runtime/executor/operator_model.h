// Builds a model with one node from a LoadOperator row of a plan: to run it in ONNX Runtime, or to infer the
// shapes of its outputs.
#pragma once

#include "executor/backend.h"

typedef struct {
    const json_t *description; // the row
    const json_t *opsets;      // of the plan
} OperatorSource;

typedef struct {
    Bytes onnx;                // the serialized model
    const char **input_names;  // by input; nullptr if the model is not fed that input
    const char **output_names; // by output; nullptr if it is omitted
} OperatorModel;

// Appends what a model depends on: which ports of `call` are omitted, and the kinds and dtypes of the inputs.
void operator_model_append_key(OperatorSource source, const BackendCall *call, bool has_all_outputs,
                               Buffer *key);
// Fills `model` in call->scratch. Its outputs are those that have a layout in `call`, or all.
[[nodiscard]] bool operator_model_build(OperatorSource source, const BackendCall *call, bool has_all_outputs,
                                        OperatorModel *model);
// Sets the layouts of the outputs of `call` by the shape rules. Returns false unless they prove every size.
[[nodiscard]] bool operator_model_infer_layouts(OperatorSource source, BackendCall *call);
