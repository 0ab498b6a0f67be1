#include "transforms/fuse/cpu/candidates.h"

#include "ir/order.h"
#include "ir/schema/schema.h"
#include "rewrite/match.h"

// Bounds the search for the axis groups of a Reshape.
constexpr int MAX_KERNEL_RANK = 10;
constexpr int MAX_OPERAND_COUNT = 32;

static bool has_opcode(const Node *node, const OpCode *opcodes) {
    while (*opcodes != OP_Unknown && *opcodes != node_get_opcode(node)) opcodes++;
    return *opcodes != OP_Unknown;
}

bool candidates_is_view(const Node *node) {
    return has_opcode(node, OPS(OP_Reshape, OP_Flatten, OP_Squeeze, OP_Unsqueeze, OP_Identity));
}

bool candidates_is_movement(const Node *node) {
    return candidates_is_view(node) || has_opcode(node, OPS(OP_Transpose, OP_Slice, OP_Split, OP_Expand));
}

LoopReductionKind candidates_find_reduction(OpCode opcode) {
    LoopReductionKind kind = 0;
    while (kind < LOOP_REDUCTION_COUNT && loops_reductions[kind].opcode != opcode) kind++;
    return kind;
}

static bool is_reduction(const Node *node) {
    return candidates_find_reduction(node_get_opcode(node)) < LOOP_REDUCTION_COUNT;
}

bool candidates_is_parameter(const Node *node, uint32_t index) {
    return has_opcode(node, OPS(OP_Range, OP_ConstantOfShape)) ||
           (index && (candidates_is_movement(node) || is_reduction(node)));
}

int candidates_count_reduced_axes(Analysis *analysis, const Node *node) {
    OpContext context = op_make_context(analysis, (Node *)node);
    int rank = op_get_input(&context, 0)->rank, count = 0;
    bool is_reduced[MAX_RANK];
    if (!op_read_reduced_axes(&context, rank, is_reduced)) return 0;
    for (int axis = 0; axis < rank; axis++) {
        if (count && !is_reduced[axis]) return 0;
        count += is_reduced[axis];
    }
    return count;
}

static bool has_kernel_type(const Value *value) {
    static const bool is_listed[] = {[DT_FLOAT32] = true, [DT_FLOAT16] = true, [DT_FLOAT64] = true,
                                     [DT_BOOL] = true,    [DT_INT8] = true,    [DT_INT16] = true,
                                     [DT_INT32] = true,   [DT_INT64] = true,   [DT_UINT8] = true};
    const AbstractValue *tensor = abstract_value_get(value);
    return tensor->kind == TYPE_TENSOR && (size_t)tensor->dtype < COUNT_OF(is_listed) &&
           is_listed[tensor->dtype] && tensor->rank >= 0 && tensor->rank <= MAX_KERNEL_RANK;
}

static bool has_known_elements(Analysis *analysis, const Value *value) {
    const AbstractValue *tensor = abstract_value_get(value);
    const Expr **elements = abstract_value_get_elements(analysis, tensor);
    int64_t count = abstract_value_count_elements(tensor);
    MATCH(elements && tensor->rank <= 1 && count <= MAX_KERNEL_RANK * 2);
    for (int64_t i = 0; i < count; i++) MATCH(elements[i]);
    return true;
}

static bool has_supported_ports(Analysis *analysis, const Node *node) {
    MATCH(!node->bodies && node->operand_count && node->operand_count <= MAX_OPERAND_COUNT &&
          node_get_operand(node, 0) &&
          node->operand_count <= schema_get_widest_limits(node_get_opcode(node)).max_inputs);
    MATCH(node->output_count == 1 || (node_get_opcode(node) == OP_Split && node->output_count &&
                                      node->output_count <= MAX_OPERAND_COUNT));
    for (uint32_t i = 0; i < node->output_count; i++)
        MATCH(node->outputs[i].name->size && has_kernel_type(&node->outputs[i]));
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Value *operand = node_get_operand(node, i);
        if (candidates_is_parameter(node, i))
            MATCH(!operand || has_known_elements(analysis, operand));
        else
            MATCH(operand ? has_kernel_type(operand) : node_get_opcode(node) == OP_Clip);
    }
    return true;
}

static bool has_kernel_operator(const Node *node) {
    return (loops_supports_operator(node_get_opcode(node)) || candidates_is_movement(node) ||
            is_reduction(node) ||
            has_opcode(node, OPS(OP_Gather, OP_GatherND, OP_Range, OP_ConstantOfShape))) &&
           domain_equal(node->op->domain, "") && op_get_info(node)->infer;
}

