#include "transforms/edit/type_preserving.h"

#include "ops/infer/rules.h"

// A proof may traverse the whole graph, so after this many an analysis is cheaper.
static constexpr int MAX_TRAVERSALS = 16;

// Returns whether `value` provably depends on the data of a model input. No size can be inferred from such a
// value.
static bool is_input_dependent(TypeUpdater *updater, const Value *value) {
    Graph *graph = updater->run->graph;
    Arena *arena = updater->run->arena;
    uint32_t visit_id = graph_allocate_visit_id(graph);
    Nodes pending = {};
    MATCH(!updater->analysis && ++updater->traversal_count <= MAX_TRAVERSALS);
    PUSH(arena, pending, value->node);
    while (pending.count) {
        Node *node = POP(pending);
        if (node->visit_id == visit_id) continue;
        node->visit_id = visit_id;
        if (node_get_opcode(node) == OP_Data && node->scope == graph->root) return true;
        if (node->outer) PUSH(arena, pending, node->outer->value->node);
        const OpInfo *info = op_get_info(node);
        bool uses_all_operands =
            info->count_flops || info->traits & TRAIT_ELEMENTWISE || node_get_opcode(node) == OP_Gather;
        uint32_t followed_count = uses_all_operands
                                      ? node->operand_count
                                      : (info->traits & (TRAIT_COPIES_FIRST_INPUT | TRAIT_COPIES_INPUTS)) ==
                                            TRAIT_COPIES_FIRST_INPUT;
        for (uint32_t i = followed_count; i--;)
            if (node_get_operand(node, i)) PUSH(arena, pending, node_get_operand(node, i)->node);
    }
    return false;
}

static bool has_type_of_first_operand(const Node *node) {
    ShapeRule *rule = op_get_info(node)->infer;
    return (rule == infer_unary || rule == infer_identity) && node->output_count == 1 &&
           node_get_operand(node, 0);
}

bool type_preserving_can_set_operator(TypeUpdater *updater, Node *node, OpCode code) {
    Op op = {.opcode = code};
    Node swapped = *node;
    swapped.op = &op;
    ShapeRule *rule = op_get_info(node)->infer;
    bool keeps_rule = rule == infer_broadcast
                          ? op_get_info(&swapped)->infer == rule
                          : has_type_of_first_operand(node) && has_type_of_first_operand(&swapped);
    return keeps_rule && node->output_count == 1 && is_input_dependent(updater, node->outputs);
}

static Value *find_type_source(Value *value) {
    constexpr int MAX_DEPTH = 64;
    for (int step = 0; step < MAX_DEPTH && has_type_of_first_operand((value = value_get_origin(value))->node);
         step++)
        value = node_get_operand(value->node, 0);
    return value;
}

bool type_preserving_can_substitute_value(TypeUpdater *updater, Value *a, Value *b) {
    return find_type_source(a) == find_type_source(b) && is_input_dependent(updater, find_type_source(a));
}

bool type_preserving_can_set_weight(TypeUpdater *updater, Value *weight) {
    EACH_USE (use, weight) {
        ShapeRule *rule = op_get_info(use->user)->infer;
        bool only_computes = op_has_trait(use->user, TRAIT_ELEMENTWISE) || rule == infer_matmul ||
                             rule == infer_gemm || rule == infer_conv;
        MATCH(only_computes && use->user->output_count && is_input_dependent(updater, use->user->outputs));
    }
    return !updater->analysis;
}
