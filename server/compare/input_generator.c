// Reads the constraints that the models and the request put on the inputs.
#include "compare/input_generator.h"

#include "base/suggest.h"
#include "codec/json/decode.h"
#include "codec/protobuf/wire_read.h"

#include <inttypes.h>

// Converts nested arrays, as from NumPy's tolist(), to a JSON tensor of `dtype`.
static json_t *tensor_from_nested_arrays(Arena *arena, json_t *values, DType dtype) {
    json_t *shape = json_own(arena, json_array());
    for (const json_t *level = values; json_is_array(level); level = json_array_get(level, 0))
        json_append_item(shape, json_integer((json_int_t)json_array_size(level)));
    return json_own(arena,
                    json_pack("{sssOsO}", "dtype", dtype_get_name(dtype), "shape", shape, "values", values));
}

static bool is_rectangular(const json_t *values, const Literal *literal, int axis) {
    if (!json_is_array(values)) return axis == literal->rank;
    MATCH(axis < literal->rank && (int64_t)json_array_size(values) == literal->dims[axis]);
    for (size_t i = 0; i < json_array_size(values); i++)
        MATCH(is_rectangular(json_array_get(values, i), literal, axis + 1));
    return true;
}

static Bytes decode_strings(Arena *arena, Bytes fields, Error *error) {
    Buffer *strings = buffer_new(arena);
    WireReader wire = wire_open_bytes(fields, error);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field); buffer_append_char(strings, 0)) {
        Bytes string = wire_read_bytes(&wire, &field);
        buffer_append(strings, string.data, string.size ? strnlen(string.data, string.size) : 0);
    }
    return buffer_get_bytes(strings);
}

static bool fix_size(InputGenerator *generator, const char *symbol, int64_t size, Error *error) {
    HashMapEntry *entry = hash_map_get_or_add(&generator->fixed_sizes, bytes_from_string(symbol));
    if (!entry->value) entry->value = CLONE(generator->arena, &size, 1);
    int64_t known = *(int64_t *)entry->value;
    return known == size ||
           fail(error, ERROR_INVALID, "the size \"%.100s\" cannot be both %" PRId64 " and %" PRId64, symbol,
                known, size);
}

static bool check_supplied_type(InputGenerator *generator, const InputSpec *spec, const Type *actual,
                                Error *error) {
    const Type *expected = &spec->type;
    bool is_match = !spec->is_sequence && actual->dtype == expected->dtype &&
                    (expected->rank < 0 || actual->rank == expected->rank);
    for (int i = 0; is_match && i < expected->rank; i++) {
        const Dim *dim = &expected->dims[i];
        // Exporters give one symbol to sizes that need not be equal, so the first size is kept.
        if (!dim->has_size) fix_size(generator, dim->symbol, actual->dims[i].size, error);
        is_match = !dim->has_size || dim->size == actual->dims[i].size;
    }
    if (is_match) return true;
    Buffer *message = buffer_new(generator->arena);
    type_print(message, actual);
    buffer_append_string(message, spec->is_sequence ? ", but the model takes a sequence of "
                                                    : ", but the model takes ");
    type_print(message, expected);
    return fail(error, ERROR_INVALID, "the supplied tensor is %s", buffer_get_string(message));
}

static bool read_supplied_tensor(InputGenerator *generator, InputSpec *spec, json_t *value, Error *error) {
    Arena *arena = generator->arena;
    JsonDecoder decoder = {
        .graph = graph_new(arena, nullptr), .scratch = arena, .from_store = false, .error = error};
    const Literal *literal;
    bool is_bare = !json_is_object(value);
    if (!spec->type.dtype)
        return fail(error, ERROR_INVALID, "the model does not declare a tensor type for this input");
    TRY(json_decode_literal(
        &decoder, is_bare ? tensor_from_nested_arrays(arena, value, spec->type.dtype) : value, &literal));
    if (is_bare && !is_rectangular(value, literal, 0))
        return fail(error, ERROR_INVALID, "the rows of the supplied tensor differ in length");
    RuntimeTensor tensor = {.type = type_from_sizes(arena, literal->dtype, literal->rank, literal->dims),
                            .data = {literal->blob->data, literal->blob->size}};
    if (literal->dtype == DT_STRING) tensor.data = decode_strings(arena, tensor.data, error);
    spec->supplied = CLONE(arena, &tensor, 1);
    return check_supplied_type(generator, spec, tensor.type, error);
}