// Returns why no kernel can express `node`, whose operator is supported, or nullptr.
static const char *find_unsupported_reason(Analysis *analysis, const Node *node) {
    if (scope_get_opset(node->scope, "") < CANDIDATES_MIN_OPSET) return "the target \"cpu\" needs opset 11";
    if (!has_supported_ports(analysis, node))
        return "a dtype, a rank or an operand that gives sizes is unknown, or not supported in a kernel";
    DType dtype = abstract_value_get_result(node)->dtype;
    if (is_reduction(node) && !(dtype_is_float(dtype) && candidates_count_reduced_axes(analysis, node)))
        return "only floating-point reductions of the trailing axes are fused";
    if (attrs_get_int(node->attrs, "batch_dims", 0))
        return "a GatherND with batch axes is not supported in a kernel";
    return node_get_opcode(node) == OP_Range && dtype != DT_INT64 ? "only a Range of int64 is fused"
                                                                  : nullptr;
}

bool candidates_is_supported(Analysis *analysis, const Node *node) {
    return has_kernel_operator(node) && !find_unsupported_reason(analysis, node);
}

bool candidates_has_known_result(const Node *node) {
    return node->output_count &&
           (abstract_value_get_result(node)->literal || abstract_value_get_result(node)->elements);
}

Candidates candidates_new(Rewriter *rewriter, Scope *scope) {
    Candidates candidates = {.rewriter = rewriter, .size_origins = hash_map_new(rewriter->arena)};
    Nodes members = scope_get_nodes(scope);
    EACH (node, members) {
        if (node_get_opcode(*node) != OP_Data || !has_kernel_type((*node)->outputs)) continue;
        const AbstractValue *input = abstract_value_get_result(*node);
        for (int axis = 0; axis < input->rank; axis++) {
            HashMapEntry *entry = hash_map_get_or_add(&candidates.size_origins, HASH_KEY(input->dims[axis]));
            SizeOrigin origin = {.value = (*node)->outputs, .axis = axis};
            if (!entry->value) entry->value = CLONE(rewriter->arena, &origin, 1);
        }
    }
    return candidates;
}

static bool is_known_size(const Expr *size, const HashMap *known, const HashMap *origins) {
    return (known && hash_map_get(known, HASH_KEY(size))) ||
           (origins && hash_map_get(origins, HASH_KEY(size)));
}

// A symbolic divisor is excluded, since it may be 0.
bool candidates_can_derive_size(const Expr *size, const HashMap *known, const HashMap *origins) {
    MATCH(size);
    if (is_known_size(size, known, origins)) return true;
    for (const Term *term = size->terms; term < size->terms + size->term_count; term++) {
        for (int i = 0; i < SYM_MAX_FACTORS && term->factors[i]; i++) {
            const Atom *atom = term->factors[i];
            if (is_known_size(atom->expr, known, origins)) continue;
            MATCH(atom->kind != ATOM_SYMBOL && (atom->kind != ATOM_DIVIDE || sym_is_constant(atom->right)) &&
                  candidates_can_derive_size(atom->left, known, origins) &&
                  candidates_can_derive_size(atom->right, known, origins));
        }
    }
    return true;
}

static bool can_derive_elements(const Candidates *candidates, const Value *value, const HashMap *known) {
    const AbstractValue *tensor = abstract_value_get(value);
    const Expr **elements = abstract_value_get_elements(candidates->rewriter->analysis, tensor);
    MATCH(elements);
    for (int64_t i = 0; i < abstract_value_count_elements(tensor); i++)
        MATCH(candidates_can_derive_size(elements[i], known, &candidates->size_origins));
    return true;
}

static OperandRole choose_role(const Candidates *candidates, const Node *node, uint32_t index) {
    const Value *operand = node_get_operand(node, index);
    const AbstractValue *tensor = abstract_value_get(operand);
    if (!operand) return OPERAND_DERIVED;
    if (!candidates_is_parameter(node, index)) {
        bool is_scalar = abstract_value_count_elements(tensor) == 1 &&
                         (tensor->literal || (tensor->dtype == DT_INT64 && tensor->elements &&
                                              can_derive_elements(candidates, operand, nullptr)));
        return is_scalar ? OPERAND_DERIVED : OPERAND_LOADED;
    }
    HashMap known = hash_map_new(candidates->rewriter->scratch);
    const AbstractValue *data = abstract_value_get(node_get_operand(node, 0));
    for (int axis = 0; !candidates_is_parameter(node, 0) && axis < data->rank; axis++)
        hash_map_get_or_add(&known, HASH_KEY(data->dims[axis]))->value = (void *)data;
    return can_derive_elements(candidates, operand, &known) ? OPERAND_DERIVED : OPERAND_BOUND;
}

