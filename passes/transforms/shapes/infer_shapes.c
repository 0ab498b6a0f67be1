// infer-shapes: stores each tensor's dtype and symbolic shape, and lists it in an export's value_info.
// It corrects the declarations that are provably wrong, those of outputs included.
// A function's body is shared by its calls, so only the calls' outputs get types. The cost is linear.
#include "ir/loops/loops.h"
#include "manager/pass.h"
#include "rewrite/declared_types.h"
#include "rewrite/failing_nodes.h"

static bool has_known_sizes(const AbstractValue *abstract_value) {
    for (int i = 0; i < abstract_value->rank; i++) MATCH(!abstract_value->dims[i]->has_anonymous_symbol);
    return abstract_value->rank >= 0;
}

static bool is_wrong_size(Analysis *analysis, const Dim *declared, const Expr *size) {
    return declared->has_size && declared->size >= 0 &&
           sym_provably_differ(analysis->symbols, size, sym_make_constant(analysis->symbols, declared->size));
}

// Returns whether `abstract_value` proves that no execution gives a tensor of the type `declared`.
static bool contradicts_type(Analysis *analysis, const AbstractValue *abstract_value, const Type *declared) {
    MATCH(declared && abstract_value->kind != TYPE_OTHER && declared->kind == abstract_value->kind);
    if (abstract_value->kind != TYPE_TENSOR)
        return abstract_value->item && contradicts_type(analysis, abstract_value->item, declared->element);
    MATCH(abstract_value->dtype);
    if (declared->dtype && declared->dtype != abstract_value->dtype) return true;
    MATCH(declared->rank >= 0 && abstract_value->rank >= 0);
    if (declared->rank != abstract_value->rank) return true;
    for (int i = 0; i < abstract_value->rank; i++)
        if (is_wrong_size(analysis, &declared->dims[i], abstract_value->dims[i])) return true;
    return false;
}

// Returns `declared` with only the parts that contradict the analysis replaced, and emits a remark.
static const Type *correct_type(PassRun *run, Analysis *analysis, const Value *value, const Type *declared) {
    const AbstractValue *abstract_value = abstract_value_get(value);
    const Type *corrected =
        abstract_value_to_type(analysis, abstract_value, declared_types_erase_sizes(run->graph, declared));
    if (corrected->rank == declared->rank && abstract_value->rank > 0) {
        Type *merged = declared_types_clone(run->graph, corrected, corrected->rank);
        for (int i = 0; i < merged->rank; i++)
            if (!is_wrong_size(analysis, &declared->dims[i], abstract_value->dims[i]))
                ((Dim *)merged->dims)[i] = declared->dims[i];
        corrected = merged;
    }
    Buffer *buffer = buffer_new(run->arena);
    type_print(buffer, declared);
    buffer_append_string(buffer, " to ");
    type_print(buffer, corrected);
    pass_emit_remark(run, value->node, "the declared type of \"%.200s\" was corrected from %.400s",
                     value->name->string, buffer_get_string(buffer));
    return corrected;
}

static bool has_declared_port(const Value *value) {
    EACH_USE (use, value)
        if (node_get_opcode(use->user) == OP_NetOutput && use->info && use->info->type) return true;
    return false;
}

// Returns the number of wrong declarations among the outputs of `node`, or among the ports of a NetOutput.
static int64_t correct_declarations(PassRun *run, Analysis *analysis, Node *node) {
    cancellation_check();
    int64_t count = 0;
    for (uint32_t i = 0; i < node->operand_count && node_get_opcode(node) == OP_NetOutput; i++) {
        Input *port = &node->inputs[i];
        if (!port->info || !contradicts_type(analysis, abstract_value_get(port->value), port->info->type))
            continue;
        declared_types_set_port(run->graph, port, correct_type(run, analysis, port->value, port->info->type));
        count++;
    }
    for (uint32_t i = 0; i < node->output_count && node_is_operation(node); i++) {
        Value *value = &node->outputs[i];
        // An output is reported once, for its port; analysis_record_types() corrects the tensor.
        if (!value->name->size || has_declared_port(value) ||
            !contradicts_type(analysis, abstract_value_get(value), value->info.type))
            continue;
        value_set_type(value, correct_type(run, analysis, value, value->info.type));
        count++;
    }
    return count;
}

static bool run_infer_shapes(PassRun *run) {
    Graph *graph = run->graph;
    Rewriter rewriter = rewriter_new(run);
    failing_nodes_protect(&rewriter, false);
    Analysis *analysis = pass_begin_analysis(run, run->arena);
    analysis_infer_scope(analysis, graph->root);
    edit_log_set_rule(graph, "infer-shapes", false);
    int64_t corrected_count = 0;
    EACH (node, graph->nodes)
        if (*node && scope_get_top_level((*node)->scope) == graph->root && !scope_is_kernel((*node)->scope))
            corrected_count += correct_declarations(run, analysis, *node);
    if (corrected_count) pass_set_stat(run, "corrected", corrected_count);
    failing_nodes_record_types(&rewriter, analysis, true);
    int64_t tensor_count = 0, ranked_count = 0, shaped_count = 0;
    EACH (entry, graph->nodes) {
        cancellation_check();
        const Node *node = *entry;
        if (!node || !node_is_operation(node) || scope_get_top_level(node->scope) != graph->root) continue;
        if (node_get_opcode(node) == OP_Unknown)
            pass_emit_remark(run, node,
                             "operator \"%.200s\" is unknown, so only the declared output types are used",
                             node->op->name);
        for (const Value *value = node->outputs; value && value < node->outputs + node->output_count;
             value++) {
            if (!value->name->size) continue;
            tensor_count++;
            ranked_count += abstract_value_get(value)->rank >= 0;
            shaped_count += has_known_sizes(abstract_value_get(value));
        }
    }
    pass_set_stat(run, "tensors", tensor_count);
    pass_set_stat(run, "with_rank", ranked_count);
    pass_set_stat(run, "with_shape", shaped_count);
    return true;
}

const Pass infer_shapes_pass = {.name = "infer-shapes",
                                .summary = "Infers every tensor's dtype and symbolic shape.",
                                .params = nullptr,
                                .run = run_infer_shapes,
                                .is_exact = true,
                                .analyses = ANALYSIS_SHAPES};
