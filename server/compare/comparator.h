// Differential testing: compares versions with one reference, on inputs that are chosen once. Call
// comparator_open(), then comparator_compare_model() for each version. The models run in a worker process.
#pragma once

#include "base/child_process.h"
#include "compare/test_model.h"

// The request fields that compare_parse_settings() reads.
#define COMPARE_INPUT_KEYS "inputs", "sizes", "seed", "samples"
#define COMPARE_LIMIT_KEYS "timeout_ms", "memory_mb"
#define COMPARE_SETTING_KEYS COMPARE_INPUT_KEYS, COMPARE_LIMIT_KEYS, "tolerance", "max_error", "layers"

constexpr int MAX_COMPARE_TIMEOUT_MS = 3600000;
// The largest .npz file, and the largest size of its arrays as JSON, in bytes.
constexpr int MAX_STORED_INPUT_BYTES = 256 << 20;

// The inputs of a profile.
typedef struct StoredInputs StoredInputs;
struct StoredInputs {
    size_t count; // at least 1
    // Reads one of them, for compare_parse_stored_inputs(), into `arena`.
    bool (*read)(const StoredInputs *self, size_t index, Arena *arena, Bytes *inputs, Error *error);
};

typedef struct {
    const json_t *request;         // the request's object, for "inputs", "sizes" and "seed"; may be nullptr
    int64_t sample_count;          // the number of input sets
    int64_t timeout_ms, memory_mb; // the worker's limits for each request
    double tolerance;              // negative for the default of each dtype
    double max_error;    // if positive, the relative L2 error decides the verdict instead of `tolerance`
    bool reports_layers; // the result lists the error of each tensor
    const StoredInputs *stored_inputs; // if not nullptr, replaces the inputs that `request` describes
} CompareSettings;

// Validates the COMPARE_SETTING_KEYS of `object`, which may be nullptr, and fills in the defaults.
[[nodiscard]] bool compare_parse_settings(const json_t *object, CompareSettings *settings, Error *error);

// Converts an .npz archive, or the JSON text of an object with COMPARE_INPUT_KEYS, to such an object.
[[nodiscard]] bool compare_parse_stored_inputs(Arena *arena, Bytes inputs, json_t **settings, Error *error);

typedef enum {
    COMPARISON_EQUAL,
    COMPARISON_DIFFERENT,
    COMPARISON_UNRUNNABLE,
    COMPARISON_INCONCLUSIVE
} ComparisonKind;

typedef struct {
    ComparisonKind kind;
    const char *reason;       // nullptr if the versions are equal
    json_t *interface;        // descriptions of changed inputs and outputs; may be nullptr
    json_t *outputs;          // the distance of each output; may be nullptr
    json_t *divergence;       // set by comparator_locate_divergence(); may be nullptr
    int64_t sample;           // the index of the sample on which an output differs; negative if none does
    double relative_l2_error; // the largest of any output in any sample
    int64_t worst_sample;     // the index of that sample
    json_t *layers; // the distance of each tensor that both versions have; set by comparator_measure_layers()
    // The largest relative L2 error among the outputs of each node of the earlier version, by id; NaN if
    // unknown.
    const double *layer_errors;
} ComparisonResult;

typedef struct {
    Arena *arena; // owns the worker and the results
    CompareSettings settings;
    TestModel reference;        // the version that the others are compared with
    json_t *input_specs;        // from compare_describe_inputs(), for `settings.request`
    json_t *outputs;            // the names of the reference's outputs
    json_t *samples;            // the free sizes of each sample
    const char *failure_reason; // why the reference cannot be run; else nullptr
    bool is_deterministic;      // the reference has been seen to repeat its outputs
    ChildProcess child;         // the worker
    int64_t model_run_count;    // how many models the worker has been sent
} Comparator;

// Returns a comparator whose worker has not started. Waits if too many are open. It is closed with `arena`.
Comparator *comparator_new(Arena *arena, CompareSettings settings, TestModel reference);
// Runs `reference` on inputs that `last` accepts too. Waits if too many comparators are open. The worker ends
// with `arena`.
[[nodiscard]] bool comparator_open(Arena *arena, CompareSettings settings, TestModel reference,
                                   const TestModel *last, Comparator **result, Error *error);
// Compares `test_model` with the reference. Fails only on an invalid request or a system error. `scratch`
// holds what `comparison` does not refer to.
[[nodiscard]] bool comparator_compare_model(Comparator *comparator, const TestModel *test_model,
                                            Arena *scratch, ComparisonResult *comparison, Error *error);
// If the outputs of `later` differ, sets comparison->divergence to the first tensor that differs from
// `earlier`, if that can be found. With the setting "layers", also measures the layers.
[[nodiscard]] bool comparator_locate_divergence(Comparator *comparator, const TestModel *earlier,
                                                const TestModel *later, ComparisonResult *comparison,
                                                Error *error);
// Runs both versions on one sample with every shared tensor as an output, and sets `layers`, `layer_errors`
// and, if the outputs differ, `divergence`. Leaves them unset if the tensors do not fit in memory.
[[nodiscard]] bool comparator_measure_layers(Comparator *comparator, const TestModel *earlier,
                                             const TestModel *later, ComparisonResult *comparison,
                                             Error *error);
// Writes the fields of `comparison` into the JSON object that is open in `out`.
void comparator_write_result(const Comparator *comparator, const ComparisonResult *comparison, Buffer *out);

// Returns a request for `task` on the reference's inputs that `settings`, which has COMPARE_INPUT_KEYS,
// describes.
json_t *comparator_make_input_request(const Comparator *comparator, const char *task, const json_t *settings,
                                      Arena *scratch);
// Adds the limits and "feeds" to `request` (see worker.h), and sends it with `test_model`. The tensors named
// in `probes`, which may be nullptr, become additional outputs.
[[nodiscard]] bool comparator_send_request(Comparator *comparator, const TestModel *test_model,
                                           json_t *request, const json_t *probes, Arena *scratch,
                                           json_t **response, Error *error);
// Returns "relative_l2_error" of an item of the worker's "outputs", or NaN if it has none.
double compare_get_relative_l2_error(const json_t *output);
// Returns why `response` says that `test_model` cannot be run, or nullptr.
const char *comparator_get_failure_reason(const Comparator *comparator, const TestModel *test_model,
                                          const json_t *response);
// Starts the worker and computes the reference's outputs, unless the worker is running.
[[nodiscard]] bool comparator_start_worker(Comparator *comparator, Error *error);
