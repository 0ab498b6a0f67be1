#include "executor/manifest.h"

#include "base/hash_map.h"
#include "base/suggest.h"
#include "codec/json/decode.h"
#include "runtime/host_tensor.h"

#include <inttypes.h>

// The range of a whole tensor that a rank holds.
typedef struct {
    int64_t axis, start, stop;
} Slice;

static const char *get_name(const json_t *port) {
    const char *name = json_get_string(json_get_field(port, "name"));
    return name ? name : "";
}

static HashMap index_inputs(Arena *arena, const json_t *summary) {
    HashMap ports = hash_map_new(arena);
    json_t *port;
    size_t i;
    json_array_foreach(json_get_field(summary, "inputs"), i, port)
        hash_map_get_or_add(&ports, bytes_from_string(get_name(port)))
            ->value = port;
    return ports;
}

static HashMap index_arrays(Arena *arena, NpzArrays arrays) {
    HashMap index = hash_map_new(arena);
    EACH (array, arrays) hash_map_get_or_add(&index, bytes_from_string(array->name))->value = array;
    return index;
}

// Sets `*type` to the declared type of `port`, without an enclosing optional, or to nullptr if it has none.
static bool read_type(Arena *arena, json_t *port, const Type **type, Error *error) {
    ValueInfo info = {};
    json_t *fields = json_own(arena, json_copy(port));
    json_object_del(fields, "attrs"); // these may refer to stored tensors
    TRY(json_decode_value_info(
        &(JsonDecoder){.graph = graph_new(arena, nullptr), .scratch = arena, .error = error}, fields, &info));
    *type = info.type && info.type->kind == TYPE_OPTIONAL ? info.type->element : info.type;
    return true;
}

static bool check_input(Arena *arena, json_t *port, const NpzArray *array, Error *error) {
    const Type *expected, *actual = array->type;
    TRY(read_type(arena, port, &expected, error));
    if (!expected) return true;
    DType dtype = expected->dtype == DT_BFLOAT16 ? DT_FLOAT32 : expected->dtype;
    const char *expected_text = host_tensor_format_type(arena, expected);
    if (expected->kind != TYPE_TENSOR || (dtype && !npz_supports_dtype(dtype)))
        return fail(error, ERROR_UNPROCESSABLE,
                    "the input \"%s\" has the type %s, which a .npz file cannot hold", array->name,
                    expected_text);
    if (dtype && dtype != actual->dtype)
        return fail(error, ERROR_INVALID, "the input \"%s\" has the dtype %s; expected %s", array->name,
                    dtype_get_name(actual->dtype), dtype_get_name(dtype));
    return host_tensor_has_declared_shape(actual, expected) ||
           fail(error, ERROR_INVALID, "the input \"%s\" has the wrong shape: %s; expected %s", array->name,
                host_tensor_format_type(arena, actual), expected_text);
}

static bool fail_unknown_input(Arena *arena, const json_t *summary, const char *name, Error *error) {
    Suggestion suggestion = {.input = name};
    Buffer *names = buffer_new(arena);
    json_t *port;
    size_t i;
    json_array_foreach(json_get_field(summary, "inputs"), i, port) {
        suggestion_add_candidate(&suggestion, get_name(port));
        buffer_printf(names, i ? ", \"%s\"" : "\"%s\"", get_name(port));
    }
    if (suggestion.nearest && suggestion_is_typo(name, suggestion.nearest))
        return fail_unknown(&suggestion, "input", error);
    return fail(error, ERROR_INVALID, "unknown input \"%s\"; the graph's inputs are [%s]", name,
                buffer_get_string(names));
}

bool manifest_check_inputs(Arena *arena, const json_t *summary, NpzArrays inputs, Error *error) {
    HashMap ports = index_inputs(arena, summary);
    Arena *scratch = arena_new_child(arena);
    EACH (array, inputs) {
        json_t *port = hash_map_get(&ports, bytes_from_string(array->name));
        TRY(port ? check_input(scratch, port, array, error)
                 : fail_unknown_input(scratch, summary, array->name, error));
        arena_clear(scratch);
    }
    return true;
}

