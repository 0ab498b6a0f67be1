// Inlines the calls that do not lower to one launch. Their members inherit the call's stream and events.
#include "backend/lower/convert.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "rewrite/dead_code.h"
#include "rewrite/inline.h"

static void copy_annotation(const Attrs *annotations, const char *name, Node *target) {
    const Attr *annotation = attrs_find(annotations, name);
    if (annotation) node_set_annotation(target, *annotation);
}

static bool expand_call(Rewriter *rewriter, Node *call, Nodes *members) {
    int stream, member_stream;
    TRY(placement_read_stream(call, &stream, rewriter->run->error));
    const Attrs *annotations = call->annotations;
    Node *first = nullptr, *last = nullptr;
    // Keeps the events if the call has no members.
    Node *placeholder = node_add(call, OP_NoOp, nullptr, nullptr, 0, 0);
    node_set_name(placeholder, call->name);
    *members =
        node_get_opcode(call) == OP_Call ? inline_call(rewriter, call) : inline_fused_body(rewriter, call);
    EACH (member, *members) {
        if (!node_is_operation(*member)) continue;
        first = first ? first : *member;
        last = *member;
        TRY(placement_read_stream(last, &member_stream, rewriter->run->error));
        if (member_stream < 0 && stream >= 0)
            node_set_annotation(last, attr_from_int(rewriter->graph->arena, ANNOTATION_STREAM, stream));
    }
    copy_annotation(annotations, ANNOTATION_WAITS, first ? first : placeholder);
    copy_annotation(annotations, ANNOTATION_SENDS, last ? last : placeholder);
    if (first) node_remove(placeholder);
    arena_clear(rewriter->scratch);
    return true;
}

static bool check_call(Rewriter *rewriter, const Node *call, HashMap *sizes) {
    Error *error = rewriter->run->error;
    const char *failure_reason = splice_get_failure_reason(call, rewriter->scratch);
    if (failure_reason)
        error_set(error, ERROR_UNPROCESSABLE, "the call cannot be inlined: %s", failure_reason);
    TRY((!failure_reason && lower_check_converter_name(call, error)) || fail_at_node(call, error));
    return inline_check_expansion(call, sizes, error);
}

// Also inlines within partitions that are compiled as a unit, so that a plan needs no functions.
static bool expand_functions(Rewriter *rewriter) {
    HashMap sizes = hash_map_new(rewriter->arena);
    Nodes pending = {}, members;
    scope_append_nodes(rewriter->arena, &pending, rewriter->graph->root);
    for (size_t i = 0; i < pending.count; i++) {
        cancellation_check();
        Node *node = pending.items[i];
        if (node_get_opcode(node) == OP_Call) {
            TRY(check_call(rewriter, node, &sizes) && expand_call(rewriter, node, &members));
            EACH (member, members) PUSH(rewriter->arena, pending, *member);
        }
        for (Scope *body = node->bodies; body; body = body->next_body)
            scope_append_nodes(rewriter->arena, &pending, body);
    }
    dce_remove_uncalled_functions(rewriter->graph, rewriter->arena);
    return true;
}

// Returns the member that prevents compiling a partition as a unit, or nullptr.
static const Node *find_blocking_node(Scope *body) {
    Nodes members = scope_get_nodes(body);
    EACH (member, members) {
        const Node *node = *member, *inner = nullptr;
        for (uint32_t i = 0; i < node->output_count; i++)
            if (node->outputs[i].name->size &&
                abstract_value_count_elements(abstract_value_get(&node->outputs[i])) < 0)
                return node;
        for (Scope *nested_body = node_is_fused(node) ? nullptr : node->bodies; nested_body && !inner;
             nested_body = nested_body->next_body)
            inner = find_blocking_node(nested_body);
        if (inner || placement_is_collective(node)) return inner ? inner : node;
    }
    return nullptr;
}

static bool needs_expansion(PassRun *run, Node *node) {
    if (placement_find_hint(node, "lowering") || !node->bodies) return false;
    if (node_get_opcode(node) != OP_PartitionedCall) return node_get_opcode(node) == PB_FusedGraph;
    const Node *blocking_node = find_blocking_node(node->bodies);
    if (blocking_node)
        pass_emit_remark(run, node, "the partition's members are launched separately, because \"%s\" %s",
                         node_get_label(blocking_node),
                         placement_is_collective(blocking_node) ? "is a collective" : "has no static shape");
    return blocking_node;
}

bool lower_expand_calls(Lowering *lowering) {
    Rewriter rewriter = rewriter_new(lowering->run);
    TRY(expand_functions(&rewriter));
    lowering->placement = placement_analyse_graph(lowering->run, lowering->arena);
    Nodes pending = {}, members;
    bool has_changed = false;
    scope_append_nodes(rewriter.arena, &pending, lowering->graph->root);
    for (size_t i = 0; i < pending.count; i++) {
        cancellation_check();
        Node *node = pending.items[i];
        for (Scope *body = placement_get_control_flow(node) ? node->bodies : nullptr; body;
             body = body->next_body)
            scope_append_nodes(rewriter.arena, &pending, body);
        if (!needs_expansion(lowering->run, node)) continue;
        TRY(expand_call(&rewriter, node, &members));
        EACH (member, members) PUSH(rewriter.arena, pending, *member);
        has_changed = true;
    }
    if (has_changed) lowering->placement = placement_analyse_graph(lowering->run, lowering->arena);
    arena_clear(rewriter.arena);
    return true;
}
