// Infers which axes are the batch and the height: from a tensor's layout attribute, or else from its users.
#include "ir/order.h"
#include "ops/sharding/rules.h"
#include "transforms/shard/sharder.h"

#include <ctype.h>

// Stores the letter of each axis in `letters` and returns the rank, or -1 if `layout` is invalid. An axis
// with digits, such as C1, is only a factor of its letter's dimension, and is stored as '-'. A suffix
// such as _C04 is ignored.
static int parse_layout(const char *layout, char *letters) {
    int rank = 0;
    for (const char *cursor = layout; *cursor && *cursor != '_'; cursor++) {
        if (rank && isdigit((unsigned char)*cursor))
            letters[rank - 1] = '-';
        else if (rank < MAX_RANK && strchr("NCDHW", *cursor))
            letters[rank++] = *cursor;
        else
            return -1;
    }
    return rank;
}

bool shard_find_layout_axis(const ValueInfo *info, int rank, char letter, int *axis) {
    const char *layout = info ? attrs_get_string(info->attrs, "layout", "ND") : "ND";
    char letters[MAX_RANK];
    MATCH(!string_equal(layout, "ND") && rank > 0 && parse_layout(layout, letters) == rank);
    const char *found = memchr(letters, letter, (size_t)rank);
    *axis = found ? (int)(found - letters) : AXIS_REPLICATED;
    return true;
}

bool shard_is_image_operator(const Node *node) {
    ShardingRule *rule = op_get_info(node)->propagate_sharding;
    return rule == sharding_propagate_conv || rule == sharding_propagate_conv_transpose ||
           rule == sharding_propagate_pool;
}

int shard_get_height_axis(int rank) {
    return MAX(rank - 2, 2);
}

static void set_roles(Sharder *sharder, HashMap *roles, Value *tensor, AxisRoles tensor_roles) {
    if (!tensor || (tensor_roles.batch == AXIS_REPLICATED && tensor_roles.height == AXIS_REPLICATED)) return;
    for (Value *outer; (outer = value_get_outer(tensor));) tensor = outer;
    hash_map_get_or_add(roles, HASH_KEY(tensor))->value = CLONE(sharder->run->arena, &tensor_roles, 1);
}

// Maps `output_roles` to the axes of `operand`, by querying the node's sharding rule for each axis.
static AxisRoles infer_operand_roles(const Sharder *sharder, const OpContext *context, size_t operand,
                                     AxisRoles output_roles) {
    const AbstractValue *abstract_value = op_get_input(context, operand);
    AxisRoles operand_roles = {AXIS_REPLICATED, AXIS_REPLICATED};
    for (int axis = abstract_value->rank - 1; axis >= 0; axis--) {
        ShardingQuery query = sharding_make_query(
            context, 1, operand, sharding_make_spec(context->symbols, axis, abstract_value->dims[axis]),
            sharder->scratch);
        if (!op_get_info(context->node)->propagate_sharding(&query) ||
            query.output_axes[0] == AXIS_REPLICATED)
            continue;
        if (query.output_axes[0] == output_roles.batch) operand_roles.batch = axis;
        if (query.output_axes[0] == output_roles.height &&
            !sym_equals_constant(abstract_value->dims[axis], 1))
            operand_roles.height = axis;
    }
    return operand_roles;
}

static void propagate_roles_backward(Sharder *sharder, HashMap *roles, Node *node) {
    ShardingRule *rule = op_get_info(node)->propagate_sharding;
    if (!rule) return;
    OpContext context = op_make_context(sharder->analysis, node);
    int rank = op_get_input(&context, 0)->rank;
    const AxisRoles *output_roles = hash_map_get(roles, HASH_KEY(node->outputs));
    AxisRoles declared;
    const ValueInfo *port = node->operand_count ? node->inputs->info : nullptr;
    if (node_get_opcode(node) == OP_Unknown && op_has_trait(node, TRAIT_COMPUTE_BOUND) &&
        shard_find_layout_axis(port, rank, 'N', &declared.batch) &&
        shard_find_layout_axis(port, rank, 'H', &declared.height)) {
        set_roles(sharder, roles, node_get_operand(node, 0), declared);
    } else if (shard_is_image_operator(node) && rank > 2) {
        set_roles(sharder, roles, node_get_operand(node, 0),
                  (AxisRoles){.batch = 0, .height = shard_get_height_axis(rank)});
    } else if (rule == sharding_propagate_recurrent) {
        AxisRoles tensor_roles = {.batch = !attrs_get_int(context.attrs, "layout", 0),
                                  .height = AXIS_REPLICATED};
        const size_t batched_operands[] = {0, 5, 6}; // the sequence and the initial states
        for (size_t i = 0; i < COUNT_OF(batched_operands); i++)
            set_roles(sharder, roles, node_get_operand(node, batched_operands[i]), tensor_roles);
    } else if (output_roles) {
        for (uint32_t i = 0; i < node->operand_count; i++)
            if (!op_get_input(&context, i)->literal)
                set_roles(sharder, roles, node_get_operand(node, i),
                          infer_operand_roles(sharder, &context, i, *output_roles));
    }
}

// Visits the nodes in reverse topological order, so that the user nearest to an input takes precedence.
static void infer_scope_roles(Sharder *sharder, HashMap *roles, Scope *scope) {
    Nodes sorted = scope_get_sorted_nodes(scope, sharder->run->arena);
    while (sorted.count) {
        cancellation_check();
        Node *node = POP(sorted);
        for (Scope *body = node->bodies; body; body = body->next_body)
            infer_scope_roles(sharder, roles, body);
        propagate_roles_backward(sharder, roles, node);
        arena_clear(sharder->scratch);
    }
}

HashMap sharder_infer_axis_roles(Sharder *sharder) {
    HashMap roles = hash_map_new(sharder->run->arena);
    infer_scope_roles(sharder, &roles, sharder->graph->root);
    return roles;
}
