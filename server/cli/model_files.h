// Replaces an ONNX file and its data file so that, at every instant, the model refers to its own weights.
#pragma once

#include "base/atomic_file.h"

typedef struct {
    const char *model_path; // where to publish `model`
    const char *data_path;  // where to publish `data`; ends in ".data"
    AtomicFile model;       // refers to the last component of `data_path`; zeroed if it was not received
    AtomicFile data;        // zeroed if the model has no external data
} ModelFiles;

// Publishes both files. After a failure or SIGKILL, `model_path` is the old or the new model, with its data.
[[nodiscard]] bool model_files_publish(ModelFiles *files, Error *error);
