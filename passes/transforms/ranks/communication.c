// Emits the operators of libpassbook_ort.so. Each takes the token of the previous one, since a runtime may
// otherwise order independent collectives differently on different ranks. A branch or loop that communicates
// gets an extra output, which carries the token out of its body.
#include "ir/control_flow.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "ops/op_table.h"
#include "ops/sharding/sharded_graph.h"
#include "transforms/ranks/rank_builder.h"
#include "transforms/shard/collective_decompose.h"

const Literal *rank_create_literal(const RankBuilder *builder, DType dtype, int rank, const int64_t *sizes,
                                   const void *data) {
    return literal_new(&(Weights){.arena = builder->source->weights->arena}, dtype, rank, sizes, data);
}

const Type *rank_infer_tensor_type(Analysis *analysis, const Value *value) {
    const Type *type = abstract_value_to_type(analysis, abstract_value_get(value), nullptr);
    if (!type && value->info.type) {
        Type declared = {.kind = value->info.type->kind, .dtype = value->info.type->dtype, .rank = -1};
        type = CLONE(analysis->graph->arena, &declared, 1);
    }
    return type && type->kind == TYPE_TENSOR && type->dtype ? type : nullptr;
}

void rank_set_token(RankBuilder *builder, Value *value) {
    const Type *scalar = type_from_sizes(builder->arena, DT_FLOAT32, 0, nullptr);
    value_set_info(value, (ValueInfo){.type = scalar, .in_value_info = true});
    builder->token = value;
}

static Value *emit_node(const RankBuilder *builder, OpCode opcode, const char *attr_name, int64_t attr_value,
                        Values operands) {
    const Attrs *attrs =
        attr_name ? attrs_set(builder->arena, nullptr, attr_from_int(builder->arena, attr_name, attr_value))
                  : nullptr;
    return node_add(builder->graph->root->output, opcode, attrs, operands.items, operands.count, 1)->outputs;
}

// Returns the sizes of `input` that its type leaves open, or nullptr if there are none.
static Value *emit_dynamic_sizes(const RankBuilder *builder, Value *input) {
    const Type *type = input->info.type;
    if (!type || type->kind != TYPE_TENSOR) return nullptr;
    int64_t axes[MAX_RANK], count = 0;
    for (int axis = 0; axis < type->rank; axis++)
        if (!type->dims[axis].has_size || type->dims[axis].size < 0) axes[count++] = axis;
    if (!count) return nullptr;
    Value *operands[] = {
        emit_node(builder, OP_Shape, nullptr, 0, (Values){&input, 1}),
        constant_add(builder->graph->root->output, rank_create_literal(builder, DT_INT64, 1, &count, axes))};
    return emit_node(builder, OP_Gather, nullptr, 0, (Values){operands, COUNT_OF(operands)});
}

void rank_check_input_sizes(RankBuilder *builder, Nodes inputs) {
    Values sizes = {};
    EACH (input, inputs) {
        Value *input_sizes = emit_dynamic_sizes(builder, (*input)->outputs);
        if (input_sizes) PUSH(builder->arena, sizes, input_sizes);
    }
    if (!sizes.count) return;
    Value *all_sizes = emit_node(builder, OP_Concat, "axis", 0, sizes);
    Value *operands[] = {emit_node(builder, OP_Cast, "to", DT_FLOAT32, (Values){&all_sizes, 1}),
                         builder->token};
    builder->token = emit_node(builder, OP_Add, nullptr, 0, (Values){operands, COUNT_OF(operands)});
}

