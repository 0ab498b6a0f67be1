#include "manager/parameters.h"

#include "base/json_write.h"
#include "base/suggest.h"

#include <inttypes.h>

static const struct {
    const char *type_name; // in descriptions
    const char *expected;  // in error messages
} param_kinds[] = {
    [PARAM_BOOL] = {"boolean", "true or false"},
    [PARAM_INTEGER] = {"integer", "an integer"},
    [PARAM_STRING] = {"string", "a string"},
    [PARAM_LIST] = {"array", "an array"},
    [PARAM_OBJECT] = {"object", "an object"},
    [PARAM_NODES] = {"nodes", "names, globs, ids or {\"sql\": …}"},
    [PARAM_NUMBER] = {"number", "a number greater than 0"},
};

static const Param assume_equal_symbols_param = {
    .name = "assume_equal_symbols",
    .kind = PARAM_BOOL,
    .summary = "Assume that input sizes with the same symbol are equal, even without a proof from the graph.",
    .default_value = "false"};

// Iterates over the parameters of `pass`, then those of its analyses. `previous` is nullptr for the first.
static const Param *get_next_param(const Pass *pass, const Param *previous) {
    if (previous == &assume_equal_symbols_param) return nullptr;
    const Param *next = previous ? previous + 1 : pass->params;
    if (next && next->name) return next;
    return pass->analyses & ANALYSIS_SHAPES ? &assume_equal_symbols_param : nullptr;
}

static bool check_param_name(const Pass *pass, const char *name, Error *error) {
    Suggestion suggestion = {.input = name};
    for (const Param *param = nullptr; (param = get_next_param(pass, param));) {
        if (string_equal(param->name, name)) return true;
        suggestion_add_candidate(&suggestion, param->name);
    }
    return fail_unknown(&suggestion, "parameter", error);
}

static bool has_kind(const json_t *value, ParamKind kind) {
    int64_t integer;
    switch (kind) {
    case PARAM_BOOL: return json_is_boolean(value);
    case PARAM_INTEGER: return json_to_integer(value, &integer);
    case PARAM_STRING: return json_get_string(value);
    case PARAM_NUMBER: return json_number_value(value) > 0;
    case PARAM_OBJECT: return json_is_object(value);
    default: return json_is_array(value);
    }
}

static bool check_value(const Param *param, const json_t *value, Arena *arena, Error *error) {
    int64_t integer;
    assert(param->kind < COUNT_OF(param_kinds));
    if (!has_kind(value, param->kind))
        return fail(error, ERROR_INVALID, "the value must be %s, not %.200s",
                    param_kinds[param->kind].expected, json_serialize_compact(arena, value));
    if (param->kind == PARAM_INTEGER && json_to_integer(value, &integer) &&
        (integer < param->min || integer > param->max))
        return fail(error, ERROR_INVALID, "the value must be from %" PRId64 " to %" PRId64 ", not %" PRId64,
                    param->min, param->max, integer);
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    for (size_t i = 0; i < count && param->choices; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_get_string(item))
            return fail(error, ERROR_INVALID, "item %zu must be a string, not %.200s", i,
                        json_serialize_compact(arena, item));
        TRY(suggestion_find_name(json_get_string(item), param->choices, "value", nullptr, error));
    }
    return true;
}

bool parameters_validate_request(const Pass *pass, const json_t *requested, Arena *arena, json_t **params,
                                 Error *error) {
    if (requested && !json_is_object(requested))
        return fail(error, ERROR_INVALID, "\"params\" must be an object, not %.200s",
                    json_serialize_compact(arena, requested));
    for (const char **key = json_get_sorted_keys(arena, requested); *key; key++)
        TRY(check_param_name(pass, *key, error));
    *params = json_own(arena, json_object());
    for (const Param *param = nullptr; (param = get_next_param(pass, param));) {
        json_t *value = json_get_field(requested, param->name);
        if (!value && param->required)
            return fail(error, ERROR_INVALID, "the parameter \"%s\" is missing", param->name);
        if (!value && !param->default_value) continue;
        if (!value) value = json_own(arena, json_loads(param->default_value, JSON_DECODE_ANY, nullptr));
        if ((param->kind == PARAM_LIST || param->kind == PARAM_NODES) && !json_is_array(value))
            value = json_own(arena, json_pack("[O]", value));
        TRY(check_value(param, value, arena, error) ||
            fail_with_context(error, "parameter \"%s\"", param->name));
        json_set_field(*params, param->name, json_incref(value));
    }
    return !pass->check_params || pass->check_params(*params, arena, error);
}

static void write_param_description(Buffer *out, const Param *param) {
    json_write_open(out, '{');
    json_write_string_field(out, "name", param->name);
    json_write_string_field(out, "type", param_kinds[param->kind].type_name);
    json_write_string_field(out, "summary", param->summary);
    if (param->required) json_write_bool_field(out, "required", true);
    if (param->default_value) json_write_raw_field(out, "default", param->default_value);
    if (param->kind == PARAM_INTEGER) {
        json_write_integer_field(out, "minimum", param->min);
        json_write_integer_field(out, "maximum", param->max);
    }
    if (param->choices) {
        json_write_open_field(out, "choices", '[');
        for (const char *const *choice = param->choices; *choice; choice++) json_write_string(out, *choice);
        json_write_close(out, ']');
    }
    json_write_close(out, '}');
}

void parameters_write_descriptions(const Pass *pass, Buffer *out) {
    json_write_open_field(out, "params", '[');
    for (const Param *param = nullptr; (param = get_next_param(pass, param));)
        write_param_description(out, param);
    json_write_close(out, ']');
}
