// Generates a model's inputs: those that the request supplies, and seeded random values for the rest.
//
// A model does not declare which sizes it accepts. After input_generator_init(), call
// input_generator_generate() with candidates of ascending `priority` until the model runs.
#pragma once

#include "base/hash_map.h"
#include "base/json_read.h"
#include "runtime/onnxruntime/runtime.h"

// One size that neither the model nor the request fixes.
typedef struct {
    const char *name; // its symbol, or "input.axis"
    bool is_batch;    // its name or axis suggests a batch size
} FreeSize;

typedef struct {
    const char *name;    // of the graph input
    Type type;           // of the tensor, or of those in the sequence; every axis has a size or a symbol
    bool is_sequence;    // it is a sequence of tensors
    bool is_mask;        // its name suggests a mask, so its values are 0 and 1
    int64_t index_limit; // if it indexes a table: that table's size
    const json_t *compared_constant; // a number that the model compares it with
    const RuntimeTensor *supplied;   // the request's value, or nullptr
} InputSpec;

typedef struct {
    Arena *arena;               // owns the other fields
    VEC(InputSpec) input_specs; // one for each input
    HashMap fixed_sizes;        // sizes by symbol
    VEC(FreeSize) free_sizes;   // in order of first use
    bool has_image;             // an input has free spatial sizes, so a larger scale is tried first
    uint64_t seed;              // of the random values
} InputGenerator;

// `input_specs` is from compare_describe_inputs(). `settings` may have "inputs", "sizes" and "seed".
[[nodiscard]] bool input_generator_init(Arena *arena, const json_t *input_specs, const json_t *settings,
                                        InputGenerator *generator, Error *error);
// Returns whether any input is not supplied by the request.
bool input_generator_has_random_inputs(const InputGenerator *generator);

typedef struct {
    size_t priority;     // from 0, the most promising, up to input_generator_count_candidates
    int sample;          // chooses the random numbers
    bool is_varied;      // varies the first sample's sizes and compared constants
    bool use_safe_range; // floats are positive and integers 1, as logarithms and divisions need
} InputCandidate;

// Returns the number of distinct values of InputCandidate.priority.
size_t input_generator_count_candidates(const InputGenerator *generator);
// Returns the value of `size`, an item of generator->free_sizes, under `candidate`.
int64_t input_generator_choose_size(const InputGenerator *generator, InputCandidate candidate,
                                    const FreeSize *size);
// Sets `*inputs` to the inputs for `candidate`. Fails on an unsupported dtype or an oversized tensor.
[[nodiscard]] bool input_generator_generate(Arena *arena, const InputGenerator *generator,
                                            InputCandidate candidate, RuntimeValues *inputs, Error *error);
