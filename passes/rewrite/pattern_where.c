// The conditions in a rule's "where". They are validated when the rule is read, so evaluation assumes valid
// JSON.
#include "base/json_write.h"
#include "base/suggest.h"
#include "manager/selection.h"
#include "rewrite/match.h"
#include "rewrite/pattern.h"
#include "rewrite/type_check.h"

#include <math.h>

#define ANY_AXES "..."

static const char *get_variable_name(const json_t *value) {
    return json_get_string(value) && *json_get_string(value) == '$' ? json_get_string(value) : nullptr;
}

static bool check_dtypes(PassRun *run, const json_t *test) {
    DType dtype;
    for (size_t i = 0; i < json_count_items(test); i++) {
        const char *name = json_get_string(json_get_item(test, i));
        if (!name) return pattern_fail_condition(run, test, "a dtype, a list of dtypes or a \"$variable\"");
        TRY(dtype_parse(name, &dtype, run->error));
    }
    return true;
}

static bool check_shape(PassRun *run, const json_t *test) {
    int ellipsis_count = 0;
    if (!json_is_array(test)) return pattern_fail_condition(run, test, "a list of sizes");
    for (size_t i = 0; i < json_array_size(test); i++) {
        const json_t *size = json_array_get(test, i);
        bool is_ellipsis = string_equal(json_get_string(size), ANY_AXES);
        if ((is_ellipsis && ellipsis_count++) ||
            (json_get_string(size) && !is_ellipsis && !get_variable_name(size)))
            return fail(run->error, ERROR_INVALID,
                        "a size is a number, a range, null, a \"$variable\" or, once, \"" ANY_AXES
                        "\", but size %zu is \"%.100s\"",
                        i, json_get_string(size));
        TRY(json_is_null(size) || pattern_check_range(run, size));
    }
    return true;
}

static bool check_boolean(PassRun *run, const json_t *test) {
    return json_is_boolean(test) || pattern_fail_condition(run, test, "true or false");
}

static bool check_number(PassRun *run, const json_t *test) {
    return json_get_string(test) ? pattern_fail_condition(run, test, "a number or a range")
                                 : pattern_check_range(run, test);
}

static bool check_numbers(PassRun *run, const json_t *test) {
    if (!json_is_array(test)) return pattern_fail_condition(run, test, "a list or a \"$variable\"");
    for (size_t i = 0; i < json_array_size(test); i++) TRY(check_number(run, json_array_get(test, i)));
    return true;
}

static bool bind_integer(PatternMatch *match, const char *name, int64_t value) {
    return pattern_bind_variable(
        match, (PatternVariable){.name = name, .attr = attr_from_int(match->rewriter->scratch, name, value)});
}

static bool match_integer(PatternMatch *match, const json_t *test, int64_t count) {
    return get_variable_name(test) ? bind_integer(match, get_variable_name(test), count)
                                   : pattern_is_in_range(match, test, DT_INT64, (double)count, nullptr);
}

static bool match_dtype(PatternMatch *match, const json_t *test, const Value *value) {
    DType dtype =
        abstract_value_get(value)->kind == TYPE_TENSOR ? abstract_value_get(value)->dtype : DT_UNDEFINED;
    if (get_variable_name(test)) return dtype && bind_integer(match, get_variable_name(test), dtype);
    for (size_t i = 0; i < json_count_items(test); i++)
        if (string_equal(json_get_string(json_get_item(test, i)), dtype_get_name(dtype))) return true;
    return false;
}

static bool match_rank(PatternMatch *match, const json_t *test, const Value *value) {
    return abstract_value_get(value)->rank >= 0 &&
           match_integer(match, test, abstract_value_get(value)->rank);
}

static bool match_size(PatternMatch *match, const json_t *test, const Expr *size) {
    if (json_is_null(test)) return true;
    if (sym_is_constant(size)) return match_integer(match, test, size->constant);
    return get_variable_name(test) &&
           pattern_bind_variable(match, (PatternVariable){.name = get_variable_name(test), .size = size});
}

static bool match_shape(PatternMatch *match, const json_t *test, const Value *value) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    int count = (int)MIN(json_array_size(test), MAX_RANK + 2), axis = 0;
    MATCH(abstract_value->rank >= 0 && abstract_value->rank >= count - 1);
    for (int i = 0; i < count; i++) {
        const json_t *size = json_array_get(test, (size_t)i);
        if (string_equal(json_get_string(size), ANY_AXES)) {
            axis += abstract_value->rank - (count - 1);
            continue;
        }
        MATCH(axis < abstract_value->rank && match_size(match, size, abstract_value->dims[axis]));
        axis++;
    }
    return axis == abstract_value->rank;
}

static bool match_constant_flag([[maybe_unused]] PatternMatch *match, const json_t *test,
                                const Value *value) {
    return json_is_true(test) == !!abstract_value_get(value)->literal;
}

