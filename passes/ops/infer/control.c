// Shape rules of branches, loops and calls. Abstract values enter a body through its inputs, and return
// through its outputs.
#include "ir/order.h"
#include "ops/infer/rules.h"

// Nested loops multiply the fixpoint iterations, so loops below MAX_FIXPOINT_DEPTH treat their carried shapes
// as unknown.
constexpr int MAX_FIXPOINT_ITERATIONS = 4;
constexpr int MAX_FIXPOINT_DEPTH = 4;

static const AbstractValue *get_body_result(const Scope *body, size_t index) {
    return abstract_value_get(node_get_operand(body->output, index));
}

static void set_body_input(Analysis *analysis, Nodes inputs, size_t index, AbstractValue abstract_value) {
    if (index < inputs.count)
        inputs.items[index]->outputs->pass_data = CLONE(analysis->arena, &abstract_value, 1);
}

// Lists the inputs of `body` and resets them to unknown. Returns `body`, which may be nullptr.
static Scope *prepare_body(const OpContext *context, Scope *body, Nodes *inputs) {
    if (!body) return nullptr;
    analysis_clear_inputs(context->analysis, body);
    *inputs = scope_list_inputs(body, context->analysis->arena);
    return body;
}

void infer_if(OpContext *context) {
    Analysis *analysis = context->analysis;
    Scope *branches[] = {node_find_body(context->node, "else_branch"),
                         node_find_body(context->node, "then_branch")};
    double condition;
    Nodes inputs;
    for (int i = 0; i < 2; i++) {
        if (!prepare_body(context, branches[i], &inputs)) return;
        analysis->infer_scope(analysis, branches[i]);
    }
    bool is_decided = abstract_value_get_scalar(analysis, op_get_input(context, 0), &condition);
    for (uint32_t i = 0; i < context->node->output_count; i++)
        context->outputs[i] = is_decided ? *get_body_result(branches[condition != 0], i)
                                         : abstract_value_join(analysis, get_body_result(branches[0], i),
                                                               get_body_result(branches[1], i));
}

// The operands after the branch index are the inputs of each branch.
void infer_case(OpContext *context) {
    Analysis *analysis = context->analysis;
    for (Scope *body = context->node->bodies; body; body = body->next_body) {
        Nodes inputs;
        prepare_body(context, body, &inputs);
        for (size_t i = 0; i < inputs.count; i++)
            set_body_input(
                analysis, inputs, i,
                *op_get_input(context, 1 + (size_t)attrs_get_int(inputs.items[i]->attrs, "index", 0)));
        analysis->infer_scope(analysis, body);
        for (uint32_t i = 0; i < context->node->output_count; i++)
            context->outputs[i] =
                body == context->node->bodies
                    ? *get_body_result(body, i)
                    : abstract_value_join(analysis, &context->outputs[i], get_body_result(body, i));
    }
}

// Returns whether `assumed` subsumes `next`. A symbol with an id above `max_symbol_id` represents any size.
static bool is_subsumed_value(const AbstractValue *next, const AbstractValue *assumed,
                              uint32_t max_symbol_id) {
    if (assumed->kind == TYPE_OTHER) return true;
    MATCH(assumed->kind == next->kind && (assumed->rank < 0 || assumed->rank == next->rank));
    for (int i = 0; i < assumed->rank; i++)
        MATCH(assumed->dims[i] == next->dims[i] || assumed->dims[i]->max_symbol_id > max_symbol_id);
    return !next->item || (assumed->item && is_subsumed_value(next->item, assumed->item, max_symbol_id));
}

// The loop-carried values of a Loop, While or Scan.
typedef struct {
    Scope *body;
    Nodes inputs;           // of `body`
    size_t first;           // the index of the first carried value among the operands, and among `inputs`
    size_t count;           // of the carried values
    size_t first_result;    // the index of the first carried value among the body's outputs
    uint32_t max_symbol_id; // a symbol with a higher id is local to one iteration
} LoopState;

// Infers the body once, and widens the carried values. Returns whether they are a fixpoint.
static bool infer_iteration(OpContext *context, const LoopState *loop) {
    Analysis *analysis = context->analysis;
    bool is_fixpoint = true;
    for (size_t i = 0; i < loop->count; i++)
        set_body_input(analysis, loop->inputs, loop->first + i, context->outputs[i]);
    analysis->infer_scope(analysis, loop->body);
    for (size_t i = 0; i < loop->count; i++) {
        const AbstractValue *next = get_body_result(loop->body, loop->first_result + i);
        if (is_subsumed_value(next, &context->outputs[i], loop->max_symbol_id)) continue;
        AbstractValue joined = abstract_value_join(analysis, &context->outputs[i], next);
        context->outputs[i] = abstract_value_widen(analysis, &joined, loop->max_symbol_id);
        is_fixpoint = false;
    }
    return is_fixpoint;
}

