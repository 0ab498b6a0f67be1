// A node is rejected if a condition is undecidable because a type is unknown or an attribute is absent.
#include "transforms/partition/support.h"

#include "base/json_write.h"
#include "ir/loops/loops.h"
#include "ir/schema/schema.h"
#include "manager/operator_names.h"
#include "rewrite/inline.h"

#define ANY_OPERATOR "*"

struct Support {
    HashMap supported, unsupported; // from an operator's name to its entries
    bool has_supported;             // parameter "supported" is present
    bool *is_excluded;              // by node id: parameter "unsupported_nodes" selects the node
    uint32_t dtypes;                // parameter "dtypes" as the bits 1 << DType; 0 if it is absent
    bool is_static;                 // parameter "static"
    size_t id_count;                // the length of `is_excluded`
};

// Three-valued logic, ordered so that MIN is conjunction and MAX is disjunction.
typedef enum { MATCH_NO, MATCH_UNKNOWN, MATCH_YES } MatchResult;

static json_t *wrap_in_list(Arena *arena, json_t *value) {
    return !value || json_is_array(value) ? value : json_own(arena, json_pack("[O]", value));
}

static bool check_entry(Arena *arena, json_t *entry, Error *error) {
    json_t *item;
    size_t i;
    const char *string;
    DType dtype;
    TRY(json_check_keys(entry, STRINGS("op", "domain", "dtype", "operand_dtype", "rank", "attrs", "static"),
                        error) &&
        (json_object_size(entry) || json_require_field(entry, "op", error)));
    if (!json_get_field(entry, "op")) json_set_field(entry, "op", json_string(ANY_OPERATOR));
    TRY(json_read_string_field(entry, "op", &string, error) &&
        json_read_string_field(entry, "domain", &string, error) &&
        json_read_bool_field(entry, "static", &(bool){}, error));
    if (json_get_field(entry, "attrs") && !json_is_object(json_get_field(entry, "attrs")))
        return fail(error, ERROR_INVALID, "field \"attrs\" must be an object");
    for (const char *const *key = STRINGS("dtype", "operand_dtype", "rank"); *key; key++)
        if (json_get_field(entry, *key))
            json_set_field(entry, *key, json_incref(wrap_in_list(arena, json_get_field(entry, *key))));
    for (const char *const *key = STRINGS("dtype", "operand_dtype"); *key; key++)
        json_array_foreach(json_get_field(entry, *key), i, item)
            TRY(dtype_parse(json_get_string(item) ? json_get_string(item) : "", &dtype, error));
    json_array_foreach(json_get_field(entry, "rank"), i, item) {
        if (!json_is_integer(item))
            return fail(error, ERROR_INVALID, "field \"rank\" must be an integer or a list of integers");
    }
    return true;
}

// One list serves many models, so a name that this model lacks is an error only if it is a misspelling.
static void report_unknown_operator(PassRun *run, const char *op_name) {
    if (string_equal(op_name, ANY_OPERATOR) || operator_name_exists(run->graph, nullptr, op_name)) return;
    if (!json_get_field(run->stats, "unknown_operators"))
        json_set_field(run->stats, "unknown_operators", json_array());
    json_append_item(json_get_field(run->stats, "unknown_operators"), json_string(op_name));
}

static bool read_operator_list(PassRun *run, const char *param, HashMap *entries_by_op) {
    json_t *item;
    size_t i;
    *entries_by_op = hash_map_new(run->arena);
    json_array_foreach(json_get_field(run->params, param), i, item) {
        json_t *entry =
            json_own(run->arena, json_is_string(item) ? json_pack("{sO}", "op", item) : json_deep_copy(item));
        TRY((check_entry(run->arena, entry, run->error) &&
             operator_name_check_spelling(run->graph, json_get_string(json_get_field(entry, "domain")),
                                          json_get_string(json_get_field(entry, "op")), run->error)) ||
            fail_with_context(run->error, "%s[%zu]", param, i));
        HashMapEntry *map_entry =
            hash_map_get_or_add(entries_by_op, json_get_bytes(json_get_field(entry, "op")));
        if (!map_entry->value) report_unknown_operator(run, map_entry->key);
        if (!map_entry->value) map_entry->value = json_own(run->arena, json_array());
        json_append_item(map_entry->value, json_incref(entry));
    }
    return true;
}

