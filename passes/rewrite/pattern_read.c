// Parses and validates declarative rules.
#include "base/json_write.h"
#include "base/suggest.h"
#include "ir/names.h"
#include "ir/verify.h"
#include "rewrite/pattern.h"

// Returns the value `name` in the root scope of `fragment`, or nullptr.
static Value *find_fragment_value(const Fragment *fragment, const char *name, Arena *arena) {
    Values candidates =
        names_find_tensors(fragment->owner_graph, graph_find_name(fragment->owner_graph, name), arena);
    EACH (candidate, candidates)
        if ((*candidate)->node->scope == fragment->owner_graph->root) return *candidate;
    return nullptr;
}

bool pattern_is_optional_value(const Value *tensor) {
    return node_get_opcode(tensor->node) == OP_Data && string_ends_with(tensor->name->string, "?");
}

bool pattern_check_variable(const Pattern *pattern, const char *name, Error *error) {
    Suggestion suggestion = {.input = name};
    EACH (known, pattern->variables) {
        if (string_equal(*known, name)) return true;
        suggestion_add_candidate(&suggestion, *known);
    }
    return fail_unknown(&suggestion, "variable", error);
}

static bool check_wildcard_attr(const Node *node, Error *error) {
    const Attr *others = attrs_find(node->attrs, OTHER_ATTRS);
    return !others ||
           (pattern_get_variable_name(others) && !pattern_is_expression(pattern_get_variable_name(others))) ||
           fail(error, ERROR_INVALID, "the attribute \"" OTHER_ATTRS "\" must be a \"$variable\"");
}

static bool read_pattern_node(PassRun *run, Node *node, Pattern *pattern) {
    bool is_used = rewrite_has_users(node);
    if (node->bodies || node_has_control_edges(node) || (node->annotations && node_is_operation(node)))
        return fail(run->error, ERROR_INVALID, "a pattern cannot have \"graphs\", \"after\" or \"marks\"");
    if (is_used != (pattern->match_order.count > 0) ||
        (!is_used && (!node_is_operation(node) || !node->output_count)))
        return fail(run->error, ERROR_INVALID,
                    "a pattern must lead to one operator, whose outputs no pattern node uses");
    if (node_get_opcode(node) == OP_Constant ||
        (node_get_opcode(node) == OP_Const && !attrs_get_tensor(node->attrs, "value")))
        return fail(
            run->error, ERROR_INVALID,
            "a pattern's constant must be dense and have a literal value; see \"value\" in \"where\"");
    for (size_t i = 0; i < attrs_count(node->attrs); i++)
        if (pattern_get_variable_name(&node->attrs->items[i]))
            PUSH(run->arena, pattern->variables, pattern_get_variable_name(&node->attrs->items[i]));
    if (!node_is_operation(node)) return true;
    node_set_op(node, graph_intern_op(run->graph, node->op->domain, node->op->name));
    PUSH(run->arena, pattern->match_order, node);
    return check_wildcard_attr(node, run->error);
}

static bool read_match(PassRun *run, const json_t *nodes, Pattern *pattern) {
    if (json_array_size(nodes) > MAX_PATTERN_NODES)
        return fail(run->error, ERROR_TOO_LARGE, "a pattern may have at most %d nodes, not %zu",
                    MAX_PATTERN_NODES, json_array_size(nodes));
    TRY(fragment_read(run, nodes, &pattern->match));
    pattern->allows_other_users = NEW_ARRAY(run->arena, bool, pattern->match.owner_graph->nodes.count);
    for (size_t i = pattern->match.nodes.count; i--;) {
        Node *node = pattern->match.nodes.items[i];
        TRY(read_pattern_node(run, node, pattern) || fail_at_node(node, run->error));
    }
    return true;
}

static bool check_variables(PassRun *run, const Pattern *pattern, const Node *node) {
    Error *error = run->error;
    for (size_t i = 0; i < attrs_count(node->attrs); i++) {
        const char *variable = pattern_get_variable_name(&node->attrs->items[i]);
        TRY(!variable ||
            (pattern_is_expression(variable) ? pattern_check_expression(pattern, variable, run->arena, error)
                                             : pattern_check_variable(pattern, variable, error)));
    }
    return check_wildcard_attr(node, error);
}

static bool read_forwarded_value(PassRun *run, Node *free_input, Pattern *pattern) {
    Suggestion suggestion = {.input = free_input->outputs->name->string};
    Value *matched = find_fragment_value(&pattern->match, suggestion.input, run->arena);
    if (free_input->control)
        return fail(run->error, ERROR_INVALID,
                    "\"after\" can only name the replacement's own nodes, not \"%.200s\"", suggestion.input);
    EACH (node, pattern->match.owner_graph->nodes)
        if (!matched && *node && (*node)->output_count)
            suggestion_add_candidate(&suggestion, (*node)->outputs->name->string);
    if (!matched) return fail_unknown(&suggestion, "tensor", run->error);
    if (matched->node == pattern->match_order.items[0])
        return fail(run->error, ERROR_INVALID,
                    "the replacement reads \"%.200s\", which is the pattern's result", suggestion.input);
    pattern->allows_other_users[matched->node->id] = true;
    PUSH(run->arena, pattern->forwarded, (ValuePair){.matched = matched, .replacement = free_input->outputs});
    return true;
}