static bool bind_elements(PatternMatch *match, const char *name, const Literal *literal, const void *data,
                          bool is_list) {
    Attr attr = {.name = name,
                 .kind = dtype_is_float(literal->dtype) ? ATTR_FLOAT : ATTR_INT,
                 .is_list = is_list,
                 .count = (size_t)literal->count};
    void *items = arena_alloc(match->rewriter->scratch, attr.count, attr_get_item_size(attr.kind));
    for (int64_t i = 0; i < literal->count; i++) {
        if (attr.kind == ATTR_INT) {
            ((int64_t *)items)[i] = element_get_integer(literal->dtype, data, i);
            continue;
        }
        // Attributes are float32, which may not represent a float64 element.
        double number = element_get_double(literal->dtype, data, i);
        float narrowed = ((float *)items)[i] = (float)number;
        MATCH(isnan(number) || pattern_match_number(match, DT_FLOAT64, narrowed, number));
    }
    attr.items = items;
    return pattern_bind_variable(match, (PatternVariable){.name = name, .attr = attr});
}

static bool match_elements(PatternMatch *match, const json_t *test, const Value *value, bool is_list) {
    const Literal *literal = abstract_value_get(value)->literal;
    MATCH(literal && dtype_is_numeric(literal->dtype) &&
          ((is_list && get_variable_name(test)) || literal->count == (int64_t)json_count_items(test)));
    const void *data = abstract_value_load_data(match->rewriter->analysis, abstract_value_get(value),
                                                match->rewriter->scratch);
    if (get_variable_name(test)) return bind_elements(match, get_variable_name(test), literal, data, is_list);
    for (int64_t i = 0; i < literal->count; i++)
        MATCH(pattern_is_in_range(match, json_get_item(test, (size_t)i), literal->dtype,
                                  element_get_double(literal->dtype, data, i), nullptr));
    return true;
}

static bool match_scalar_value(PatternMatch *match, const json_t *test, const Value *value) {
    return match_elements(match, test, value, false);
}

static bool match_value_list(PatternMatch *match, const json_t *test, const Value *value) {
    return match_elements(match, test, value, true);
}

static bool check_fill_value(PassRun *run, const json_t *test) {
    return json_is_number(test) || pattern_fail_condition(run, test, "a number");
}

static bool match_fill_value(PatternMatch *match, const json_t *test, const Value *value) {
    return rewriter_is_splat_constant(match->rewriter, value, json_number_value(test));
}

static bool match_use_count(PatternMatch *match, const json_t *test, const Value *value) {
    return match_integer(match, test, value_get_origin((Value *)value)->use_count);
}

// One key of a tensor's conditions.
typedef struct {
    const char *key;
    bool (*check)(PassRun *run, const json_t *test);
    // nullptr for a key that is only an option. Such keys come last.
    bool (*evaluate)(PatternMatch *match, const json_t *test, const Value *value);
    bool accepts_variable; // the test may be a "$variable"
} TestKind;

static const TestKind test_kinds[] = {
    {"dtype", check_dtypes, match_dtype, true},
    {"rank", check_number, match_rank, true},
    {"shape", check_shape, match_shape},
    {"constant", check_boolean, match_constant_flag},
    {"value", check_number, match_scalar_value, true},
    {"values", check_numbers, match_value_list, true},
    {"filled", check_fill_value, match_fill_value},
    {"uses", check_number, match_use_count},
    {"shared", check_boolean},
};

static bool read_tensor_tests(PassRun *run, const PatternCondition *condition, Pattern *pattern) {
    const char *keys[COUNT_OF(test_kinds) + 1] = {};
    for (size_t i = 0; i < COUNT_OF(test_kinds); i++) keys[i] = test_kinds[i].key;
    TRY(json_check_keys(condition->tests, keys, run->error));
    for (const TestKind *kind = test_kinds; kind < test_kinds + COUNT_OF(test_kinds); kind++) {
        const json_t *test = json_get_field(condition->tests, kind->key);
        TRY(!test || (kind->accepts_variable && get_variable_name(test)) || kind->check(run, test) ||
            fail_with_context(run->error, "\"%s\"", kind->key));
        for (size_t i = 0; i < json_count_items(test); i++)
            if (get_variable_name(json_get_item(test, i)))
                PUSH(run->arena, pattern->variables, json_get_string(json_get_item(test, i)));
    }
    if (!json_is_true(json_get_field(condition->tests, "shared"))) return true;
    pattern->allows_other_users[condition->tensor->node->id] = true;
    return condition->tensor->node != pattern->match_order.items[0] ||
           fail(run->error, ERROR_INVALID, "the pattern's result \"%.200s\" cannot be \"shared\"",
                condition->subject);
}

static bool read_condition(PassRun *run, const json_t *where, const char *subject, Pattern *pattern) {
    PatternCondition condition = {
        .subject = subject, .tensor = nullptr, .tests = json_object_get(where, subject)};
    if (*subject == '$') {
        TRY(pattern_is_expression(subject)
                ? pattern_check_expression(pattern, subject, run->arena, run->error)
                : pattern_check_variable(pattern, subject, run->error));
        TRY(pattern_check_range(run, condition.tests) ||
            fail_with_context(run->error, "\"%.100s\"", subject));
    } else {
        TRY(selection_resolve_tensor(pattern->match.owner_graph, subject, nullptr, run->arena,
                                     &condition.tensor, run->error));
        TRY(read_tensor_tests(run, &condition, pattern) ||
            fail_with_context(run->error, "\"%.100s\"", subject));
    }
    PUSH(run->arena, pattern->conditions, condition);
    return true;
}