Node *rank_add_communication(RankBuilder *builder, Node *anchor, Communication communication) {
    Arena *arena = builder->arena;
    Node *node =
        node_create(anchor->scope, 0, graph_intern_op(builder->graph, PASSBOOK_DOMAIN, communication.op),
                    communication.result_type ? 2 : 1, anchor->order);
    node_derive_names(node, anchor);
    node_set_attrs(node, communication.attrs);
    node_set_attr(node, attr_from_int(arena, "rank", (int64_t)builder->index));
    node_set_attr(node, attr_from_int(arena, "rank_count", (int64_t)builder->source->rank_count));
    node_set_attr(node, attr_from_string(arena, "export_id", builder->source->export_id));
    node_set_attr(node, attr_from_int(arena, "ordinal", communication.ordinal));
    node_set_operands(node, communication.operands.items, communication.operands.count);
    node_set_operand(node, node->operand_count, scope_ensure_capture(node->scope, builder->token));
    value_set_info(node->outputs, (ValueInfo){.type = communication.result_type, .in_value_info = true});
    rank_set_token(builder, &node->outputs[node->output_count - 1]);
    scope_import_domain(node->scope, PASSBOOK_DOMAIN, 1);
    return node;
}

static bool check_collective_context(const Node *node, int64_t device_count, Error *error) {
    if (!sharding_is_group_collective(node) || (attrs_find(node->attrs, ATTR_GROUP_FACTOR) &&
                                                attrs_get_int(node->attrs, "group_size", 0) != device_count))
        return fail(error, ERROR_UNPROCESSABLE,
                    "format \"ranks\" supports only collectives over the devices of the sharded graph");
    for (const Node *owner = node->scope->owner; owner; owner = owner->scope->owner) {
        OpCode opcode = node_get_opcode(owner);
        if (opcode != OP_If && opcode != OP_Loop && opcode != OP_Scan)
            return fail(error, ERROR_UNPROCESSABLE,
                        "format \"ranks\" supports collectives in If, Loop and Scan, but not in %.200s",
                        owner->op->name);
    }
    return scope_get_top_level(node->scope) == node->scope->graph->root ||
           fail(error, ERROR_UNPROCESSABLE, "format \"ranks\" does not support a collective in a function");
}

bool rank_check_collectives(Graph *graph, int64_t device_count, Error *error) {
    EACH (entry, graph->nodes) {
        const Node *node = *entry;
        if (!node || (!op_has_trait(node, TRAIT_COLLECTIVE) && !sharding_is_group_collective(node))) continue;
        TRY(check_collective_context(node, device_count, error) || fail_at_node(node, error));
        TRY(collective_check_attrs(node, device_count, error));
    }
    return true;
}

typedef struct {
    RankBuilder *builder;
    Analysis *analysis;
    bool *has_collective; // by node id: whether a body of the node contains a collective
    int64_t next_ordinal;
} Chain;

static const Attrs *convert_collective_attrs(Arena *arena, const Node *node, bool is_reduction) {
    if (is_reduction)
        return attrs_set(
            arena, nullptr,
            attr_from_string(arena, "reduction", attrs_get_string(node->attrs, "reduction", "sum")));
    if (node_get_opcode(node) == PB_RankBroadcast) return nullptr;
    size_t axis = (size_t)attrs_get_int(node->attrs, "axis", 0);
    const Attrs *attrs = attrs_set(arena, nullptr, attr_from_int(arena, "axis", (int64_t)axis));
    if (node_get_opcode(node) == PB_AllGather) return attrs;
    const Attr *pads = attrs_find_list(node->attrs, "pads", ATTR_INT);
    bool has_pads = pads && axis < pads->count / 2;
    attrs = attrs_set(arena, attrs, attr_from_int(arena, "pad_before", has_pads ? pads->ints[axis] : 0));
    return attrs_set(arena, attrs,
                     attr_from_int(arena, "pad_after", has_pads ? pads->ints[pads->count / 2 + axis] : 0));
}