static InputSpec read_input_spec(Arena *arena, const json_t *object) {
    const json_t *shape = json_get_field(object, "shape");
    Dim *dims = NEW_ARRAY(arena, Dim, json_array_size(shape));
    for (size_t i = 0; i < json_array_size(shape); i++) {
        dims[i].has_size = json_to_integer(json_array_get(shape, i), &dims[i].size);
        dims[i].symbol = json_get_string(json_array_get(shape, i));
    }
    return (InputSpec){.name = json_get_string(json_get_field(object, "name")),
                       .type = {.kind = TYPE_TENSOR,
                                .dtype = (DType)json_integer_value(json_get_field(object, "dtype")),
                                .rank = shape ? (int)json_array_size(shape) : -1,
                                .dims = dims},
                       .is_sequence = json_is_true(json_get_field(object, "sequence")),
                       .is_mask = json_is_true(json_get_field(object, "mask")),
                       .index_limit = json_integer_value(json_get_field(object, "index_limit")),
                       .compared_constant = json_get_field(object, "compared_constant")};
}

static bool read_sizes(InputGenerator *generator, const json_t *sizes, Error *error) {
    for (const char **key = json_get_sorted_keys(generator->arena, sizes); *key; key++) {
        int64_t size;
        if (!json_to_integer(json_object_get(sizes, *key), &size) || size < 0 || size > INT32_MAX)
            return fail(error, ERROR_INVALID, "the size \"%.100s\" must be an integer from 0 to %d", *key,
                        INT32_MAX);
        TRY(fix_size(generator, *key, size, error));
    }
    return true;
}

// Where one version has a symbol and the other a size, the symbol stands for that size everywhere.
static bool read_pinned_sizes(InputGenerator *generator, const json_t *spec, Error *error) {
    const json_t *pinned = json_get_field(spec, "pinned");
    for (const char **key = json_get_sorted_keys(generator->arena, pinned); *key; key++)
        TRY(fix_size(generator, *key, json_integer_value(json_object_get(pinned, *key)), error));
    return true;
}

static void find_free_sizes(InputGenerator *generator) {
    HashMap seen = hash_map_new(generator->arena);
    EACH (spec, generator->input_specs) {
        for (int i = 0; i < spec->type.rank && !spec->supplied; i++) {
            const char *symbol = spec->type.dims[i].symbol;
            if (!symbol || hash_map_get(&generator->fixed_sizes, bytes_from_string(symbol)) ||
                hash_map_get(&seen, bytes_from_string(symbol)))
                continue;
            hash_map_get_or_add(&seen, bytes_from_string(symbol))->value = generator;
            bool is_batch =
                strcasestr(symbol, "batch") || (!i && spec->type.rank > 1 && !strcasestr(symbol, "seq"));
            generator->has_image |=
                !is_batch && spec->type.rank >= 4 && i >= 2 && spec->type.dims[i - 1].symbol;
            PUSH(generator->arena, generator->free_sizes, (FreeSize){.name = symbol, .is_batch = is_batch});
        }
    }
}

// Fails on a key of `object` that is not an input name or, with `are_symbols`, a size symbol.
static bool check_keys(const InputGenerator *generator, const json_t *object, bool are_symbols,
                       Error *error) {
    VEC(const char *) known = {};
    EACH (spec, generator->input_specs) {
        if (!are_symbols) PUSH(generator->arena, known, spec->name);
        for (int i = 0; are_symbols && i < spec->type.rank; i++)
            if (spec->type.dims[i].symbol) PUSH(generator->arena, known, spec->type.dims[i].symbol);
    }
    PUSH(generator->arena, known, nullptr);
    for (const char **key = json_get_sorted_keys(generator->arena, object); *key; key++)
        TRY(suggestion_find_name(*key, known.items, are_symbols ? "size" : "input", nullptr, error));
    return true;
}

bool input_generator_init(Arena *arena, const json_t *input_specs, const json_t *settings,
                          InputGenerator *generator, Error *error) {
    const json_t *supplied = json_get_field(settings, "inputs"), *sizes = json_get_field(settings, "sizes"),
                 *object;
    int64_t seed = 1;
    size_t i;
    TRY(json_read_integer_field(settings, "seed", &seed, error));
    *generator = (InputGenerator){.arena = arena, .fixed_sizes = hash_map_new(arena), .seed = (uint64_t)seed};
    json_array_foreach(input_specs, i, object)
        PUSH(arena, generator->input_specs, read_input_spec(arena, object));
    TRY(check_keys(generator, supplied, false, error) && check_keys(generator, sizes, true, error) &&
        read_sizes(generator, sizes, error));
    json_array_foreach(input_specs, i, object) TRY(read_pinned_sizes(generator, object, error));
    EACH (spec, generator->input_specs) {
        json_t *value = json_get_field(supplied, spec->name);
        TRY(!value || read_supplied_tensor(generator, spec, value, error) ||
            fail_with_context(error, "input \"%.200s\"", spec->name));
    }
    find_free_sizes(generator);
    return true;
}

bool input_generator_has_random_inputs(const InputGenerator *generator) {
    EACH (spec, generator->input_specs)
        if (!spec->supplied) return true;
    return false;
}
