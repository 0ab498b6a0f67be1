// Enumerates candidate sizes and values for a model's inputs.
#include "compare/input_generator.h"

#include "base/digest.h"

constexpr int SEQUENCE_LENGTH = 3;
constexpr int MAX_VARIED_SIZES = 8;
constexpr int MAX_SMALL_INTEGER = 8;

// Sizes start at `base` and, where they should differ, increase by `step`. Pooling needs multiples of 32.
static const struct {
    int base, step;
} scales[] = {{7, 2}, {64, 32}, {32, 16}, {224, 32}, {512, 64}, {1, 1}};

// The size patterns at each scale. First all sizes differ, which exposes a pass that confuses two of them.
// Then all are equal. Then each size, from the last, is twice the others, as in a mask over past and new
// tokens, or is a batch size.
enum SizePattern { ALL_DIFFERENT, ALL_SAME, FIRST_SINGLE_SIZE_PATTERN };

static size_t count_size_patterns(const InputGenerator *generator) {
    return generator->free_sizes.count < 2
               ? 1
               : FIRST_SINGLE_SIZE_PATTERN + 2 * MIN(generator->free_sizes.count, (size_t)MAX_VARIED_SIZES);
}

// Every scale and pattern is tried with a batch size of 2, and again with 1.
size_t input_generator_count_candidates(const InputGenerator *generator) {
    return generator->free_sizes.count ? 2 * COUNT_OF(scales) * count_size_patterns(generator) : 1;
}

int64_t input_generator_choose_size(const InputGenerator *generator, InputCandidate candidate,
                                    const FreeSize *size) {
    size_t pattern = candidate.priority % count_size_patterns(generator),
           round = candidate.priority / count_size_patterns(generator), scale = round % COUNT_OF(scales),
           size_index = (size_t)(size - generator->free_sizes.items);
    if (generator->has_image && scale < 2) scale = !scale;
    int variation = candidate.is_varied ? candidate.sample % 3 : 0;
    int64_t batch = round < COUNT_OF(scales) ? (int[]){2, 1, 3}[variation] : 1;
    int64_t step = scales[scale].step, base = scales[scale].base + step * (variation == 1);
    if (pattern >= FIRST_SINGLE_SIZE_PATTERN &&
        (count_size_patterns(generator) - 1 - pattern) / 2 == size_index) {
        if (pattern % 2 == 0) return 2 * base;
        return size->is_batch ? base : batch;
    }
    if (size->is_batch) return batch;
    for (const FreeSize *earlier = generator->free_sizes.items; pattern == ALL_DIFFERENT && earlier < size;
         earlier++)
        if (!earlier->is_batch && earlier - generator->free_sizes.items < MAX_VARIED_SIZES) base += step;
    return base;
}

// SplitMix64.
static uint64_t generate_random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// An input's values depend on its name, and not on which other inputs there are.
static uint64_t make_random_state(const InputGenerator *generator, const InputSpec *spec, int sample) {
    Hasher hasher = hasher_new();
    hasher_update(&hasher, (uint64_t[]){generator->seed, (uint64_t)sample}, 2 * sizeof(uint64_t));
    hasher_update(&hasher, spec->name, strlen(spec->name));
    uint64_t state;
    memcpy(&state, hasher_finish(&hasher).bytes, sizeof state);
    return state;
}

static int64_t generate_integer(const InputSpec *spec, InputCandidate candidate, int64_t element_count,
                                uint64_t bits) {
    DType dtype = spec->type.dtype;
    if (spec->compared_constant && element_count == 1 && !(candidate.is_varied && candidate.sample % 2))
        return json_integer_value(spec->compared_constant);
    // A scalar condition alternates between samples, to cover both branches.
    if (dtype == DT_BOOL)
        return element_count == 1 ? !(candidate.is_varied && candidate.sample % 2) : (int64_t)(bits & 1);
    if (candidate.use_safe_range) return spec->index_limit != 1;
    if (spec->index_limit) return (int64_t)(bits % (uint64_t)spec->index_limit);
    return dtype_get_bit_width(dtype) == 8 ? (int64_t)(bits | 1) : 1 + (int64_t)(bits % MAX_SMALL_INTEGER);
}