static bool read_dtypes(PassRun *run, Support *support) {
    const json_t *list = json_get_field(run->params, "dtypes");
    if (list && !json_array_size(list))
        return fail(run->error, ERROR_INVALID, "parameter \"dtypes\" must not be empty");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name = json_get_string(json_array_get(list, i));
        DType dtype;
        TRY(dtype_parse(name ? name : "", &dtype, run->error) ||
            fail_with_context(run->error, "dtypes[%zu]", i));
        support->dtypes |= 1U << dtype;
    }
    return true;
}

bool support_read_params(PassRun *run, Support **result) {
    Support *support = *result = NEW(run->arena, Support);
    support->has_supported = json_get_field(run->params, "supported");
    support->id_count = run->graph->nodes.count;
    support->is_excluded = NEW_ARRAY(run->arena, bool, support->id_count);
    Nodes excluded_nodes = pass_get_nodes(run, "unsupported_nodes");
    EACH (node, excluded_nodes) {
        if (scope_get_top_level((*node)->scope) != run->graph->root)
            return fail(run->error, ERROR_UNPROCESSABLE,
                        "parameter \"unsupported_nodes\" selects \"%.200s\", which is in a function that all "
                        "calls share; run inline first",
                        node_get_label(*node));
        support->is_excluded[(*node)->id] = true;
    }
    support->is_static = pass_get_bool(run, "static");
    return read_dtypes(run, support) && read_operator_list(run, "supported", &support->supported) &&
           read_operator_list(run, "unsupported", &support->unsupported);
}

static MatchResult make_match_result(bool is_known, bool is_match) {
    return !is_known ? MATCH_UNKNOWN : is_match ? MATCH_YES : MATCH_NO;
}

static bool is_equal_attr_item(const Attr *attr, size_t i, const json_t *expected) {
    double number = json_is_true(expected) ? 1 : json_number_value(expected);
    if (attr->kind == ATTR_STRING)
        return json_is_string(expected) && bytes_equal(attr->strings[i], json_get_bytes(expected));
    MATCH(json_is_number(expected) || json_is_boolean(expected));
    return attr->kind == ATTR_FLOAT ? attr->floats[i] == (float)number
                                    : attr->kind == ATTR_INT && (double)attr->ints[i] == number;
}

static MatchResult match_attr_default(const Node *node, const char *name, const json_t *expected) {
    const AttrSchema *declared = schema_find_node_default(node, name);
    if (!declared || (declared->is_list && *declared->default_string)) return MATCH_UNKNOWN;
    Attr attr = {.kind = declared->kind};
    const int64_t integer = declared->kind == ATTR_INT ? (int64_t)declared->default_number : 0;
    const float float_value = (float)declared->default_number;
    const Bytes string = bytes_from_string(declared->default_string);
    attr.items = attr.kind == ATTR_INT     ? (const void *)&integer
                 : attr.kind == ATTR_FLOAT ? (const void *)&float_value
                                           : &string;
    bool is_match = json_is_array(expected) || is_equal_attr_item(&attr, 0, expected);
    for (size_t i = 0; i < json_array_size(expected); i++)
        is_match &= is_equal_attr_item(&attr, 0, json_array_get(expected, i));
    return make_match_result(true, is_match);
}

static MatchResult match_attr(const Node *node, const char *name, const json_t *expected) {
    const Attr *attr = attrs_find(node->attrs, name);
    if (json_is_null(expected)) return make_match_result(true, !attr);
    if (!attr) return match_attr_default(node, name, expected);
    bool is_match = attr->count == (json_is_array(expected) ? json_array_size(expected) : 1);
    for (size_t i = 0; is_match && i < attr->count; i++)
        is_match =
            is_equal_attr_item(attr, i, json_is_array(expected) ? json_array_get(expected, i) : expected);
    return make_match_result(!attr->reference, is_match);
}

