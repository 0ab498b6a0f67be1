#include "ir/plan/plan.h"

#include "ir/order.h"
#include "ir/schema/schema.h"
#include "ir/verify.h"

Node *plan_find_main(Graph *graph) {
    Nodes members = graph->may_have_passbook_ops ? scope_get_nodes(graph->root) : (Nodes){};
    EACH (node, members)
        if (node_get_opcode(*node) == PB_Main) return *node;
    return nullptr;
}

bool plan_require_compute_graph(Graph *graph, Error *error) {
    return !plan_find_main(graph) ||
           fail(error, ERROR_UNPROCESSABLE,
                "a compute graph is required, but this version is an execution graph; revert or fork to "
                "a version before \"lower\"");
}

typedef struct {
    Plan *plan;
    Arena *arena;
    Error *error;
} PlanBuilder;

static bool is_frame_complete(const ControlFrame *frame, OpCode opcode) {
    EACH (branch, frame->branches) MATCH(branch->pivot && branch->done);
    if (opcode == PB_While || opcode == PB_SubgraphCall) MATCH(frame->branches.count == 1);
    return frame->branches.count && frame->entry && frame->exit && (frame->join || opcode == PB_SubgraphCall);
}

static void add_to_frame(ControlFrame *frame, OpCode control_opcode, Node *instruction) {
    OpCode opcode = node_get_opcode(instruction);
    uint64_t index = (uint64_t)attrs_get_int(instruction->annotations, ANNOTATION_BRANCH, -1);
    PlanBranch *branch = index < frame->branches.count ? &frame->branches.items[index] : nullptr;
    if (branch && opcode == PB_BranchPivot) branch->pivot = instruction;
    if (branch && opcode == PB_BranchDone) branch->done = instruction;
    if (opcode == PB_WaitAnyone) frame->join = instruction;
    bool is_loop = control_opcode == PB_While, is_call = control_opcode == PB_SubgraphCall;
    if (opcode == (is_loop ? PB_Enter : is_call ? PB_BranchPivot : PB_SwitchNotify))
        frame->entry = instruction;
    if (opcode == (is_loop ? PB_Exit : is_call ? PB_BranchDone : PB_WaitAnyone)) frame->exit = instruction;
}

static bool build_frame(const PlanBuilder *builder, Node *control) {
    ControlFrame *frame = builder->plan->frames[control->id] = NEW(builder->arena, ControlFrame);
    frame->scope = node_find_body(control, "frame");
    for (Scope *body = control->bodies; body; body = body->next_body)
        if (body != frame->scope) PUSH(builder->arena, frame->branches, (PlanBranch){.body = body});
    Nodes members = frame->scope ? scope_get_nodes(frame->scope) : (Nodes){};
    EACH (instruction, members) add_to_frame(frame, node_get_opcode(control), *instruction);
    return is_frame_complete(frame, node_get_opcode(control)) ||
           fail(builder->error, ERROR_UNPROCESSABLE,
                "deadlock: the node's control frame lacks a kernel or a body");
}

static bool check_member(const Node *node, Error *error) {
    OpCode opcode = node_get_opcode(node);
    int64_t stream = attrs_get_int(node->annotations, ANNOTATION_STREAM, -1);
    if (node_is_operation(node) && opcode != PB_ConstData && !plan_is_instruction(opcode) &&
        !plan_is_control_flow(opcode))
        return fail(error, ERROR_UNPROCESSABLE,
                    "the node is not a kernel; add compute nodes before \"lower\"");
    unsigned output_count = schema_get_widest_limits(opcode).max_outputs;
    if (output_count != VARIADIC && node->output_count != output_count)
        return fail(error, ERROR_UNPROCESSABLE, "the node must have %u outputs, and has %u", output_count,
                    node->output_count);
    if (plan_is_instruction(opcode) && (!attrs_get_string(node->annotations, ANNOTATION_NODE, nullptr) ||
                                        !attrs_find(node->annotations, ANNOTATION_PRIORITY)))
        return fail(error, ERROR_UNPROCESSABLE,
                    "the kernel needs the marks \"node\" (the name of its compute node) and \"priority\"");
    bool needs_stream = plan_is_queued(opcode) || plan_is_event(opcode) || opcode == PB_Alloc;
    return (stream >= (needs_stream ? 0 : -1) && stream < MAX_STREAMS) ||
           fail(error, ERROR_UNPROCESSABLE, "the node needs the mark \"stream\" with a value from 0 to %d",
                MAX_STREAMS - 1);
}

