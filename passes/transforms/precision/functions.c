// A function is converted once for all its calls. That requires the calls to agree on its dtypes, so the
// others are inlined first.
#include "ir/order.h"
#include "ir/schema/schema.h"
#include "ops/op_table.h"
#include "rewrite/dead_code.h"
#include "rewrite/inline.h"
#include "transforms/precision/precision.h"

typedef struct {
    HashMap signatures;  // from a Node of a function to the hash of its dtypes in the first call
    HashMap polymorphic; // the functions whose dtypes or constants depend on the call
} CallObserver;

static void add_to_set(HashMap *set, void *item) {
    hash_map_get_or_add(set, HASH_KEY(item))->value = item;
}

const char *precision_get_dtype_attribute(const Node *node) {
    static const char *const names[] = {"to", "dtype", "output_datatype", "output_dtype"};
    const OpSchema *schema = schema_find_for_node(node);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (schema_find_attr(schema, names[i])) return names[i];
    return nullptr;
}

bool precision_has_convertible_bodies(const Node *node) {
    OpCode code = node_get_opcode(node);
    MATCH(!attrs_find(node->annotations, ANNOTATION_PINNED));
    for (const Scope *body = node->bodies; body; body = body->next_body)
        MATCH(body->output->operand_count == node->output_count + (code == OP_Loop));
    if (code == OP_PartitionedCall) return true;
    // In opset 8, the operands of a Scan do not correspond to the inputs of its body.
    return schema_find_for_node(node) && (code == OP_If || code == OP_Loop || code == OP_SequenceMap ||
                                          (code == OP_Scan && scope_get_opset(node->scope, "") > 8));
}

// Returns whether the caller provides the dtype or the value of the result of `node`.
static bool has_result_reference(const Node *node) {
    OpCode code = node_get_opcode(node);
    for (size_t i = 0; i < attrs_count(node->attrs); i++) {
        const Attr *attr = &node->attrs->items[i];
        if (!attr->reference) continue;
        const char *dtype_attribute = precision_get_dtype_attribute(node);
        bool is_integer = attr->kind == ATTR_INT || attr->kind == ATTR_STRING;
        if (((code == OP_Constant || code == OP_ConstantOfShape) && !is_integer) ||
            (dtype_attribute && string_equal(attr->name, dtype_attribute)))
            return true;
    }
    return false;
}

static uint64_t hash_dtypes(const Node *node) {
    uint64_t hash = 0;
    for (uint32_t i = 0; i < node->operand_count + node->output_count; i++) {
        const AbstractValue *value = abstract_value_get(
            i < node->operand_count ? node_get_operand(node, i) : &node->outputs[i - node->operand_count]);
        hash = (hash * 37 + value->dtype) * 7 + value->kind;
    }
    return hash;
}

static void observe_node(const OpContext *context) {
    const ActiveCall *calls = context->analysis->calls;
    if (!calls) return;
    CallObserver *observer = context->analysis->observer_context;
    const Node *node = context->node;
    uint64_t signature = hash_dtypes(node);
    HashMapEntry *entry = hash_map_get_or_add(&observer->signatures, HASH_KEY(node));
    if (!entry->value) entry->value = CLONE(observer->signatures.arena, &signature, 1);
    if (*(const uint64_t *)entry->value == signature && !has_result_reference(node)) return;
    for (const ActiveCall *call = calls; call; call = call->caller)
        add_to_set(&observer->polymorphic, (Scope *)call->function);
}

// Analyses the graph, and returns the set of its polymorphic functions.
static HashMap find_polymorphic_functions(Converter *converter) {
    CallObserver observer = {.signatures = hash_map_new(converter->arena),
                             .polymorphic = hash_map_new(converter->arena)};
    Analysis *analysis = analysis_begin_without_proofs(converter->run->graph, converter->arena);
    analysis->observe_node = observe_node;
    analysis->observer_context = &observer;
    analysis_infer_scope(analysis, converter->run->graph->root);
    analysis->observe_node = nullptr;
    // Once the budget is exhausted, the analysis skips calls, which may then have any dtypes.
    Scopes functions = graph_list_functions(converter->run->graph, converter->arena);
    EACH (function, functions)
        if (analysis->step_budget <= 0) add_to_set(&observer.polymorphic, *function);
    return observer.polymorphic;
}

