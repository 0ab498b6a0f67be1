// Matches attributes and constants against a pattern, binds variables, and substitutes them into a
// replacement.
#include "ir/constant.h"
#include "ir/schema/schema.h"
#include "rewrite/pattern.h"

#include <math.h>

const char *pattern_get_variable_name(const Attr *attr) {
    bool is_single_string = attr->kind == ATTR_STRING && !attr->is_list && attr->count == 1;
    return is_single_string && attr->strings->data[0] == '$' ? attr->strings->data : nullptr;
}

bool pattern_match_number(const PatternMatch *match, DType dtype, double actual, double expected) {
    if (!dtype_is_float(dtype)) return actual == expected;
    double rounded;
    element_set_double(dtype, &rounded, 0, expected);
    return actual == element_get_double(dtype, &rounded, 0) ||
           (isfinite(expected) && fabs(actual - expected) <= match->pattern->tolerance * fabs(expected));
}

bool pattern_match_literal(const PatternMatch *match, const Literal *actual, const Literal *expected) {
    Rewriter *rewriter = match->rewriter;
    MATCH(actual && actual->dtype == expected->dtype && actual->rank == expected->rank);
    for (int i = 0; i < actual->rank; i++) MATCH(actual->dims[i] == expected->dims[i]);
    if (!dtype_is_float(actual->dtype)) return literal_equal(actual, expected);
    const void *data = blob_load(&rewriter->graph->weights, actual->blob, rewriter->scratch);
    for (int64_t i = 0; i < actual->count; i++)
        MATCH(pattern_match_number(match, actual->dtype, element_get_double(actual->dtype, data, i),
                                   element_get_double(expected->dtype, expected->blob->data, i)));
    return true;
}

static bool attr_value_equal(Attr a, const Attr *b) {
    a.name = b->name;
    a.passthrough_fields = b->passthrough_fields;
    return attr_equal(&a, b);
}

// An unknown operator may have a float attribute where the rule has an integer.
bool pattern_match_attr_value(const PatternMatch *match, const Attr *actual, const Attr *expected) {
    MATCH(actual->is_list == expected->is_list && actual->count == expected->count);
    if (actual->kind == ATTR_TENSOR && expected->kind == ATTR_TENSOR && !actual->is_list)
        return pattern_match_literal(match, actual->tensors[0], expected->tensors[0]);
    if (actual->kind != ATTR_FLOAT || (expected->kind != ATTR_FLOAT && expected->kind != ATTR_INT))
        return attr_value_equal(*actual, expected);
    for (size_t i = 0; i < actual->count; i++)
        MATCH(pattern_match_number(match, DT_FLOAT32, actual->floats[i],
                                   expected->kind == ATTR_INT ? (double)expected->ints[i]
                                                              : expected->floats[i]));
    return true;
}

const PatternVariable *pattern_find_variable(const PatternMatch *match, const char *name) {
    EACH (variable, match->variables)
        if (string_equal(variable->name, name)) return variable;
    return nullptr;
}

bool pattern_bind_variable(PatternMatch *match, PatternVariable variable) {
    const PatternVariable *known = pattern_find_variable(match, variable.name);
    if (!known) PUSH(match->rewriter->scratch, match->variables, variable);
    return !known ||
           (known->size == variable.size && attrs_equal(known->others, variable.others) &&
            attr_value_equal(known->attr, &variable.attr)) ||
           pattern_report_match_failure(match, "the variable \"%.80s\" would have to be two different values",
                                        variable.name);
}

static const char *format_attr(const PatternMatch *match, const Attr *attr) {
    Buffer *buffer = buffer_new(match->rewriter->scratch);
    if (!attr->kind) return "absent";
    buffer_append_string(buffer, attr->is_list ? "[" : "");
    for (size_t i = 0; i < MIN(attr->count, MAX_INLINE_ELEMENTS); i++) {
        buffer_append_string(buffer, i ? "," : "");
        if (attr->kind == ATTR_FLOAT) buffer_append_double(buffer, attr->floats[i], true);
        if (attr->kind == ATTR_INT) buffer_append_integer(buffer, attr->ints[i]);
        if (attr->kind == ATTR_STRING) buffer_append_escaped(buffer, attr->strings[i]);
        if (attr->kind > ATTR_STRING) buffer_append_string(buffer, "a tensor or type");
    }
    buffer_append_string(buffer, attr->is_list ? "]" : "");
    return buffer_get_string(buffer);
}