bool pattern_read_conditions(PassRun *run, const json_t *rule, Pattern *pattern) {
    const json_t *where = json_get_field(rule, "where");
    pattern->opset = json_get_field(rule, "opset");
    TRY(!pattern->opset || check_number(run, pattern->opset) || fail_with_context(run->error, "\"opset\""));
    if (where && !json_is_object(where))
        return fail(run->error, ERROR_INVALID,
                    "\"where\" must map tensors and variables to conditions, but is %.100s",
                    json_serialize_compact(run->arena, where));
    // The tensors come first, since their conditions bind variables.
    for (int reads_variables = 0; reads_variables < 2; reads_variables++)
        for (const char **key = json_get_sorted_keys(run->arena, where); *key; key++)
            TRY((**key == '$') != reads_variables || read_condition(run, where, *key, pattern) ||
                fail_with_context(run->error, "\"where\""));
    return true;
}

static bool report_failed_test(PatternMatch *match, const PatternCondition *condition, const char *key,
                               const json_t *test) {
    if (match->nodes.count < match->near_miss_threshold || match->nodes.count <= match->best_matched_count)
        return false;
    Rewriter *rewriter = match->rewriter;
    Buffer *expected = buffer_new(rewriter->scratch), *actual = buffer_new(rewriter->scratch);
    json_write_tree(expected, test);
    if (!key)
        return pattern_report_match_failure(match, "\"%.80s\" is not %.200s", condition->subject,
                                            buffer_get_string(expected));
    const Value *value = pattern_get_matched_value(condition->tensor);
    double number;
    buffer_append_string(actual, type_check_format_type(rewriter->analysis, value, rewriter->scratch));
    if (abstract_value_get_scalar(rewriter->analysis, abstract_value_get(value), &number))
        buffer_printf(actual, " = %g", number);
    return pattern_report_match_failure(
        match, "\"%.60s\" requires \"%s\": %.80s, but is \"%.100s\" (%.80s, read %u times)",
        condition->subject, key, buffer_get_string(expected), value->name->string, buffer_get_string(actual),
        value->use_count);
}

static bool evaluate_variable_condition(PatternMatch *match, const PatternCondition *condition) {
    const PatternVariable *variable = pattern_find_variable(match, condition->subject);
    PatternVariable computed;
    if (pattern_is_expression(condition->subject)) {
        MATCH(pattern_evaluate_expression(match, condition->subject, &computed));
        variable = &computed;
    }
    const Attr *attr = variable ? &variable->attr : nullptr;
    MATCH(attr && attr->kind >= ATTR_FLOAT && attr->kind <= ATTR_STRING);
    for (size_t i = 0; i < attr->count; i++) {
        if (attr->kind == ATTR_STRING)
            MATCH(pattern_is_in_range(match, condition->tests, DT_STRING, 0, attr->strings[i].data));
        if (attr->kind == ATTR_FLOAT)
            MATCH(pattern_is_in_range(match, condition->tests, DT_FLOAT32, attr->floats[i], nullptr));
        if (attr->kind == ATTR_INT)
            MATCH(pattern_is_in_range(match, condition->tests, DT_INT64, (double)attr->ints[i], nullptr));
    }
    return true;
}

// An expression in a pattern is first bound like a variable, since its own variables may be bound later.
static bool match_bound_expressions(PatternMatch *match) {
    EACH (variable, match->variables) {
        PatternVariable computed;
        if (!pattern_is_expression(variable->name)) continue;
        MATCH(pattern_evaluate_expression(match, variable->name, &computed));
        if (variable->size != computed.size ||
            !pattern_match_attr_value(match, &variable->attr, &computed.attr))
            return pattern_report_match_failure(match, "the matched value differs from \"%.200s\"",
                                                variable->name);
    }
    return true;
}

bool pattern_evaluate_conditions(PatternMatch *match) {
    int64_t opset = scope_get_opset(match->root->scope, "");
    if (match->pattern->opset && !match_integer(match, match->pattern->opset, opset))
        return pattern_report_match_failure(match, "the rule does not apply to opset %d", (int)opset);
    EACH (condition, match->pattern->conditions) {
        if (!condition->tensor)
            MATCH(evaluate_variable_condition(match, condition) ||
                  report_failed_test(match, condition, nullptr, condition->tests));
        const Value *value = condition->tensor ? pattern_get_matched_value(condition->tensor) : nullptr;
        for (const TestKind *kind = test_kinds; value && kind->evaluate; kind++) {
            const json_t *test = json_get_field(condition->tests, kind->key);
            MATCH(!test || kind->evaluate(match, test, value) ||
                  report_failed_test(match, condition, kind->key, test));
        }
    }
    return match_bound_expressions(match);
}