static bool index_scope(const PlanBuilder *builder, Scope *scope) {
    PUSH(builder->arena, builder->plan->scopes, scope);
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) {
        cancellation_check();
        Node *node = *member;
        TRY(check_member(node, builder->error) || fail_at_node(node, builder->error));
        if (plan_is_instruction(node_get_opcode(node)))
            PUSH(builder->arena, builder->plan->instructions, node);
        if (!plan_is_control_flow(node_get_opcode(node))) continue;
        TRY(build_frame(builder, node) || fail_at_node(node, builder->error));
        for (Scope *body = node->bodies; body; body = body->next_body) TRY(index_scope(builder, body));
    }
    return true;
}

bool plan_open(Graph *graph, Arena *arena, Plan *plan, Error *error) {
    if (!plan_find_main(graph))
        return fail(error, ERROR_UNPROCESSABLE, "an execution graph is required; run \"lower\" first");
    *plan = (Plan){.graph = graph, .frames = NEW_ARRAY(arena, ControlFrame *, graph->nodes.count)};
    EACH (member, graph->root->members) {
        Node *node = *member;
        int stage = (int)node_get_opcode(node) - PB_Init;
        if (!node_is_operation(node)) continue;
        if (stage < 0 || stage >= STAGE_COUNT || plan->stages[stage] || !node->bodies ||
            node->bodies->next_body) {
            error_set(error, ERROR_UNPROCESSABLE,
                      "the root holds only one Init, Main and DeInit, with a body each");
            return fail_at_node(node, error);
        }
        plan->stages[stage] = node;
    }
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        if (!plan->stages[stage])
            return fail(error, ERROR_UNPROCESSABLE, "the root lacks %s",
                        schema_get_signature(PB_Init + stage)->name);
        TRY(index_scope(&(PlanBuilder){.plan = plan, .arena = arena, .error = error},
                        plan->stages[stage]->bodies));
    }
    return true;
}

bool plan_open_scheduled(Graph *graph, Arena *arena, Plan *plan, Error *error) {
    TRY(plan_open(graph, arena, plan, error));
    bool is_scheduled = true;
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        is_scheduled &=
            attrs_find_list(plan->stages[stage]->annotations, ANNOTATION_START, ATTR_INT) != nullptr;
    EACH (instruction, plan->instructions)
        is_scheduled &=
            attrs_find_list((*instruction)->annotations, ANNOTATION_SUCCESSORS, ATTR_INT) != nullptr;
    return is_scheduled ||
           fail(error, ERROR_UNPROCESSABLE, "the execution graph is not scheduled; run \"schedule\" first");
}

int plan_get_stage(const Plan *plan, const Scope *scope) {
    while (scope->owner->scope != plan->graph->root) scope = scope->owner->scope;
    return (int)node_get_opcode(scope->owner) - PB_Init;
}

// Returns the value that `value` aliases directly, or nullptr.
static const Value *get_aliased_value(const Value *value) {
    const Node *node = value->node, *owner = node->scope->owner;
    if (node->outer) return node->outer->value;
    if (node_get_opcode(node) == PB_Init) return node_get_operand(node->bodies->output, (size_t)value->port);
    uint64_t index = (uint64_t)attrs_get_int(node->attrs, "index", -1);
    bool is_variable = node_get_opcode(node) == OP_Data && owner && node_get_opcode(owner) == PB_While;
    return is_variable && index < owner->output_count ? &owner->outputs[index] : nullptr;
}

const Value *plan_resolve_alias(const Value *value) {
    while (value && get_aliased_value(value)) value = get_aliased_value(value);
    return value;
}
