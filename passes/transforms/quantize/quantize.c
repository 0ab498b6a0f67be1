// quantize: finds the layers with constant weights, and rewrites each as the mode requires.
#include "ir/order.h"
#include "transforms/quantize/quantizer.h"

#include <inttypes.h>

// A table with shorter rows saves little, and usually holds positions or biases.
constexpr int MIN_EMBEDDING_WIDTH = 32;
// The first opsets with broadcasting, DynamicQuantizeLinear, per-axis scales and float16 scales.
constexpr int OPSET_BROADCASTING = 7;
constexpr int OPSET_DYNAMIC = 11;
constexpr int OPSET_PER_AXIS = 13;
constexpr int OPSET_FLOAT16_SCALES = 19;

static const char *const mode_names[] = {"weights", "dynamic", "static", nullptr};

static QuantizeMode get_mode(const json_t *params) {
    const char *name = json_string_value(json_get_field(params, "mode"));
    for (int mode = 0; name && mode_names[mode]; mode++)
        if (string_equal(name, mode_names[mode])) return mode;
    return QUANTIZE_WEIGHTS;
}

static bool is_convolution(OpCode code) {
    return code == OP_Conv || code == OP_ConvTranspose;
}

static bool is_layer_operator(OpCode code) {
    return code == OP_MatMul || code == OP_Gemm || code == OP_Gather || is_convolution(code);
}

// Returns the operand of the Transpose that produces `value`, as for a tied embedding; else nullptr.
static Value *match_transpose(const Quantizer *quantizer, const Value *value) {
    if (!value || node_get_opcode(value->node) != OP_Transpose ||
        rewriter_is_opaque(&quantizer->rewriter, value->node))
        return nullptr;
    const Attr *perm = attrs_find_list(value->node->attrs, "perm", ATTR_INT);
    return !perm || (perm->count == 2 && perm->ints[0] == 1) ? node_get_operand(value->node, 0) : nullptr;
}

// Fills `layer` if `node` has a constant floating-point weight.
static bool match_layer(const Quantizer *quantizer, Node *node, Layer *layer) {
    OpCode code = node_get_opcode(node);
    MATCH(is_layer_operator(code));
    Value *weight = node_get_operand(node, code != OP_Gather);
    Value *untransposed = code == OP_MatMul ? match_transpose(quantizer, weight) : nullptr;
    if (untransposed) weight = untransposed;
    const Literal *literal = value_get_literal(weight);
    MATCH(literal && literal->count && dtype_is_float(literal->dtype) &&
          node_get_operand(node, code == OP_Gather));
    if (code == OP_Gather) {
        int64_t axis = attrs_get_int(node->attrs, "axis", 0);
        MATCH(literal->rank == 2 && (axis == 0 || axis == -2) && literal->dims[1] >= MIN_EMBEDDING_WIDTH);
    }
    int64_t group_count = code == OP_Conv ? attrs_get_int(node->attrs, "group", 1) : 1;
    if (is_convolution(code))
        MATCH(literal->rank > 2 && group_count > 0 && literal->dims[0] % group_count == 0);
    bool is_channel_major =
        code == OP_Gemm ? attrs_get_int(node->attrs, "transB", 0) != 0 : code != OP_MatMul;
    *layer = (Layer){.node = node,
                     .weight = weight,
                     .request = {.literal = literal,
                                 .is_channel_major = is_channel_major || untransposed,
                                 .transposes = untransposed != nullptr,
                                 .encoding = ENCODING_INT8,
                                 .bits = 8,
                                 .group_count = (size_t)group_count}};
    return true;
}

// Returns a user of `constant` that needs its floating-point elements, or nullptr.
static const Node *find_float_user(Quantizer *quantizer, const Value *constant) {
    HashMapEntry *entry = hash_map_get_or_add(&quantizer->float_users, HASH_KEY(constant->node->id));
    if (!entry->value) {
        entry->value = constant->node;
        EACH_USE (use, constant) {
            OpCode code = node_get_opcode(use->user);
            if (!use->capture && code != OP_Transpose && !is_layer_operator(code)) entry->value = use->user;
        }
    }
    return entry->value == constant->node ? nullptr : entry->value;
}