static Bytes generate_elements(Arena *arena, const InputSpec *spec, InputCandidate candidate,
                               const Type *type, uint64_t *state) {
    DType dtype = type->dtype;
    int64_t element_count = type_count_elements(type),
            row_length = type->rank ? type->dims[type->rank - 1].size : 1;
    Buffer *out = buffer_new(arena);
    char *data = buffer_extend(out, dtype == DT_STRING ? 0 : (size_t)type_count_bytes(type));
    for (int64_t i = 0; i < element_count; i++) {
        uint64_t bits = generate_random_bits(state);
        double unit = (double)(bits >> 11) * 0x1p-53;
        // A fully masked row would make attention NaN.
        bool is_kept = candidate.use_safe_range || i % row_length == 0 || unit < 0.8;
        if (dtype == DT_STRING)
            buffer_append(out, (char[]){(char)('a' + bits % 26), 0}, 2);
        else if (dtype_is_float(dtype))
            element_set_double(dtype, data, i,
                               spec->is_mask              ? is_kept
                               : candidate.use_safe_range ? 0.1 + 0.8 * unit
                                                          : 4 * unit - 2);
        else
            element_set_integer(dtype, data, i,
                                spec->is_mask ? is_kept
                                              : generate_integer(spec, candidate, element_count, bits));
    }
    return buffer_get_bytes(out);
}

static bool choose_input_type(Arena *arena, const InputGenerator *generator, const HashMap *chosen_sizes,
                              const InputSpec *spec, const Type **result, Error *error) {
    const Type *type = &spec->type;
    int64_t sizes[MAX_RANK] = {2, 3};
    if (type->dtype != DT_STRING && !dtype_is_numeric(type->dtype))
        return fail(error, ERROR_UNPROCESSABLE, "cannot generate values of type %s",
                    type->dtype ? dtype_get_name(type->dtype) : "unknown");
    for (int i = 0; i < type->rank; i++) {
        const char *symbol = type->dims[i].symbol;
        const int64_t *size =
            symbol ? hash_map_get(&generator->fixed_sizes, bytes_from_string(symbol)) : &type->dims[i].size;
        sizes[i] = size ? *size : *(const int64_t *)hash_map_get(chosen_sizes, bytes_from_string(symbol));
    }
    *result = type_from_sizes(arena, type->dtype, type->rank < 0 ? 2 : type->rank, sizes);
    return (type_count_elements(*result) >= 0 && type_count_elements(*result) <= INT32_MAX) ||
           fail(error, ERROR_UNPROCESSABLE, "the generated tensor would have over %d elements", INT32_MAX);
}

bool input_generator_generate(Arena *arena, const InputGenerator *generator, InputCandidate candidate,
                              RuntimeValues *inputs, Error *error) {
    HashMap chosen_sizes = hash_map_new(arena);
    EACH (size, generator->free_sizes)
        hash_map_get_or_add(&chosen_sizes, bytes_from_string(size->name))->value =
            CLONE(arena, &(int64_t){input_generator_choose_size(generator, candidate, size)}, 1);
    *inputs = (RuntimeValues){};
    EACH (spec, generator->input_specs) {
        RuntimeValue input = {.name = spec->name, .is_sequence = spec->is_sequence};
        uint64_t state = make_random_state(generator, spec, candidate.sample);
        const Type *type = nullptr;
        TRY(spec->supplied || choose_input_type(arena, generator, &chosen_sizes, spec, &type, error) ||
            fail_with_context(error, "input \"%.200s\"", spec->name));
        for (int i = 0; i < (spec->is_sequence ? SEQUENCE_LENGTH : 1); i++)
            PUSH(arena, input.tensors,
                 spec->supplied
                     ? *spec->supplied
                     : (RuntimeTensor){.type = type,
                                       .data = generate_elements(arena, spec, candidate, type, &state)});
        PUSH(arena, *inputs, input);
    }
    return true;
}
