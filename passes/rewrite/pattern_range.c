// Range conditions on one number or string: a value, or an object with "min", "max", "multiple_of" and "in".
#include "base/json_write.h"
#include "rewrite/pattern.h"

#include <math.h>

bool pattern_fail_condition(PassRun *run, const json_t *test, const char *expected) {
    return fail(run->error, ERROR_INVALID, "the condition must be %s, not %.100s", expected,
                json_serialize_compact(run->arena, test));
}

bool pattern_check_range(PassRun *run, const json_t *test) {
    json_t *choices = nullptr;
    if (json_is_number(test) || json_get_string(test)) return true;
    if (!json_is_object(test))
        return pattern_fail_condition(
            run, test, "a value, or an object with \"min\", \"max\", \"multiple_of\" or \"in\"");
    TRY(json_check_keys(test, STRINGS("min", "max", "multiple_of", "in"), run->error) &&
        json_read_array_field(test, "in", &choices, run->error));
    for (const char *const *key = STRINGS("min", "max", "multiple_of"); *key; key++) {
        const json_t *limit = json_get_field(test, *key);
        if (limit && !json_is_number(limit))
            return fail(run->error, ERROR_INVALID, "\"%s\" must be a number, not %.100s", *key,
                        json_serialize_compact(run->arena, limit));
    }
    for (size_t i = 0; i < json_array_size(choices); i++) {
        const json_t *choice = json_array_get(choices, i);
        if (!json_is_number(choice) && !json_get_string(choice))
            return fail(run->error, ERROR_INVALID, "\"in\" must hold numbers or strings, not %.100s",
                        json_serialize_compact(run->arena, choice));
    }
    return true;
}

bool pattern_is_in_range(const PatternMatch *match, const json_t *test, DType dtype, double number,
                         const char *string) {
    if (!json_is_object(test))
        return string ? string_equal(string, json_get_string(test))
                      : json_is_number(test) &&
                            pattern_match_number(match, dtype, number, json_number_value(test));
    const json_t *choices = json_get_field(test, "in"), *min = json_get_field(test, "min"),
                 *max = json_get_field(test, "max"), *divisor = json_get_field(test, "multiple_of");
    bool is_chosen = !choices;
    for (size_t i = 0; i < json_array_size(choices); i++)
        is_chosen |= pattern_is_in_range(match, json_array_get(choices, i), dtype, number, string);
    if (string) return is_chosen && !min && !max && !divisor;
    return is_chosen &&
           (!min || number >= json_number_value(min) ||
            pattern_is_in_range(match, min, dtype, number, nullptr)) &&
           (!max || number <= json_number_value(max) ||
            pattern_is_in_range(match, max, dtype, number, nullptr)) &&
           (!divisor || fmod(number, json_number_value(divisor)) == 0);
}