// Returns why `layer` cannot be quantised, or nullptr.
static const char *find_unsupported_reason(Quantizer *quantizer, const Layer *layer) {
    const Literal *literal = layer->request.literal;
    OpCode code = node_get_opcode(layer->node);
    Arena *arena = quantizer->rewriter.scratch;
    if (!is_convolution(code) && literal->rank != 2)
        return arena_printf(arena, "its weight has rank %d, not 2", literal->rank);
    if (literal->dtype != DT_FLOAT32 && (literal->dtype != DT_FLOAT16 || quantizer->mode != QUANTIZE_WEIGHTS))
        return arena_printf(arena, "its weight is %s: run convert-precision with float32 first",
                            dtype_get_name(literal->dtype));
    const Node *user = find_float_user(quantizer, value_get_origin(layer->weight));
    if (user && (quantizer->mode == QUANTIZE_WEIGHTS || code == OP_Gather))
        return arena_printf(arena, "\"%s\" also reads its weight, so the model would grow",
                            node_get_label(user));
    int opset = OPSET_BROADCASTING;
    if (is_convolution(code)) opset = literal->dtype == DT_FLOAT16 ? OPSET_FLOAT16_SCALES : OPSET_PER_AXIS;
    if (scope_get_opset(layer->node->scope, "") < opset)
        return arena_printf(arena, "it needs opset %d or later: run convert-opset first", opset);
    return nullptr;
}

static bool rewrite_layer(Quantizer *quantizer, Layer *layer) {
    const char *reason = find_unsupported_reason(quantizer, layer);
    if (reason) {
        pass_emit_remark(quantizer->run, layer->node, "not quantised: %s", reason);
        return false;
    }
    OpCode code = node_get_opcode(layer->node);
    if (code == OP_Gather) return quantizer_rewrite_embedding(quantizer, layer);
    if (quantizer->mode == QUANTIZE_STATIC && code != OP_ConvTranspose)
        return quantizer_rewrite_static(quantizer, layer);
    return is_convolution(code) ? quantizer_rewrite_dequantized(quantizer, layer)
                                : quantizer_rewrite_product(quantizer, layer);
}

// Returns whether `scope` is within a kernel or a kept node.
static bool is_scope_protected(const Quantizer *quantizer, const Scope *scope) {
    for (; scope->owner; scope = scope->owner->scope)
        if (node_is_fused(scope->owner) || rewriter_is_protected(&quantizer->rewriter, scope->owner))
            return true;
    return false;
}

// Returns the nodes that may change, each scope in topological order.
static Nodes list_candidates(Quantizer *quantizer) {
    Arena *arena = quantizer->run->arena;
    Nodes candidates = {};
    Scopes scopes = graph_list_scopes(quantizer->run->graph, arena);
    EACH (scope, scopes) {
        if (is_scope_protected(quantizer, *scope)) continue;
        Nodes nodes = scope_get_sorted_nodes(*scope, arena);
        EACH (node, nodes)
            if (node_is_operation(*node) && !rewriter_is_opaque(&quantizer->rewriter, *node))
                PUSH(arena, candidates, *node);
    }
    return candidates;
}

// Emits a remark if `node` passes a weight to a function, whose body has no constant to quantise.
static void report_weight_arguments(Quantizer *quantizer, const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const Literal *literal = value_get_literal(node_get_operand(node, i));
        if (!literal || literal->rank < 2 || !dtype_is_float(literal->dtype)) continue;
        pass_emit_remark(quantizer->run, node,
                         "not quantised: operand %u is an argument of a call: run inline first", i);
        return;
    }
}

static bool check_opset(const Quantizer *quantizer) {
    static const int required[] = {OPSET_BROADCASTING, OPSET_DYNAMIC, OPSET_PER_AXIS};
    int64_t opset = scope_get_opset(quantizer->run->graph->root, "");
    return !opset || opset >= required[quantizer->mode] ||
           fail(quantizer->run->error, ERROR_UNPROCESSABLE,
                "mode \"%s\" needs opset %d or later, and the graph has opset %" PRId64
                ": run convert-opset first",
                mode_names[quantizer->mode], required[quantizer->mode], opset);
}