static bool match_attr(PatternMatch *match, const Attr *expected, const Node *node) {
    const Attr *given = attrs_find(node->attrs, expected->name);
    Attr actual = given ? *given : schema_get_default(match->rewriter->scratch, node, expected->name);
    if (pattern_get_variable_name(expected))
        return pattern_bind_variable(match, (PatternVariable){.name = pattern_get_variable_name(expected),
                                                              .attr = actual,
                                                              .is_default = !given});
    // Absent pads are zeros, unless auto_pad says otherwise.
    bool is_padded =
        string_equal(expected->name, "pads") &&
        bytes_start_with(bytes_from_string(attrs_get_string(node->attrs, "auto_pad", "")), "SAME");
    return pattern_match_attr_value(match, &actual, expected) ||
           (!given && !is_padded && schema_is_default(match->rewriter->scratch, node, expected)) ||
           pattern_report_match_failure(match, "\"%.60s\" of \"%.150s\" is %.60s, not %.60s", expected->name,
                                        node_get_label(node), format_attr(match, &actual),
                                        format_attr(match, expected));
}

// An attribute that the pattern leaves out could change what the node means, so it must be at its default.
bool pattern_match_attrs(PatternMatch *match, const Node *expected, const Node *node) {
    Arena *scratch = match->rewriter->scratch;
    const Attr *wildcard = attrs_find(expected->attrs, OTHER_ATTRS);
    const Attrs *others = node->attrs;
    for (size_t i = 0; i < attrs_count(expected->attrs); i++) {
        const Attr *attr = &expected->attrs->items[i];
        MATCH(attr == wildcard || match_attr(match, attr, node));
        others = attrs_remove(scratch, others, attr->name);
    }
    if (wildcard)
        return pattern_bind_variable(
            match, (PatternVariable){.name = pattern_get_variable_name(wildcard), .others = others});
    for (size_t i = 0; i < attrs_count(others); i++)
        if (!schema_is_default(scratch, node, &others->items[i]))
            return pattern_report_match_failure(
                match, "\"%.60s\" of \"%.150s\" is %.60s, but the pattern omits the attribute",
                others->items[i].name, node_get_label(node), format_attr(match, &others->items[i]));
    return true;
}

static Attr clone_renamed_attr(Arena *arena, Attr attr, const char *name, OpCode code) {
    attr.name = name;
    if (attr.kind == ATTR_INT && schema_get_attr_kind(code, name) == ATTR_FLOAT) {
        float *floats = NEW_ARRAY(arena, float, attr.count);
        for (size_t i = 0; i < attr.count; i++) floats[i] = (float)attr.ints[i];
        return (Attr){
            .name = name, .kind = ATTR_FLOAT, .is_list = attr.is_list, .count = attr.count, .floats = floats};
    }
    if (attr.kind == ATTR_STRING && !attr.is_list && attr.count) {
        Bytes string = bytes_copy(arena, attr.strings[0]);
        attr.items = CLONE(arena, &string, 1);
    } else {
        attr.items = arena_copy(arena, attr.items, attr.count * attr_get_item_size(attr.kind));
    }
    return attr;
}

bool pattern_substitute_attrs(PatternMatch *match, Node *node) {
    Arena *arena = match->rewriter->graph->arena;
    const Attrs *original_attrs = node->attrs, *attrs = original_attrs, *others = nullptr;
    for (size_t i = 0; i < attrs_count(original_attrs); i++) {
        const Attr *attr = &original_attrs->items[i];
        const char *name = pattern_get_variable_name(attr);
        if (!name) continue;
        PatternVariable computed = {};
        MATCH(!pattern_is_expression(name) || pattern_evaluate_expression(match, name, &computed));
        const PatternVariable *variable =
            pattern_is_expression(name) ? &computed : pattern_find_variable(match, name);
        attrs = attrs_remove(arena, attrs, attr->name);
        if (variable && variable->size)
            return pattern_report_match_failure(match, "the size \"%.80s\" is not a number", variable->name);
        if (variable && variable->others)
            others = attrs_merge(match->rewriter->scratch, others, variable->others);
        if (!variable || !variable->attr.kind) continue;
        Attr substituted = clone_renamed_attr(arena, variable->attr, attr->name, node_get_opcode(node));
        // The graph's opset may be older than the attribute.
        if (!variable->is_default || !schema_is_default(match->rewriter->scratch, node, &substituted))
            attrs = attrs_set(arena, attrs, substituted);
    }
    for (size_t i = 0; i < attrs_count(others); i++)
        if (!attrs_find(attrs, others->items[i].name)) attrs = attrs_set(arena, attrs, others->items[i]);
    node_set_attrs(node, attrs);
    if (node_get_opcode(node) == OP_Constant && !attrs)
        return pattern_report_match_failure(
            match, "the constant \"%.150s\" of the replacement would have no value", node_get_label(node));
    constant_canonicalize(node);
    return true;
}