// Returns the chain that all operands other than constants belong to.
static RuntimeChain get_operand_chain(const Node *node) {
    RuntimeChain chain = CHAIN_CONSTANT;
    for (uint32_t i = 0; i < node->operand_count; i++) {
        if (!node_get_operand(node, i)) continue;
        RuntimeChain operand = candidates_get(node_get_operand(node, i)->node)->chain;
        if (operand == CHAIN_CONSTANT) continue;
        if (chain != CHAIN_CONSTANT && operand != chain) return CHAIN_NONE;
        chain = operand;
    }
    return chain;
}

// ONNX Runtime folds constants, fuses activations and sums into a convolution, keeps the blocked layout
// NCHWc through the operators between convolutions, and fuses the rescaling into an integer product.
static RuntimeChain find_runtime_chain(const Node *node) {
    if (node_get_opcode(node) == OP_Const) return CHAIN_CONSTANT;
    if (!node->operand_count || node->bodies) return CHAIN_NONE;
    RuntimeChain chain = get_operand_chain(node);
    if (chain == CHAIN_CONSTANT) return chain;
    if (has_opcode(node, OPS(OP_Conv, MS_FusedConv, OP_MaxPool, OP_AveragePool))) return CHAIN_CONVOLUTION;
    if (has_opcode(node, OPS(OP_MatMulInteger, OP_DynamicQuantizeLinear))) return CHAIN_INTEGER_PRODUCT;
    if (chain == CHAIN_INTEGER_PRODUCT) return has_opcode(node, OPS(OP_Cast, OP_Mul)) ? chain : CHAIN_NONE;
    return has_opcode(node, OPS(OP_Relu, OP_LeakyRelu, OP_Clip, OP_Sigmoid, OP_HardSigmoid, OP_HardSwish,
                                OP_Tanh, OP_Add, OP_Sum, OP_Mul, OP_Concat, OP_BatchNormalization, OP_Resize,
                                OP_GlobalAveragePool, OP_GlobalMaxPool))
               ? chain
               : CHAIN_NONE;
}

bool candidates_is_in_quantized_pattern(const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) &&
            has_opcode(node_get_operand(node, i)->node, OPS(OP_DequantizeLinear, MS_DequantizeLinear)))
            return true;
    for (uint32_t i = 0; i < node->output_count; i++)
        EACH_USE (use, &node->outputs[i])
            if (has_opcode(use->user, OPS(OP_QuantizeLinear, MS_QuantizeLinear))) return true;
    return false;
}

bool candidates_is_left_to_runtime(const Node *node) {
    return candidates_get(node)->chain != CHAIN_NONE || candidates_is_in_quantized_pattern(node);
}

void candidates_classify_node(Candidates *candidates, Node *node) {
    Rewriter *rewriter = candidates->rewriter;
    Candidate *candidate = node->pass_data = NEW(rewriter->arena, Candidate);
    candidate->chain = find_runtime_chain(node);
    if (!node_is_operation(node) || node->bodies || node_get_callee(node)) return;
    bool is_opaque = rewriter_is_opaque(rewriter, node);
    if (candidates_has_known_result(node)) {
        candidate->computes_sizes = !is_opaque;
        return;
    }
    candidate->is_eligible = !is_opaque && !candidates_is_left_to_runtime(node) &&
                             candidates_is_supported(rewriter->analysis, node);
    if (!candidate->is_eligible) return;
    candidate->roles = NEW_ARRAY(rewriter->arena, OperandRole, node->operand_count);
    for (uint32_t i = 0; i < node->operand_count; i++) candidate->roles[i] = choose_role(candidates, node, i);
    arena_clear(rewriter->scratch);
}

static bool is_eligible_work(const Node *node) {
    return candidates_get(node)->is_eligible && !candidates_is_view(node);
}

bool candidates_has_eligible_neighbour(const Node *node) {
    for (uint32_t i = 0; i < node->output_count; i++)
        EACH_USE (use, &node->outputs[i])
            if (is_eligible_work(use->user)) return true;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) && is_eligible_work(node_get_operand(node, i)->node)) return true;
    return false;
}

void candidates_explain_node(const Candidates *candidates, const Node *node) {
    const Rewriter *rewriter = candidates->rewriter;
    const Candidate *candidate = candidates_get(node);
    if (candidate->is_eligible || candidate->chain == CHAIN_CONSTANT || !has_kernel_operator(node) ||
        candidates_has_known_result(node))
        return;
    // In an older opset no node is eligible, so the remark is not tied to a neighbour.
    if (scope_get_opset(node->scope, "") >= CANDIDATES_MIN_OPSET && !candidates_has_eligible_neighbour(node))
        return;
    const char *reason = rewriter_is_opaque(rewriter, node) ? "it is kept or pinned, or has control edges"
                         : candidates_is_left_to_runtime(node)
                             ? "ONNX Runtime optimises it together with a convolution or a quantised operator"
                             : find_unsupported_reason(rewriter->analysis, node);
    if (reason) pass_emit_remark(rewriter->run, node, "the node is not fused: %s", reason);
}
