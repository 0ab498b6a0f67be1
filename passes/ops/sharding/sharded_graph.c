#include "ops/sharding/sharded_graph.h"

#include "ir/order.h"
#include "ops/op_table.h"

bool sharding_is_group_collective(const Node *node) {
    bool is_collective = op_has_trait(node, TRAIT_COLLECTIVE);
    return (is_collective && string_equal(attrs_get_string(node->attrs, "group", nullptr), SHARD_GROUP)) ||
           ((is_collective || node_get_opcode(node) == OP_Unknown) &&
            attrs_find(node->attrs, ATTR_GROUP_FACTOR));
}

Node *sharding_find_device_id_input(Graph *graph) {
    Nodes members = scope_get_nodes(graph->root);
    EACH (node, members)
        if (node_get_opcode(*node) == OP_Data && attrs_find((*node)->annotations, ANNOTATION_DEVICES))
            return *node;
    return nullptr;
}