static bool read_replacement(PassRun *run, const json_t *nodes, Pattern *pattern) {
    const Node *root = pattern->match_order.items[0];
    bool replaces_root = false;
    TRY(fragment_read(run, nodes, &pattern->replacement));
    EACH (node, pattern->replacement.owner_graph->nodes)
        TRY(!*node || check_variables(run, pattern, *node) || fail_at_node(*node, run->error));
    EACH (free_input, pattern->replacement.free_inputs) TRY(read_forwarded_value(run, *free_input, pattern));
    EACH (node, pattern->replacement.nodes) {
        for (Value *value = (*node)->outputs; value && value < (*node)->outputs + (*node)->output_count;
             value++) {
            Value *matched = find_fragment_value(&pattern->match, value->name->string, run->arena);
            if (matched && node_get_opcode(matched->node) == OP_Data)
                return fail(run->error, ERROR_INVALID,
                            "the replacement defines \"%.200s\", which the pattern only reads",
                            value->name->string);
            if (matched && node_is_operation(matched->node))
                PUSH(run->arena, pattern->results, (ValuePair){.matched = matched, .replacement = value});
            replaces_root |= matched && matched->node == root;
        }
    }
    return replaces_root ||
           fail(run->error, ERROR_INVALID, "the replacement must define \"%.200s\", the pattern's result",
                root->outputs->name->string);
}

// Propagates `allows_other_users` to producers, since the operands of a node that may remain must remain too.
// Fails if the replacement redefines one of them.
static bool propagate_shared_nodes(Pattern *pattern, Error *error) {
    EACH (node, pattern->match_order)
        for (uint32_t i = 0; i < (*node)->operand_count && pattern->allows_other_users[(*node)->id]; i++)
            if (node_get_operand(*node, i))
                pattern->allows_other_users[node_get_operand(*node, i)->node->id] = true;
    EACH (result, pattern->results)
        EACH_USE (use, result->matched)
            if (pattern->allows_other_users[use->user->id])
                return fail(error, ERROR_INVALID,
                            "the replacement cannot define \"%.200s\", since the user \"%.200s\" may remain",
                            result->matched->name->string, node_get_label(use->user));
    return true;
}

bool pattern_read(PassRun *run, const json_t *rule, Pattern *pattern) {
    Error *error = run->error;
    *pattern = (Pattern){.tolerance = 1e-6};
    const json_t *tolerance = json_get_field(rule, "tolerance");
    TRY(json_check_keys(rule, STRINGS("name", "match", "where", "replace", "opset", "tolerance", "once"),
                        error));
    TRY(json_require_field(rule, "match", error) && json_require_field(rule, "replace", error) &&
        json_read_bool_field(rule, "once", &pattern->once, error));
    if (tolerance) pattern->tolerance = json_is_number(tolerance) ? json_number_value(tolerance) : -1;
    if (pattern->tolerance < 0 || pattern->tolerance >= 1)
        return fail(error, ERROR_INVALID, "\"tolerance\" must be a number from 0 to below 1, not %.100s",
                    json_serialize_compact(run->arena, tolerance));
    TRY(read_match(run, json_get_field(rule, "match"), pattern) || fail_with_context(error, "\"match\""));
    TRY(pattern_read_conditions(run, rule, pattern));
    EACH (variable, pattern->variables)
        TRY(!pattern_is_expression(*variable) ||
            pattern_check_expression(pattern, *variable, run->arena, error));
    TRY(read_replacement(run, json_get_field(rule, "replace"), pattern) ||
        fail_with_context(error, "\"replace\""));
    return propagate_shared_nodes(pattern, error) || fail_with_context(error, "\"replace\"");
}

typedef VEC(Pattern) Patterns;

static const Patterns *parse_cached_rules(Rewriter *rewriter, const char *rules) {
    PassRun *run = rewriter->run;
    HashMapEntry *entry = hash_map_get_or_add(&rewriter->parsed_rules, HASH_KEY(rules));
    if (entry->value) return entry->value;
    Patterns *patterns = entry->value = NEW(run->arena, Patterns);
    json_t *list = json_own(run->arena, json_loads(rules, 0, nullptr)), *rule;
    size_t i;
    json_array_foreach(list, i, rule) {
        PUSH(run->arena, *patterns, (Pattern){});
        if (!pattern_read(run, rule, &LAST(*patterns)))
            error_throw(ERROR_INTERNAL, "%s", run->error->message);
    }
    return patterns;
}

bool pattern_apply_json_rules(Rewriter *rewriter, Node *node, const char *rules) {
    const Patterns *patterns = parse_cached_rules(rewriter, rules);
    EACH (pattern, *patterns) {
        PatternMatch match = {
            .rewriter = rewriter, .pattern = pattern, .root = node, .near_miss_threshold = SIZE_MAX};
        bool replaced = pattern_match(&match) && pattern_replace(&match);
        pattern_end_match(&match);
        if (replaced) return true;
    }
    return false;
}
