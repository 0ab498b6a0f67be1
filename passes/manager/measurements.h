// What a pass may know from running the model: the statistics of tensors, the times of nodes, and the nodes
// that the search for "max_error" kept. The server resolves them before the pass starts, and records those
// that the pass read with its version, so that a replay needs no profile and no runtime.
//
// A pass requests them with Pass.get_measurement_needs, and reads them before it edits the node.
#pragma once

#include "manager/pass.h"

constexpr int HISTOGRAM_BIN_COUNT = 2048;

// The bits that Pass.get_measurement_needs returns.
typedef enum {
    MEASURE_RANGES = 1,     // the counts, `min` and `max` of a TensorStatistics
    MEASURE_HISTOGRAMS = 2, // also its histogram
    MEASURE_CHANNELS = 4,   // also its channel moments
    MEASURE_DURATIONS = 8,  // pass_get_duration_us()
    MEASURE_OPTIONAL = 16,  // without a current profile the pass still runs, with what is valid
} MeasurementFlag;

// The moments of each slice of a tensor along one axis.
typedef struct {
    int64_t count;             // the size of the axis; 0 if it does not exist or differs between samples
    const float *means;        // `count` means
    const float *mean_squares; // `count` means of the squares
} ChannelMoments;

// A numeric tensor over all samples of a profile.
typedef struct {
    int64_t element_count;    // the finite elements
    int64_t non_finite_count; // the NaNs and infinities, which no other field includes
    int64_t zero_count;       // the elements that are exactly 0, which the histogram omits
    double min, max;          // 0 if there is no finite element
    // Bin i counts the elements from `histogram_start + i * bin_width` up to the next bin. The range from
    // `min` to `max` spans about half of the bins or more.
    const float *histogram; // HISTOGRAM_BIN_COUNT counts; nullptr unless the tensor is floating-point
    double histogram_start, bin_width;
    ChannelMoments second_axis, last_axis; // the channels of a Conv's and of a MatMul's first operand
} TensorStatistics;

typedef struct {
    uint32_t node, port;         // identify the tensor
    TensorStatistics statistics; // only the parts that the pass needs
    int64_t max_bytes;           // its largest size in any sample
    bool is_used;                // the pass has read it
} TensorMeasurement;

typedef struct {
    uint32_t node;      // its id
    double duration_us; // the time of one run
} NodeMeasurement;

// A node that a pass offers to the search for "max_error".
typedef struct {
    uint32_t node;          // its id
    double cost;            // see pass_should_keep_node()
    double estimated_error; // likewise
} SearchCandidate;

typedef struct Measurements {
    Arena *arena;                    // owns the lists
    VEC(TensorMeasurement) tensors;  // sorted by node and port
    VEC(NodeMeasurement) durations;  // sorted by node
    VEC(uint32_t) kept_nodes;        // sorted
    VEC(SearchCandidate) candidates; // appended by pass_should_keep_node(); not recorded
    VEC(uint32_t) stale_nodes; // sorted: those that changed since the profile; empty with MEASURE_OPTIONAL
    const char *stale_read; // the label of the first of those that the pass asked about, which fails the run
} Measurements;

// Sorts the lists of `measurements`, as the lookups require.
void measurements_sort(Measurements *measurements);
// Returns the entry for output `port` of the node `id`, or nullptr.
TensorMeasurement *measurements_find_tensor(const Measurements *measurements, uint32_t id, uint32_t port);
// Returns the time of the node `id` in microseconds, or a negative number if it is not measured.
double measurements_find_duration_us(const Measurements *measurements, uint32_t id);

// Returns the statistics of `value`, also through captures and the inputs of a partition. Returns nullptr for
// a constant, a tensor that is defined in a branch, a loop or a function or by this pass, and one that is not
// measured.
const TensorStatistics *pass_get_tensor_statistics(const PassRun *run, Value *value);
// Returns the time of `node` in microseconds, or a negative number if it is not measured.
double pass_get_duration_us(const PassRun *run, const Node *node);
// Offers `node`, which the pass is about to convert, to the search for "max_error", and returns whether the
// pass must leave it unconverted instead. `cost` is what that loses, in bytes of weights, and may be 0.
// `estimated_error` is the relative error that converting it adds to its output, or 0 if unknown.
bool pass_should_keep_node(PassRun *run, const Node *node, double cost, double estimated_error);