static bool has_static_shapes(const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        MATCH(!node_get_operand(node, i) ||
              abstract_value_count_elements(abstract_value_get(node_get_operand(node, i))) >= 0);
    for (uint32_t i = 0; i < node->output_count; i++)
        MATCH(!node->outputs[i].name->size ||
              abstract_value_count_elements(abstract_value_get(&node->outputs[i])) >= 0);
    return true;
}

// Inside a kernel, Expand, Range, Gather and the reductions are represented by loop-level operators.
static const Op *get_listed_op(const Node *node) {
    return loops_is_loop_level_node(node)
               ? graph_get_known_op(node->scope->graph, loops_get_equivalent_opcode(node))
               : node->op;
}

bool support_is_parameter_operand(const Node *node, uint32_t index) {
    const OpSchema *schema = schema_find_for_node(node);
    const OperandSchema *input = schema ? schema_get_input(schema, index) : nullptr;
    OpCode code = node_get_opcode(node);
    bool is_parameter = code == OP_Slice || code == OP_CumSum || code == OP_CastLike || code == OP_Resize
                            ? index > 0
                            : input && input->type == DT_INT64 && !string_equal(input->name, "indices") &&
                                  !string_ends_with(input->name, "_ids");
    return is_parameter && abstract_value_get(node_get_operand(node, index))->literal;
}

// The node to classify.
typedef struct {
    const Node *node;
    bool is_narrowed; // its int64 tensors count as int32
} NodeQuery;

static DType get_dtype(NodeQuery query, const Value *value) {
    DType dtype = abstract_value_get(value)->dtype;
    return query.is_narrowed && dtype == DT_INT64 ? DT_INT32 : dtype;
}

static MatchResult match_dtype(const json_t *dtypes, DType dtype) {
    bool is_listed = false;
    for (size_t i = 0; i < json_array_size(dtypes); i++)
        is_listed |= string_equal(json_get_string(json_array_get(dtypes, i)), dtype_get_name(dtype));
    return dtypes ? make_match_result(dtype, is_listed) : MATCH_YES;
}

static MatchResult match_operand_dtype(const json_t *dtypes, NodeQuery query) {
    MatchResult best = dtypes ? MATCH_NO : MATCH_YES;
    for (uint32_t i = 0; dtypes && i < query.node->operand_count; i++) {
        const Value *operand = node_get_operand(query.node, i);
        if (!operand || support_is_parameter_operand(query.node, i)) continue;
        MatchResult result = match_dtype(dtypes, get_dtype(query, operand));
        best = MAX(best, result);
    }
    return best;
}

static MatchResult match_entry(const json_t *entry, NodeQuery query) {
    const Node *node = query.node;
    const Value *first_value =
        node_get_operand(node, 0) || !node->output_count ? node_get_operand(node, 0) : node->outputs;
    const json_t *ranks = json_get_field(entry, "rank"), *is_static = json_get_field(entry, "static");
    const char *domain = json_get_string(json_get_field(entry, "domain")), *name;
    if (domain && !domain_equal(domain, get_listed_op(node)->domain)) return MATCH_NO;
    if (is_static && json_is_true(is_static) != has_static_shapes(node)) return MATCH_NO;
    int rank = abstract_value_get(first_value)->rank;
    bool has_rank = false;
    for (size_t i = 0; i < json_array_size(ranks); i++)
        has_rank |= json_integer_value(json_array_get(ranks, i)) == rank;
    MatchResult by_dtype = match_dtype(json_get_field(entry, "dtype"), get_dtype(query, first_value)),
                by_operands = match_operand_dtype(json_get_field(entry, "operand_dtype"), query),
                by_rank = ranks ? make_match_result(rank >= 0, has_rank) : MATCH_YES;
    MatchResult result = MIN(MIN(by_dtype, by_operands), by_rank);
    json_t *expected;
    json_object_foreach(json_get_field(entry, "attrs"), name, expected) {
        MatchResult by_attr = match_attr(node, name, expected);
        result = MIN(result, by_attr);
    }
    return result;
}

