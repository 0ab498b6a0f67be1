// Expands the alternatives of operators in a rule. The "op" of a pattern node may be a list of names, or a
// "$variable" whose names "where" lists. Each combination becomes a rule of its own.
#include "rewrite/pattern.h"

static constexpr size_t MAX_VARIANTS = 256;

// Replaces the variable `name` by `op` in the "op" of each of `nodes`.
static void substitute_operator(json_t *nodes, const char *name, json_t *op) {
    for (size_t i = 0; i < json_count_items(nodes); i++)
        if (string_equal(json_get_string(json_get_field(json_get_item(nodes, i), "op")), name))
            json_set_field(json_get_item(nodes, i), "op", json_incref(op));
}

// Returns a copy of `rule` in which the pattern node `index` has the operator `op`.
static json_t *make_variant(Arena *arena, const json_t *rule, size_t index, const char *variable,
                            json_t *op) {
    json_t *variant = json_own(arena, json_deep_copy(rule)), *nodes = json_get_field(variant, "match");
    json_set_field(json_get_item(nodes, index), "op", json_incref(op));
    if (!variable) return variant;
    substitute_operator(nodes, variable, op);
    substitute_operator(json_get_field(variant, "replace"), variable, op);
    json_object_del(json_get_field(variant, "where"), variable);
    return variant;
}

static bool check_choices(const json_t *choices, size_t index, Error *error) {
    bool is_valid = json_array_size(choices);
    for (size_t i = 0; i < json_array_size(choices); i++) {
        const char *name = json_get_string(json_array_get(choices, i));
        is_valid &= name && *name != '$';
    }
    return is_valid ||
           fail(error, ERROR_INVALID,
                "\"match\": node %zu: \"op\" must be a name, a non-empty list of names, or a \"$variable\" "
                "whose condition in \"where\" is {\"in\": [names]}",
                index);
}

// Expands the pattern nodes from `index` on. `variant_count` is the number of combinations of the earlier
// ones.
static bool expand_nodes(PassRun *run, const json_t *rule, size_t index, size_t variant_count,
                         json_t *variants) {
    const json_t *nodes = json_get_field(rule, "match");
    for (; index < MIN(json_count_items(nodes), MAX_PATTERN_NODES); index++) {
        const json_t *choices = json_get_field(json_get_item(nodes, index), "op");
        const char *variable = json_get_string(choices);
        if (variable ? *variable != '$' : !json_is_array(choices)) continue;
        if (variable) {
            const json_t *condition = json_get_field(json_get_field(rule, "where"), variable);
            choices = json_object_size(condition) == 1 ? json_get_field(condition, "in") : nullptr;
        }
        TRY(check_choices(choices, index, run->error));
        variant_count *= json_array_size(choices);
        if (variant_count > MAX_VARIANTS)
            return fail(run->error, ERROR_TOO_LARGE, "a rule may have at most %zu combinations of operators",
                        MAX_VARIANTS);
        for (size_t i = 0; i < json_array_size(choices); i++)
            TRY(expand_nodes(run, make_variant(run->arena, rule, index, variable, json_array_get(choices, i)),
                             index + 1, variant_count, variants));
        return true;
    }
    json_append_item(variants, json_incref((json_t *)rule));
    return true;
}

bool pattern_expand_alternatives(PassRun *run, const json_t *rule, json_t **variants) {
    *variants = json_own(run->arena, json_array());
    return expand_nodes(run, rule, 0, 1, *variants);
}
