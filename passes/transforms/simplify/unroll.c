// unroll: replaces a Loop or Scan whose trip count is a constant of at most the parameter "unroll" by that
// many copies of its body.
#include "ir/order.h"
#include "rewrite/inline.h"
#include "transforms/simplify/rules.h"

static constexpr int MAX_NODES_AFTER_UNROLLING = MAX_NODES / 4;

// A Loop's operands, body inputs and body results start with control values. The carried values follow, and
// then a Scan's inputs and the scan outputs.
typedef struct {
    Rewriter *rewriter;
    Node *node;
    OpContext context;
    Scope *body;
    Nodes inputs;           // of the body
    uint32_t first_input;   // the index of the first carried value among the operands and `inputs`
    uint32_t first_result;  // likewise, among the results of the body
    uint32_t carried_count; // the number of carried values
    int64_t trip_count;
} Unrolling;

static bool is_true(Rewriter *rewriter, const Value *condition) {
    double value;
    return abstract_value_get_scalar(rewriter->analysis, abstract_value_get(condition), &value) && value != 0;
}

// ONNX Runtime tests the body's condition even if the Loop has no condition operand.
static bool read_loop(Unrolling *loop) {
    const Node *node = loop->node;
    const Expr *trip_count = op_get_scalar_input(&loop->context, 0);
    MATCH(sym_is_constant(trip_count) && node->operand_count >= 2 && loop->body->output->operand_count &&
          (!node_get_operand(node, 1) || is_true(loop->rewriter, node_get_operand(node, 1))));
    loop->first_input = 2;
    loop->first_result = 1;
    loop->carried_count = node->operand_count - 2;
    loop->trip_count = MAX(trip_count->constant, 0);
    const Value *condition = node_get_operand(loop->body->output, 0);
    while (rewriter_match_producer(loop->rewriter, condition, OP_Identity))
        condition = node_get_operand(condition->node, 0);
    return loop->trip_count <= 1 || condition == loop->inputs.items[1]->outputs ||
           is_true(loop->rewriter, condition);
}

static bool read_scan(Unrolling *loop) {
    const Node *node = loop->node;
    int64_t scan_input_count = attrs_get_int(node->attrs, "num_scan_inputs", 0);
    MATCH(loop->context.opset >= 9 && scan_input_count >= 1 && scan_input_count <= node->operand_count &&
          rewriter_can_create_op(loop->rewriter, OP_Gather));
    loop->carried_count = node->operand_count - (uint32_t)scan_input_count;
    for (uint32_t i = 0; i < scan_input_count; i++) {
        const Expr *length = abstract_value_get_dim(op_get_input(&loop->context, loop->carried_count + i),
                                                    op_read_scan_axis(&loop->context, "scan_input_axes", i));
        MATCH(sym_is_constant(length) && (!i || length->constant == loop->trip_count));
        loop->trip_count = length->constant;
    }
    return true;
}

// Returns the non-negative axis of scan output `port`, or -1 if it is unknown.
static int get_output_axis(const Unrolling *loop, uint32_t port) {
    int64_t listed = op_read_scan_axis(&loop->context, "scan_output_axes", port - loop->carried_count);
    int rank = abstract_value_get(&loop->node->outputs[port])->rank, axis;
    return !listed ? 0 : op_normalize_axis(listed, rank, &axis) ? axis : -1;
}

static bool has_supported_values(const Unrolling *loop) {
    const Node *node = loop->node, *results = loop->body->output;
    MATCH(loop->carried_count <= node->output_count && results->input_count == results->operand_count &&
          results->operand_count == loop->first_result + node->output_count);
    // A Loop converts between an optional and its element.
    for (uint32_t i = loop->first_input; i < node->operand_count; i++) {
        const Type *declared = loop->inputs.items[i]->outputs->info.type;
        TypeKind kind = op_get_input(&loop->context, i)->kind;
        MATCH((kind == TYPE_TENSOR || kind == TYPE_SEQUENCE) &&
              (!declared || declared->kind != TYPE_OPTIONAL));
    }
    for (uint32_t port = loop->carried_count; port < node->output_count; port++)
        MATCH(loop->trip_count && get_output_axis(loop, port) >= 0 &&
              rewriter_can_create_op(loop->rewriter, OP_Unsqueeze) &&
              rewriter_can_create_op(loop->rewriter, OP_Concat));
    return true;
}

// Returns why the body cannot be copied, or nullptr.
static const char *get_copy_failure_reason(const Unrolling *loop) {
    Rewriter *rewriter = loop->rewriter;
    if (effect_classify_node(&rewriter->effects, loop->node) != EFFECT_NONE)
        return "its body has a random or unknown operator";
    Scopes scopes = scope_list_subtree(loop->body, rewriter->scratch);
    double node_count = loop->node->operand_count + loop->node->output_count;
    EACH (scope, scopes) {
        Nodes nodes = scope_get_nodes(*scope);
        node_count += (double)nodes.count;
        EACH (node, nodes)
            if (rewriter_is_protected(rewriter, *node)) return "its body has a kept or pinned node";
    }
    if ((double)rewriter->graph->node_count + node_count * (double)loop->trip_count >
        MAX_NODES_AFTER_UNROLLING)
        return arena_printf(rewriter->scratch, "the graph would exceed %d nodes", MAX_NODES_AFTER_UNROLLING);
    return nullptr;
}