static json_t *list_names(Arena *arena, const json_t *ports) {
    json_t *names = json_own(arena, json_array()), *port;
    HashMap seen = hash_map_new(arena);
    size_t i;
    json_array_foreach(ports, i, port) {
        HashMapEntry *entry = hash_map_get_or_add(&seen, bytes_from_string(get_name(port)));
        if (!entry->value) json_append_item(names, entry->value = json_string(get_name(port)));
    }
    return names;
}

json_t *manifest_from_summary(Arena *arena, const json_t *summary, const char *file) {
    return json_own(arena, json_pack("{s[{sssOsO}]}", "ranks", "file", file, "inputs",
                                     list_names(arena, json_get_field(summary, "inputs")), "outputs",
                                     list_names(arena, json_get_field(summary, "outputs"))));
}

// Returns whether the rank holds only a slice of the tensor `name`.
static bool find_slice(const json_t *entry, const char *name, Slice *slice) {
    const json_t *object = json_get_field(json_get_field(entry, "slices"), name);
    *slice = (Slice){.axis = json_integer_value(json_get_field(object, "axis")),
                     .start = json_integer_value(json_get_field(object, "start")),
                     .stop = json_integer_value(json_get_field(object, "stop"))};
    return object;
}

static HostTensor convert_to_tensor(const NpzArray *array) {
    return (HostTensor){array->type, (char *)array->data.data};
}

static NpzArray convert_to_array(const char *name, HostTensor tensor) {
    return (NpzArray){name, tensor.type, {tensor.data, host_tensor_get_size(tensor)}};
}

static bool slice_input(Arena *arena, Slice slice, NpzArray *array, Error *error) {
    HostTensor tensor = convert_to_tensor(array);
    if (slice.axis < 0 || slice.axis >= tensor.type->rank || slice.start < 0 || slice.stop < slice.start ||
        slice.stop > tensor.type->dims[slice.axis].size)
        return fail(error, ERROR_INVALID,
                    "the input \"%s\" is %s, but a rank takes the range from %" PRId64 " up to %" PRId64
                    " of axis %" PRId64,
                    array->name, host_tensor_format_type(arena, tensor.type), slice.start, slice.stop,
                    slice.axis);
    *array = convert_to_array(array->name,
                              host_tensor_slice(arena, tensor, (int)slice.axis, slice.start, slice.stop));
    return true;
}

bool manifest_prepare_rank(Arena *arena, const json_t *summary, const json_t *entry, NpzArrays inputs,
                           JobRank *rank, Error *error) {
    HashMap ports = index_inputs(arena, summary), arrays = index_arrays(arena, inputs);
    Arena *scratch = arena_new_child(arena);
    json_t *name;
    size_t i;
    *rank = (JobRank){.model = json_get_string(json_get_field(entry, "file")),
                      .bfloat16_inputs = json_own(arena, json_object()),
                      .output_names = json_get_field(entry, "outputs")};
    if (!rank->model || !rank->output_names)
        return fail(error, ERROR_INVALID, "a rank of the manifest lacks \"file\" or \"outputs\"");
    json_array_foreach(json_get_field(entry, "inputs"), i, name) {
        json_t *port = hash_map_get(&ports, json_get_bytes(name));
        const NpzArray *whole = hash_map_get(&arrays, json_get_bytes(name));
        const Type *type = nullptr;
        Slice slice;
        arena_clear(scratch);
        TRY(!port || read_type(scratch, port, &type, error));
        if (!whole && json_get_field(port, "has_default")) continue;
        if (!whole)
            return fail(error, ERROR_INVALID,
                        "the input \"%s\" (%s) is missing; add it to the file of --inputs",
                        json_string_value(name), type ? host_tensor_format_type(arena, type) : "any type");
        if (type && type->dtype == DT_BFLOAT16)
            json_set_field(rank->bfloat16_inputs, whole->name, json_true());
        PUSH(arena, rank->inputs, *whole);
        TRY(!find_slice(entry, whole->name, &slice) || slice_input(arena, slice, &LAST(rank->inputs), error));
    }
    return true;
}

