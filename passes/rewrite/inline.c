#include "rewrite/inline.h"

#include "ir/loops/decompose.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "rewrite/dead_code.h"

#include <math.h>

// Orders all of `successors` after all of `predecessors`, through a NoOp if that takes fewer edges.
static void add_control_dependencies(Node *anchor, Nodes predecessors, Nodes successors) {
    Node *barrier = predecessors.count * successors.count > predecessors.count + successors.count
                        ? node_add(anchor, OP_NoOp, nullptr, nullptr, 0, 0)
                        : nullptr;
    if (barrier) {
        EACH (predecessor, predecessors) node_add_control_edge(*predecessor, barrier);
        predecessors = (Nodes){&barrier, 1};
    }
    EACH (successor, successors)
        EACH (predecessor, predecessors) node_add_control_edge(*predecessor, *successor);
}

// Finds the roots and sinks of `nodes`. Constants do not execute, so they are neither.
static void find_roots_and_sinks(Graph *graph, Nodes nodes, Nodes *roots, Nodes *sinks, Arena *arena) {
    uint32_t member_visit_id = graph_allocate_visit_id(graph),
             predecessor_visit_id = graph_allocate_visit_id(graph);
    EACH (node, nodes) {
        if (!node_is_operation(*node)) continue;
        bool is_root = true;
        for (uint32_t i = 0; i < (*node)->input_count; i++) {
            const Value *value = (*node)->inputs[i].value;
            if (!value || value->node->visit_id < member_visit_id) continue;
            value->node->visit_id = predecessor_visit_id;
            is_root = false;
        }
        (*node)->visit_id = member_visit_id;
        if (is_root) PUSH(arena, *roots, *node);
    }
    EACH (node, nodes)
        if ((*node)->visit_id == member_visit_id) PUSH(arena, *sinks, *node);
}

static Nodes list_control_predecessors(const Node *node, Arena *arena) {
    Nodes predecessors = {};
    for (uint32_t i = node->operand_count; i < node->input_count; i++)
        if (input_is_control(&node->inputs[i])) PUSH(arena, predecessors, node->inputs[i].value->node);
    return predecessors;
}

// Removes the control edges that leave `node`, and returns their targets.
static Nodes detach_control_successors(Node *node, Arena *arena) {
    Nodes successors = {};
    while (node->control && node->control->uses) {
        PUSH(arena, successors, node->control->uses->user);
        input_remove(node->control->uses);
    }
    nodes_sort_by_id(&successors);
    return successors;
}

void inline_remove_node_preserving_dependencies(Node *node, Value *replacement, Arena *scratch) {
    Nodes predecessors = list_control_predecessors(node, scratch),
          successors = detach_control_successors(node, scratch);
    if (replacement && node_is_operation(replacement->node))
        add_control_dependencies(node, (Nodes){&replacement->node, 1}, successors);
    if (predecessors.count) {
        EACH_USE (use, node->outputs) PUSH(scratch, successors, use->user);
        nodes_sort_by_id(&successors);
        add_control_dependencies(node, predecessors, successors);
    }
    value_replace_uses(node->outputs, replacement);
    node_remove(node);
}

static void transfer_control_edges(Node *call, Nodes nodes, Arena *arena) {
    Nodes predecessors = list_control_predecessors(call, arena),
          successors = detach_control_successors(call, arena), roots = {}, sinks = {};
    if (!predecessors.count && !successors.count) return;
    find_roots_and_sinks(call->scope->graph, nodes, &roots, &sinks, arena);
    add_control_dependencies(call, predecessors, roots.count ? roots : successors);
    add_control_dependencies(call, sinks, successors);
}