// Returns the position along the scan axis that `iteration` reads or writes.
static int64_t get_scan_position(const Unrolling *loop, const char *directions, uint32_t index,
                                 int64_t iteration) {
    const Attr *listed = attrs_find_list(loop->node->attrs, directions, ATTR_INT);
    return listed && index < listed->count && listed->ints[index] ? loop->trip_count - 1 - iteration
                                                                  : iteration;
}

// Sets the arguments of `iteration` that are not carried.
static void emit_arguments(const Unrolling *loop, int64_t iteration, Value **arguments) {
    Rewriter *rewriter = loop->rewriter;
    Node *node = loop->node;
    // Runtimes give the counter and the condition the rank that the body declares.
    for (uint32_t i = 0; i < loop->first_input; i++)
        arguments[i] = rewriter_emit_constant(rewriter, node, i ? DT_BOOL : DT_INT64,
                                              abstract_value_get(loop->inputs.items[i]->outputs)->rank > 0,
                                              &(int64_t){1}, &(int64_t){i ? 1 : iteration});
    for (uint32_t i = loop->first_input + loop->carried_count, index = 0; i < node->operand_count;
         i++, index++) {
        int64_t position = get_scan_position(loop, "scan_input_directions", index, iteration),
                axis = op_read_scan_axis(&loop->context, "scan_input_axes", index);
        if (axis < 0) axis += op_get_input(&loop->context, i)->rank;
        Value *indices = rewriter_emit_constant(rewriter, node, DT_INT64, 0, nullptr, &position);
        arguments[i] =
            rewriter_emit_node(rewriter, node, OP_Gather, rewriter_make_int_attrs(rewriter, "axis", axis),
                               VALUES(node_get_operand(node, i), indices));
    }
}

static Value *emit_unsqueeze(const Unrolling *loop, Value *value, int64_t axis) {
    Node *unsqueeze = node_add(loop->node, OP_Unsqueeze, nullptr, &value, 1, 1);
    rewriter_set_list_operand(loop->rewriter, unsqueeze, "axes", &axis, 1);
    return rewriter_notify_inserted(loop->rewriter, unsqueeze)->outputs;
}

// Emits every iteration, and returns the replacements of the node's outputs.
static Value **emit_iterations(const Unrolling *loop) {
    Rewriter *rewriter = loop->rewriter;
    Node *node = loop->node;
    Value **arguments = NEW_ARRAY(rewriter->scratch, Value *, node->operand_count),
          **carried = arguments + loop->first_input,
          **results = NEW_ARRAY(rewriter->scratch, Value *, node->output_count),
          **slices = NEW_ARRAY(rewriter->scratch, Value *, node->output_count * loop->trip_count);
    for (uint32_t i = 0; i < loop->carried_count; i++)
        carried[i] = node_get_operand(node, loop->first_input + i);
    for (int64_t iteration = 0; iteration < loop->trip_count; iteration++) {
        emit_arguments(loop, iteration, arguments);
        Splice copy = splice_copy_body(loop->body, arguments, rewriter->scratch);
        EACH (copied, copy.nodes) rewriter_notify_inserted(rewriter, *copied);
        for (uint32_t port = 0; port < node->output_count; port++) {
            Value *result = copy.results[loop->first_result + port];
            if (port < loop->carried_count) {
                carried[port] = result;
                continue;
            }
            int64_t position =
                get_scan_position(loop, "scan_output_directions", port - loop->carried_count, iteration);
            slices[port * loop->trip_count + position] =
                emit_unsqueeze(loop, result, get_output_axis(loop, port));
        }
    }
    for (uint32_t port = 0; port < node->output_count; port++)
        results[port] =
            port < loop->carried_count
                ? carried[port]
                : rewriter_emit_node(rewriter, node, OP_Concat,
                                     rewriter_make_int_attrs(rewriter, "axis", get_output_axis(loop, port)),
                                     slices + port * loop->trip_count, (size_t)loop->trip_count);
    return results;
}

static bool unroll_loop(Rewriter *rewriter, Node *node) {
    int64_t max_trip_count = pass_get_integer(rewriter->run, "unroll");
    Unrolling loop = {.rewriter = rewriter,
                      .node = node,
                      .context = op_make_context(rewriter->analysis, node),
                      .body = node_find_body(node, "body")};
    MATCH(max_trip_count && loop.body && scope_get_top_level(node->scope) == rewriter->graph->root);
    loop.inputs = scope_list_inputs(loop.body, rewriter->scratch);
    MATCH(loop.inputs.count == node->operand_count &&
          (node_get_opcode(node) == OP_Loop ? read_loop(&loop) : read_scan(&loop)) &&
          loop.trip_count <= max_trip_count && has_supported_values(&loop));
    const char *reason = get_copy_failure_reason(&loop);
    if (reason && !rewriter->iteration_count)
        pass_emit_remark(rewriter->run, node, "the loop is not unrolled: %s", reason);
    MATCH(!reason);
    inline_replace_node(rewriter, node, (Splice){.results = emit_iterations(&loop)});
    return true;
}

const Rule unroll_rule = {.name = "unroll", .ops = OPS(OP_Loop, OP_Scan), .apply = unroll_loop};