typedef struct {
    Arena *arena;
    const json_t *entries;
    HashMap *outputs; // for each rank, its NpzArrays by name
    Error *error;
} Assembler;

// Joins the slices of the output `first`, which is the first rank's slice along `axis`.
static bool join_slices(const Assembler *assembler, const NpzArray *first, int64_t axis, NpzArray *result) {
    Arena *arena = assembler->arena;
    int64_t row_count = 0, covered_count = 0;
    const json_t *entry;
    Slice slice;
    size_t i;
    TRY(host_tensor_check_axis(convert_to_tensor(first), axis, assembler->error));
    json_array_foreach(assembler->entries, i, entry) {
        if (find_slice(entry, first->name, &slice)) row_count = MAX(row_count, slice.stop);
    }
    HostTensor whole =
        host_tensor_new(arena, host_tensor_resize_type(arena, first->type, (int)axis, row_count));
    json_array_foreach(assembler->entries, i, entry) {
        const NpzArray *part = hash_map_get(&assembler->outputs[i], bytes_from_string(first->name));
        if (!part || !find_slice(entry, first->name, &slice)) continue;
        const Type *expected =
            host_tensor_resize_type(arena, first->type, (int)axis, slice.stop - slice.start);
        if (slice.axis != axis || slice.start < 0 || !type_equal(part->type, expected))
            return fail(assembler->error, ERROR_UNPROCESSABLE, "rank %zu returned %s; expected %s", i,
                        host_tensor_format_type(arena, part->type), host_tensor_format_type(arena, expected));
        host_tensor_copy_rows(whole, slice.start, convert_to_tensor(part), 0, (int)axis,
                              slice.stop - slice.start);
        // The slices start in rank order, and may overlap.
        if (slice.start <= covered_count) covered_count = MAX(covered_count, slice.stop);
    }
    *result = convert_to_array(first->name, whole);
    return covered_count == row_count ||
           fail(assembler->error, ERROR_UNPROCESSABLE, "no rank returned row %" PRId64, covered_count);
}

// Appends the whole array `name` to `outputs`, if any rank returned it.
static bool assemble_array(const Assembler *assembler, const char *name, NpzArrays *outputs, bool *is_found) {
    const json_t *entry;
    size_t i;
    *is_found = false;
    json_array_foreach(assembler->entries, i, entry) {
        const NpzArray *array = hash_map_get(&assembler->outputs[i], bytes_from_string(name));
        Slice slice;
        if (!array) continue;
        *is_found = true;
        PUSH(assembler->arena, *outputs, *array);
        return !find_slice(entry, name, &slice) ||
               join_slices(assembler, array, slice.axis, &LAST(*outputs)) ||
               fail_with_context(assembler->error, "the output \"%s\"", name);
    }
    return true;
}

bool manifest_assemble_outputs(Arena *arena, const json_t *summary, const json_t *entries,
                               const JobRank *ranks, NpzArrays *outputs, Error *error) {
    Assembler assembler = {.arena = arena,
                           .entries = entries,
                           .outputs = NEW_ARRAY(arena, HashMap, json_array_size(entries)),
                           .error = error};
    for (size_t i = 0; i < json_array_size(entries); i++)
        assembler.outputs[i] = index_arrays(arena, ranks[i].outputs);
    json_t *names = list_names(arena, json_get_field(summary, "outputs")), *name;
    size_t i;
    json_array_foreach(names, i, name) {
        bool is_tensor, has_item = true;
        TRY(assemble_array(&assembler, json_string_value(name), outputs, &is_tensor));
        for (size_t item = 0; !is_tensor && has_item; item++)
            TRY(assemble_array(&assembler, arena_printf(arena, "%s/%zu", json_string_value(name), item),
                               outputs, &has_item));
    }
    return true;
}