Nodes inline_replace_node(Rewriter *rewriter, Node *node, Splice splice) {
    EACH (moved, splice.nodes) rewriter_enqueue_node(rewriter, *moved);
    transfer_control_edges(node, splice.nodes, rewriter->scratch);
    for (uint32_t i = 0; i < node->output_count; i++)
        rewriter_replace_uses(rewriter, &node->outputs[i], splice.results[i]);
    // `node` may hold unknown operators in a branch that never runs, so rewriter_erase_if_dead() would keep
    // it.
    Nodes producers = {};
    for (uint32_t i = 0; i < node->input_count; i++)
        if (node->inputs[i].value) PUSH(rewriter->scratch, producers, node->inputs[i].value->node);
    node_remove(node);
    EACH (producer, producers)
        if (rewriter->analysis) rewriter_erase_if_dead(rewriter, *producer);
    return splice.nodes;
}

Nodes inline_body(Rewriter *rewriter, Scope *body) {
    return inline_replace_node(rewriter, body->owner, splice_body(body, rewriter->arena));
}

Nodes inline_call(Rewriter *rewriter, Node *call) {
    if (node_get_opcode(call) == OP_PartitionedCall) return inline_body(rewriter, call->bodies);
    return inline_replace_node(rewriter, call, splice_function(call, rewriter->arena));
}

bool inline_is_legal(Rewriter *rewriter, const Node *call) {
    const char *failure_reason =
        rewriter_is_protected(rewriter, call)
            ? "the parameter \"keep\" selects the node, or the node has the mark \"pinned\""
        : node_is_fused(call) ? nullptr
                              : splice_get_failure_reason(call, rewriter->scratch);
    if (failure_reason) pass_emit_remark(rewriter->run, call, "%s", failure_reason);
    return !failure_reason;
}

Nodes inline_fused_body(Rewriter *rewriter, Node *node) {
    const Node *results = node->bodies->output;
    for (uint32_t i = 0; i < node->output_count; i++)
        if (node->outputs[i].info.type) value_set_info(node_get_operand(results, i), node->outputs[i].info);
    return inline_body(rewriter, node->bodies);
}

bool inline_decomposed_kernel(Rewriter *rewriter, LoopContext *loops, Node *node) {
    bool is_kernel = node_get_opcode(node) == PB_Kernel;
    TRY(!is_kernel ||
        loops_decompose_kernel(loops, node, node->bodies, rewriter->scratch, rewriter->run->error));
    Nodes members = inline_fused_body(rewriter, node);
    EACH (member, members)
        TRY(node_get_opcode(*member) != PB_Kernel || inline_decomposed_kernel(rewriter, loops, *member));
    return true;
}

bool inline_check_expansion(const Node *call, HashMap *memo, Error *error) {
    double node_count = node_get_callee(call) ? splice_count_inlined_nodes(node_get_callee(call), memo) : 0;
    if (isinf(node_count))
        error_set(error, ERROR_UNPROCESSABLE,
                  "the function \"%.200s\" is recursive, or nests calls more than %d deep", call->op->name,
                  MAX_SCOPE_NESTING);
    else if (node_count > MAX_NODES)
        error_set(error, ERROR_TOO_LARGE, "the function \"%.200s\" would expand to more than %d nodes",
                  call->op->name, MAX_NODES);
    return node_count <= MAX_NODES || fail_at_node(call, error);
}

// Inlined nodes get higher ids, so the loop also reaches the calls among them.
bool inline_functions(Rewriter *rewriter, CallFilter *filter, void *context, int64_t *inlined_count) {
    Graph *graph = rewriter->graph;
    HashMap sizes = hash_map_new(rewriter->run->arena);
    *inlined_count = 0;
    for (size_t id = 1; id < graph->nodes.count; id++) {
        Node *call = graph->nodes.items[id];
        if (!call || !node_get_callee(call) || scope_get_top_level(call->scope) != graph->root ||
            (filter && !filter(call, context)))
            continue;
        cancellation_check();
        TRY(inline_check_expansion(call, &sizes, rewriter->run->error));
        if (!inline_is_legal(rewriter, call)) continue;
        inline_call(rewriter, call);
        arena_clear(rewriter->scratch);
        ++*inlined_count;
    }
    if (*inlined_count) dce_remove_uncalled_functions(graph, rewriter->run->arena);
    return true;
}