// Adds the nodes in the bodies of `node` to the kept nodes.
static void keep_bodies(Converter *converter, const Node *node) {
    for (Scope *body = node->bodies; body; body = body->next_body) {
        Nodes members = scope_get_nodes(body);
        EACH (member, members) {
            add_to_set(&converter->kept_nodes, *member);
            keep_bodies(converter, *member);
        }
    }
}

// Inlines the calls in the root's tree that are kept or polymorphic. Inlined nodes get higher ids, so the
// loop also reaches the calls among them.
static bool inline_calls(Converter *converter, const HashMap *polymorphic, int64_t *inlined_count) {
    Graph *graph = converter->run->graph;
    HashMap sizes = hash_map_new(converter->arena);
    for (size_t id = 1; id < graph->nodes.count; id++) {
        Node *call = graph->nodes.items[id];
        Scope *callee = call ? node_get_callee(call) : nullptr;
        if (!callee || scope_get_top_level(call->scope) != graph->root) continue;
        bool is_kept = hash_map_get(&converter->kept_nodes, HASH_KEY(call));
        if (!is_kept && !hash_map_get(polymorphic, HASH_KEY(callee))) continue;
        cancellation_check();
        TRY(inline_check_expansion(call, &sizes, converter->run->error));
        if (!inline_is_legal(&converter->rewriter, call)) continue;
        size_t first_id = graph->nodes.count;
        inline_call(&converter->rewriter, call);
        for (size_t new_id = first_id; is_kept && new_id < graph->nodes.count; new_id++)
            if (graph->nodes.items[new_id]) add_to_set(&converter->kept_nodes, graph->nodes.items[new_id]);
        arena_clear(converter->rewriter.scratch);
        ++*inlined_count;
    }
    return true;
}

// Returns whether the dtypes of `call` must stay, whichever function it is in.
static bool is_opaque_call(const Converter *converter, const Node *call, const HashMap *polymorphic) {
    const Scope *callee = node_get_callee(call);
    if (hash_map_get(polymorphic, HASH_KEY(callee)) || attrs_find(call->annotations, ANNOTATION_PINNED) ||
        hash_map_get(&converter->kept_nodes, HASH_KEY(call)))
        return true;
    for (const Node *owner = call->scope->owner; owner; owner = owner->scope->owner)
        if (!precision_has_convertible_bodies(owner)) return true;
    return false;
}

static void find_opaque_functions(Converter *converter, const HashMap *polymorphic) {
    Scopes pending = {};
    EACH (node, converter->run->graph->nodes)
        if (*node && node_get_callee(*node) && is_opaque_call(converter, *node, polymorphic))
            PUSH(converter->arena, pending, node_get_callee(*node));
    while (pending.count) {
        Scope *function = POP(pending);
        if (hash_map_get(&converter->opaque_scopes, HASH_KEY(function))) continue;
        add_to_set(&converter->opaque_scopes, function);
        Scopes subtree = scope_list_subtree(function, converter->arena);
        EACH (scope, subtree) {
            Nodes members = scope_get_nodes(*scope);
            EACH (member, members)
                if (node_get_callee(*member)) PUSH(converter->arena, pending, node_get_callee(*member));
        }
    }
}

bool precision_prepare_functions(Converter *converter) {
    PassRun *run = converter->run;
    Nodes kept = pass_get_nodes(run, "keep");
    EACH (node, kept) {
        add_to_set(&converter->kept_nodes, *node);
        keep_bodies(converter, *node);
    }
    HashMap polymorphic = find_polymorphic_functions(converter);
    int64_t inlined_count = 0;
    edit_log_set_rule(run->graph, "inline", false);
    TRY(inline_calls(converter, &polymorphic, &inlined_count));
    if (inlined_count) {
        dce_remove_uncalled_functions(run->graph, converter->arena);
        pass_set_stat(run, "inlined", inlined_count);
        polymorphic = find_polymorphic_functions(converter);
    }
    find_opaque_functions(converter, &polymorphic);
    return true;
}