// Returns whether `node` computes something itself, unlike an input, a constant, a call or a fused node.
static bool is_plain_operator(const Node *node) {
    return node_is_operation(node) && node_get_opcode(node) != OP_NoOp && !inline_is_call(node) &&
           !node_is_fused(node);
}

// Returns the first entry of `list` whose result is at least `min_result`, or nullptr.
static const json_t *find_entry(const HashMap *list, NodeQuery query, MatchResult min_result) {
    const char *names[] = {get_listed_op(query.node)->name,
                           is_plain_operator(query.node) ? ANY_OPERATOR : nullptr};
    for (size_t i = 0; i < COUNT_OF(names) && names[i]; i++) {
        const json_t *entries = hash_map_get(list, bytes_from_string(names[i]));
        for (size_t j = 0; j < json_array_size(entries); j++)
            if (match_entry(json_array_get(entries, j), query) >= min_result)
                return json_array_get(entries, j);
    }
    return nullptr;
}

bool support_is_interface_cast(const Node *node, bool is_at_input) {
    MATCH(node_get_opcode(node) == OP_Cast && node->output_count && node_get_operand(node, 0));
    const Scope *root = node->scope->graph->root;
    const Node *source = value_get_origin(node_get_operand(node, 0))->node;
    if (is_at_input) return node_get_opcode(source) == OP_Data && source->scope == root;
    return node->scope == root && value_is_output(node->outputs);
}

// Returns an operand or output whose dtype is not in the parameter "dtypes", or nullptr.
static const Value *find_unlisted_dtype(const Support *support, NodeQuery query) {
    const Node *node = query.node;
    for (uint32_t i = 0; support->dtypes && i < node->operand_count + node->output_count; i++) {
        bool is_operand = i < node->operand_count;
        const Value *value = is_operand ? node_get_operand(node, i) : &node->outputs[i - node->operand_count];
        if (!value || (is_operand ? support_is_parameter_operand(node, i) : !value->name->size) ||
            support_is_interface_cast(node, is_operand))
            continue;
        if (!(support->dtypes & 1U << get_dtype(query, value))) return value;
    }
    return nullptr;
}

static SupportStatus classify_query(const Support *support, NodeQuery query) {
    const Node *node = query.node;
    if ((node->id < support->id_count && support->is_excluded[node->id]) ||
        find_entry(&support->unsupported, query, MATCH_UNKNOWN))
        return SUPPORT_REJECTED;
    bool is_plain = is_plain_operator(node);
    if (is_plain && ((support->is_static && !has_static_shapes(node)) || find_unlisted_dtype(support, query)))
        return SUPPORT_REJECTED;
    if (find_entry(&support->supported, query, MATCH_YES)) return SUPPORT_ACCEPTED;
    if (inline_is_call(node) || node_is_fused(node)) return SUPPORT_UNLISTED;
    return support->has_supported && is_plain ? SUPPORT_REJECTED : SUPPORT_ACCEPTED;
}

SupportStatus support_classify_node(const Support *support, const Node *node) {
    return classify_query(support, (NodeQuery){.node = node});
}

bool support_accepts_narrowed_node(const Support *support, const Node *node) {
    return classify_query(support, (NodeQuery){.node = node, .is_narrowed = true}) != SUPPORT_REJECTED;
}

const char *support_describe_rejection(const Support *support, const Node *node, Arena *arena) {
    NodeQuery query = {.node = node};
    if (support->is_static && !has_static_shapes(node)) return SUPPORT_DYNAMIC_SHAPE;
    const json_t *entry = find_entry(&support->unsupported, query, MATCH_UNKNOWN);
    if (entry && json_object_size(entry) == 1) return "it is unsupported";
    if (entry)
        return arena_printf(arena, "it matches the unsupported %s", json_serialize_compact(arena, entry));
    const Value *value = find_unlisted_dtype(support, query);
    if (!value || (support->has_supported && !find_entry(&support->supported, query, MATCH_UNKNOWN)))
        return "it is not supported";
    const char *dtype = dtype_get_name(abstract_value_get(value)->dtype);
    return arena_printf(arena, "it has a tensor of %s", dtype ? dtype : "unknown dtype");
}