// Assumes that the carried shapes keep their initial sizes, and widens each size that an iteration changes.
static void compute_fixpoint(OpContext *context, const LoopState *loop) {
    Analysis *analysis = context->analysis;
    int remaining_iterations =
        analysis->depth > MAX_FIXPOINT_DEPTH || analysis->step_budget < 0 ? 0 : MAX_FIXPOINT_ITERATIONS;
    for (size_t i = 0; i < loop->count; i++)
        context->outputs[i] =
            abstract_value_widen(analysis, op_get_input(context, loop->first + i), UINT32_MAX);
    for (;; remaining_iterations--) {
        for (size_t i = 0; i < loop->count && !remaining_iterations; i++)
            context->outputs[i] =
                context->outputs[i].kind == TYPE_TENSOR
                    ? (AbstractValue){.kind = TYPE_TENSOR, .dtype = context->outputs[i].dtype, .rank = -1}
                    : *abstract_value_get(nullptr);
        if (infer_iteration(context, loop) || !remaining_iterations) break;
    }
    for (size_t i = 0; i < loop->count; i++)
        context->outputs[i] = abstract_value_widen(analysis, &context->outputs[i], loop->max_symbol_id);
}

// Infers a scan output: one slice per iteration, stacked along `axis`.
static void infer_scan_output(OpContext *context, const LoopState *loop, size_t port, int64_t axis,
                              const Expr *trip_count) {
    AbstractValue slice = abstract_value_widen(
        context->analysis, get_body_result(loop->body, loop->first_result + port), loop->max_symbol_id);
    int stack_axis;
    bool is_known = slice.rank >= 0 && op_normalize_axis(axis, slice.rank + 1, &stack_axis);
    AbstractValue *output = op_set_output(context, port, slice.dtype, is_known ? slice.rank + 1 : -1);
    for (int i = 0; is_known && i < output->rank; i++)
        output->dims[i] = i == stack_axis ? trip_count : slice.dims[i - (i > stack_axis)];
}

// Returns the trip count, or nullptr if a condition may end the loop early.
static const Expr *get_exact_trip_count(const OpContext *context, const LoopState *loop) {
    double condition = 1;
    if (op_has_input(context, 1) &&
        (!abstract_value_get_scalar(context->analysis, op_get_input(context, 1), &condition) ||
         condition == 0))
        return nullptr;
    const Value *next_condition = node_get_operand(loop->body->output, 0);
    while (next_condition && node_get_opcode(next_condition->node) == OP_Identity)
        next_condition = node_get_operand(next_condition->node, 0);
    bool is_forwarded =
        next_condition && loop->inputs.count > 1 && next_condition->node == loop->inputs.items[1];
    bool always_continues =
        is_forwarded ||
        (abstract_value_get_scalar(context->analysis, abstract_value_get(next_condition), &condition) &&
         condition != 0);
    return always_continues ? sym_make_max(context->symbols, op_get_scalar_input(context, 0),
                                           op_make_constant_dim(context, 0))
                            : nullptr;
}

void infer_loop(OpContext *context) {
    const Node *node = context->node;
    LoopState loop = {.first = 2,
                      .count = MIN(MAX(node->operand_count, 2) - 2, node->output_count),
                      .first_result = 1,
                      .max_symbol_id = context->symbols->last_id};
    loop.body = prepare_body(context, node_find_body(node, "body"), &loop.inputs);
    if (!loop.body) return;
    // Runtimes give the counter and the condition the rank that the body declares.
    for (size_t i = 0; i < MIN(loop.inputs.count, 2); i++)
        set_body_input(
            context->analysis, loop.inputs, i,
            abstract_value_from_type(context->analysis, loop.inputs.items[i]->outputs->info.type, false));
    compute_fixpoint(context, &loop);
    const Expr *trip_count = context->trip_count = get_exact_trip_count(context, &loop);
    for (size_t port = loop.count; port < node->output_count; port++) {
        infer_scan_output(context, &loop, port, 0, trip_count);
        // After zero iterations, a runtime can take the other sizes only from the declared type.
        const Value *slice = node_get_operand(loop.body->output, 1 + port);
        const ValueInfo *declared = slice ? loop.body->output->inputs[1 + port].info : nullptr;
        bool is_declared = declared && type_count_elements(declared->type) >= 0;
        if (!is_declared && !sym_is_at_least_constant(context->symbols, trip_count, 1))
            op_set_output(context, port, context->outputs[port].dtype, -1);
    }
}

// Every operand is carried, and is an input of both "cond" and "body".
void infer_while(OpContext *context) {
    LoopState loop = {.count = MIN(context->node->operand_count, context->node->output_count),
                      .max_symbol_id = context->symbols->last_id};
    Nodes inputs;
    Scope *condition = prepare_body(context, node_find_body(context->node, "cond"), &inputs);
    loop.body = prepare_body(context, node_find_body(context->node, "body"), &loop.inputs);
    if (!condition || !loop.body || inputs.count != loop.count || loop.inputs.count != loop.count) return;
    compute_fixpoint(context, &loop);
    for (size_t i = 0; i < loop.count; i++)
        set_body_input(context->analysis, inputs, i,
                       abstract_value_widen(context->analysis, &context->outputs[i], loop.max_symbol_id));
    context->analysis->infer_scope(context->analysis, condition);
}