// An AllReduce of several tensors becomes one communication for each.
static bool convert_collective(Chain *chain, Node *node) {
    RankBuilder *builder = chain->builder;
    bool is_reduction = node_get_opcode(node) == PB_AllReduce || node_get_opcode(node) == OP_Unknown;
    for (uint32_t port = 0; port < node->output_count; port++) {
        Value *result = &node->outputs[port];
        Communication communication = {.op = is_reduction ? "AllReduce" : node->op->name,
                                       .attrs = convert_collective_attrs(builder->arena, node, is_reduction),
                                       .result_type = rank_infer_tensor_type(chain->analysis, result),
                                       .ordinal = chain->next_ordinal++};
        for (uint32_t i = port; i < (is_reduction ? port + 1 : node->operand_count); i++)
            PUSH(builder->arena, communication.operands, node_get_operand(node, i));
        if (!communication.result_type)
            return fail(
                builder->error, ERROR_UNPROCESSABLE,
                "the dtype of tensor \"%.200s\", which passes between ranks, is not known; declare it "
                "in the model",
                result->name->string);
        Node *converted = rank_add_communication(builder, node, communication);
        if (!port && node->name->size) node_set_name(converted, node->name);
        if (result->name->size) value_set_name(converted->outputs, result->name);
        converted->outputs->pass_data = result->pass_data;
        value_replace_uses(result, converted->outputs);
    }
    node_remove(node);
    return true;
}

static void append_zero_to_list(Arena *arena, Node *node, const char *name) {
    const Attr *list = attrs_find_list(node->attrs, name, ATTR_INT);
    if (!list || !list->count) return;
    int64_t *values = NEW_ARRAY(arena, int64_t, list->count + 1);
    memcpy(values, list->ints, list->count * sizeof *values);
    node_set_attr(node, attr_from_ints(arena, name, values, list->count + 1));
}

static bool chain_scope(Chain *chain, Scope *scope);

// Makes a scalar token, beside `anchor`, from `tokens` of any shape.
static void reduce_to_token(RankBuilder *builder, Node *anchor, Value *tokens) {
    const Attrs *attrs = attrs_set(builder->arena, nullptr, attr_from_int(builder->arena, "keepdims", 0));
    rank_set_token(builder, node_add(anchor, OP_ReduceSum, attrs, &tokens, 1, 1)->outputs);
}

// In a Loop or Scan the extra result is a scan output.
static bool chain_bodies(Chain *chain, Node *owner) {
    RankBuilder *builder = chain->builder;
    Arena *arena = builder->arena;
    Value *token_before = builder->token;
    size_t output_count = 0;
    for (Scope *body = owner->bodies; body; body = body->next_body) {
        builder->token = token_before;
        TRY(chain_scope(chain, body));
        reduce_to_token(builder, body->output, scope_ensure_capture(body, builder->token));
        node_set_operand(body->output, body->output->operand_count, builder->token);
        output_count = body->output->operand_count - (node_get_opcode(owner) == OP_Loop);
    }
    append_zero_to_list(arena, owner, "scan_output_axes");
    append_zero_to_list(arena, owner, "scan_output_directions");
    node_set_output_count(owner, output_count);
    Value *tokens = &owner->outputs[output_count - 1];
    value_set_name(tokens, graph_make_unique_name(builder->graph, "passbook/tokens", owner->id));
    reduce_to_token(builder, owner, tokens);
    return true;
}

static bool chain_scope(Chain *chain, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, chain->builder->arena);
    EACH (node, sorted) {
        cancellation_check();
        if (sharding_is_group_collective(*node))
            TRY(convert_collective(chain, *node));
        else if ((*node)->bodies && chain->has_collective[(*node)->id])
            TRY(chain_bodies(chain, *node));
    }
    return true;
}

bool rank_chain_collectives(RankBuilder *builder, Analysis *analysis) {
    Graph *graph = builder->graph;
    Chain chain = {.builder = builder,
                   .analysis = analysis,
                   .has_collective = NEW_ARRAY(builder->arena, bool, graph->nodes.count)};
    EACH (node, graph->nodes)
        if (*node && sharding_is_group_collective(*node))
            for (const Node *owner = (*node)->scope->owner; owner; owner = owner->scope->owner)
                chain.has_collective[owner->id] = true;
    return chain_scope(&chain, graph->root);
}
