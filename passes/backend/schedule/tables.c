#include "backend/schedule/tables.h"

typedef struct {
    const Plan *plan;
    Arena *arena;
    ScheduleTables tables;
    const PlanBranch **branches; // by the scope id of their body
    bool *has_successor;         // by node id
    Nodes pending;               // the search stack
} TableBuilder;

static bool is_scheduled(const Node *node) {
    return plan_is_instruction(node_get_opcode(node)) || plan_is_control_flow(node_get_opcode(node));
}

static Node *get_entry_instruction(const TableBuilder *builder, Node *node) {
    return plan_is_control_flow(node_get_opcode(node)) ? builder->plan->frames[node->id]->entry : node;
}

static Node *get_exit_instruction(const TableBuilder *builder, Node *node) {
    return plan_is_control_flow(node_get_opcode(node)) ? builder->plan->frames[node->id]->exit : node;
}

static void add_signal(TableBuilder *builder, Node *from, Node *to) {
    PUSH(builder->arena, builder->tables.successors[from->id], to);
    uint32_t *indegree = &builder->tables.indegree[to->id];
    *indegree = node_get_opcode(to) == PB_WaitAnyone ? 1 : *indegree + 1;
}

// Makes `to` wait for every scheduled node that `node` depends on. Returns whether there is one.
static bool add_predecessor_signals(TableBuilder *builder, Node *node, Node *to) {
    uint32_t visit_id = graph_allocate_visit_id(builder->plan->graph);
    bool has_predecessor = false;
    PUSH(builder->arena, builder->pending, node);
    while (builder->pending.count) {
        const Node *user = POP(builder->pending);
        for (uint32_t i = 0; i < user->input_count; i++) {
            Node *predecessor = user->inputs[i].value ? user->inputs[i].value->node : nullptr;
            if (!predecessor || predecessor->visit_id == visit_id) continue;
            predecessor->visit_id = visit_id;
            if (is_scheduled(predecessor)) {
                has_predecessor = builder->has_successor[predecessor->id] = true;
                add_signal(builder, get_exit_instruction(builder, predecessor), to);
            } else {
                PUSH(builder->arena, builder->pending, predecessor);
            }
        }
    }
    return has_predecessor;
}

static void add_frame_signals(TableBuilder *builder, const Node *control) {
    const ControlFrame *frame = builder->plan->frames[control->id];
    EACH (branch, frame->branches) {
        builder->branches[branch->body->id] = branch;
        add_signal(builder, branch->pivot, branch->done);
        if (node_get_opcode(control) == PB_While) add_signal(builder, branch->done, frame->join);
    }
}

static void add_scope_signals(TableBuilder *builder, Scope *scope) {
    const PlanBranch *branch = builder->branches[scope->id];
    bool is_stage = scope->owner->scope == scope->graph->root;
    EACH (member, scope->members) {
        cancellation_check();
        Node *node = *member;
        if (plan_is_control_flow(node_get_opcode(node))) add_frame_signals(builder, node);
        // A BranchDone waits for its pivot and its body, regardless of its edges.
        if (!is_scheduled(node) || node_get_opcode(node) == PB_BranchDone) continue;
        Node *entry = get_entry_instruction(builder, node);
        if (add_predecessor_signals(builder, node, entry)) continue;
        if (branch) add_signal(builder, branch->pivot, entry);
        if (is_stage)
            PUSH(builder->arena, builder->tables.start[plan_get_stage(builder->plan, scope)], entry);
    }
    if (!branch) return;
    add_predecessor_signals(builder, scope->output, branch->done);
    EACH (node, scope->members)
        if (is_scheduled(*node) && !builder->has_successor[(*node)->id])
            add_signal(builder, get_exit_instruction(builder, *node), branch->done);
}

ScheduleTables schedule_compute_tables(const Plan *plan, Arena *arena) {
    size_t id_count = plan->graph->nodes.count;
    TableBuilder builder = {.plan = plan,
                            .arena = arena,
                            .tables = {.successors = NEW_ARRAY(arena, Nodes, id_count),
                                       .indegree = NEW_ARRAY(arena, uint32_t, id_count)},
                            .branches = NEW_ARRAY(arena, const PlanBranch *, plan->graph->scopes.count),
                            .has_successor = NEW_ARRAY(arena, bool, id_count)};
    EACH (scope, plan->scopes) add_scope_signals(&builder, *scope);
    return builder.tables;
}