void infer_scan(OpContext *context) {
    const Node *node = context->node;
    int64_t scan_input_count = attrs_get_int(context->attrs, "num_scan_inputs", 0);
    LoopState loop = {.max_symbol_id = context->symbols->last_id};
    loop.body = prepare_body(context, node_find_body(node, "body"), &loop.inputs);
    // Opset 8 has a batch axis in front of everything.
    if (!loop.body || context->opset < 9 || scan_input_count < 1 || scan_input_count > node->operand_count ||
        node->operand_count - scan_input_count > node->output_count)
        return;
    loop.count = node->operand_count - (size_t)scan_input_count;
    const Expr *trip_count = nullptr;
    for (size_t i = loop.count; i < node->operand_count; i++) {
        AbstractValue slice = abstract_value_widen(context->analysis, op_get_input(context, i), UINT32_MAX);
        int axis;
        if (!op_normalize_axis(op_read_scan_axis(context, "scan_input_axes", i - loop.count), slice.rank,
                               &axis))
            continue;
        op_require_equal(context, "the lengths of the scanned axes", trip_count, slice.dims[axis]);
        trip_count = op_merge_dims(trip_count, slice.dims[axis]);
        memmove(&slice.dims[axis], &slice.dims[axis + 1], (size_t)(--slice.rank - axis) * sizeof *slice.dims);
        set_body_input(context->analysis, loop.inputs, i, slice);
    }
    context->trip_count = trip_count;
    compute_fixpoint(context, &loop);
    for (size_t port = loop.count; port < node->output_count; port++)
        infer_scan_output(context, &loop, port,
                          op_read_scan_axis(context, "scan_output_axes", port - loop.count), trip_count);
}

void infer_sequence_map(OpContext *context) {
    Analysis *analysis = context->analysis;
    Nodes inputs;
    Scope *body = prepare_body(context, node_find_body(context->node, "body"), &inputs);
    if (!body) return;
    for (uint32_t i = 0; i < context->node->operand_count; i++)
        set_body_input(analysis, inputs, i,
                       op_get_input(context, i)->kind == TYPE_SEQUENCE
                           ? infer_sequence_element(analysis, op_get_input(context, i))
                           : *op_get_input(context, i));
    analysis->infer_scope(analysis, body);
    for (uint32_t i = 0; i < context->node->output_count; i++) {
        AbstractValue item = abstract_value_widen(analysis, get_body_result(body, i), UINT32_MAX);
        context->outputs[i] = (AbstractValue){
            .kind = TYPE_SEQUENCE, .dtype = item.dtype, .rank = -1, .item = CLONE(analysis->arena, &item, 1)};
    }
}

// A function stores the abstract values of its latest call, so a recursive call cannot be analysed.
static bool can_analyse_call(const OpContext *context, const Scope *function) {
    for (const ActiveCall *call = context->analysis->calls; call; call = call->caller)
        MATCH(call->function != function);
    return function != scope_get_top_level(context->node->scope) &&
           context->analysis->depth < MAX_SCOPE_NESTING && context->analysis->step_budget > 0;
}

void infer_call(OpContext *context) {
    static const Attrs no_attrs;
    Analysis *analysis = context->analysis;
    Nodes inputs;
    Scope *callee = node_get_callee(context->node);
    if (!can_analyse_call(context, callee) || !prepare_body(context, callee, &inputs)) return;
    for (size_t i = 0; i < inputs.count; i++) set_body_input(analysis, inputs, i, *op_get_input(context, i));
    const Attrs *caller_attrs = analysis->call_attrs,
                *call_attrs = attrs_merge(analysis->arena, callee->info->defaults, context->attrs);
    ActiveCall call = {
        .function = callee, .caller = analysis->calls, .is_unconditional = op_is_unconditional(context)};
    analysis->call_attrs = call_attrs ? call_attrs : &no_attrs;
    analysis->calls = &call;
    analysis->infer_scope(analysis, callee);
    analysis->call_attrs = caller_attrs;
    analysis->calls = call.caller;
    for (uint32_t i = 0; i < context->node->output_count; i++)
        context->outputs[i] = *get_body_result(callee, i);
}

void infer_partition(OpContext *context) {
    Scope *body = context->node->bodies;
    Nodes inputs = scope_list_inputs(body, context->analysis->arena);
    EACH (input, inputs) (*input)->outputs->pass_data = value_get_outer((*input)->outputs)->pass_data;
    context->analysis->infer_scope(context->analysis, body);
    for (uint32_t i = 0; i < context->node->output_count; i++)
        context->outputs[i] = *get_body_result(body, i);
}