static bool run_quantize(PassRun *run) {
    Quantizer quantizer = {.run = run,
                           .rewriter = rewriter_new(run),
                           .mode = get_mode(run->params),
                           .bits = (int)pass_get_integer(run, "bits"),
                           .block_size = (size_t)pass_get_integer(run, "block_size"),
                           .headroom = pass_get_number(run, "headroom"),
                           .weights = hash_map_new(run->arena),
                           .float_users = hash_map_new(run->arena),
                           .activations = hash_map_new(run->arena)};
    TRY(check_opset(&quantizer));
    edit_log_set_rule(run->graph, mode_names[quantizer.mode], false);
    int64_t layer_count = 0, quantized_count = 0;
    Nodes candidates = list_candidates(&quantizer);
    EACH (node, candidates) {
        cancellation_check();
        Layer layer;
        if (!(*node)->scope) continue;
        if (match_layer(&quantizer, *node, &layer)) {
            if (rewriter_is_protected(&quantizer.rewriter, value_get_origin(layer.weight)->node)) continue;
            layer_count++;
            quantized_count += rewrite_layer(&quantizer, &layer);
        } else if (node_get_callee(*node) || node_get_opcode(*node) == OP_PartitionedCall) {
            report_weight_arguments(&quantizer, *node);
        } else if (quantizer.mode == QUANTIZE_STATIC) {
            quantizer_propagate_static(&quantizer, *node);
        }
        arena_clear(quantizer.rewriter.scratch);
    }
    pass_set_stat(run, "quantized", quantized_count);
    pass_set_stat(run, "not_quantized", layer_count - quantized_count);
    return true;
}

static bool check_params(const json_t *params, Arena *, Error *error) {
    int64_t bits = json_integer_value(json_get_field(params, "bits"));
    uint64_t block_size = (uint64_t)json_integer_value(json_get_field(params, "block_size"));
    if (bits && bits != 8 && (bits != 4 || get_mode(params) != QUANTIZE_WEIGHTS))
        return fail(error, ERROR_INVALID, "\"bits\" is %" PRId64 ": it must be 8, or 4 in mode \"weights\"",
                    bits);
    const json_t *headroom = json_get_field(params, "headroom");
    if (headroom && json_number_value(headroom) < 1)
        return fail(error, ERROR_INVALID, "\"headroom\" is %g: it must be at least 1",
                    json_number_value(headroom));
    return (block_size & (block_size - 1)) == 0 ||
           fail(error, ERROR_INVALID, "\"block_size\" is %" PRIu64 ": it must be a power of 2", block_size);
}

static unsigned get_measurement_needs(const json_t *params) {
    unsigned needs = MEASURE_RANGES | MEASURE_CHANNELS;
    if (get_mode(params) == QUANTIZE_STATIC) return needs | MEASURE_HISTOGRAMS;
    return json_get_field(params, "max_error") ? needs : needs | MEASURE_OPTIONAL;
}

const Pass quantize_pass = {
    .name = "quantize",
    .summary = "Stores weights as 4-bit or 8-bit integers, and optionally quantises activations.",
    .params =
        (const Param[]){
            {.name = "mode",
             .kind = PARAM_STRING,
             .summary =
                 "Quantises only weights, or also activations, with ranges from each run or the profile.",
             .default_value = "\"weights\"",
             .choices = mode_names},
            {.name = "bits",
             .kind = PARAM_INTEGER,
             .summary = "The bits of a weight of MatMul or Gemm: 8, or 4 in mode \"weights\".",
             .default_value = "8",
             .min = 4,
             .max = 8},
            {.name = "block_size",
             .kind = PARAM_INTEGER,
             .summary =
                 "In mode \"weights\", how many weights of MatMul or Gemm share a scale: a power of 2.",
             .default_value = "32",
             .min = 16,
             .max = 256},
            {.name = "headroom",
             .kind = PARAM_NUMBER,
             .summary = "In mode \"static\", the factor, at least 1, by which an activation may exceed its "
                        "profiled range.",
             .default_value = "1.5"},
            KEEP_PARAM,
            MAX_ERROR_PARAM,
            {}},
    .run = run_quantize,
    .check_params = check_params,
    .get_measurement_needs = get_measurement_needs};
