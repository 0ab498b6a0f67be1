// Converts abstract values to the types that are stored with each version.
#include "analysis/analysis.h"
#include "ir/edit.h"
#include "ir/loops/loops.h"
#include "ops/input_sizes.h"

constexpr size_t MAX_SIZE_NAME_LENGTH = 100;

// A size that contains an anonymous symbol keeps its `declared` dimension.
static Dim dim_from_expr(Analysis *analysis, const Expr *expr, const Dim *declared) {
    Dim dim = {.passthrough_fields = declared ? declared->passthrough_fields : (Bytes){}};
    if (sym_is_constant(expr))
        return (Dim){.has_size = true,
                     .size = expr->constant,
                     .symbol = nullptr,
                     .passthrough_fields = dim.passthrough_fields};
    if (expr->has_anonymous_symbol) return declared ? *declared : dim;
    analysis->text_buffer->size = 0;
    sym_print(analysis->text_buffer, expr);
    // Broadcasts of sizes that are not proved equal can nest beyond what is readable.
    if (analysis->text_buffer->size > MAX_SIZE_NAME_LENGTH && !analysis->assume_equal_symbols &&
        input_sizes_has_shared_name(analysis->input_sizes))
        return dim;
    // An input may declare "past+seq" for a size that is not this sum, and a runtime would equate the two.
    if (!analysis->assume_equal_symbols && !(sym_get_atom(expr) && sym_get_atom(expr)->name))
        while (input_sizes_is_declared_name(analysis->input_sizes, buffer_get_bytes(analysis->text_buffer)))
            buffer_append_string(analysis->text_buffer, "+0");
    dim.symbol = graph_intern_string(analysis->graph, buffer_get_bytes(analysis->text_buffer));
    return dim;
}

const Type *abstract_value_to_type(Analysis *analysis, const AbstractValue *inferred, const Type *declared) {
    if (inferred->kind == TYPE_OTHER || (inferred->kind == TYPE_TENSOR && !inferred->dtype)) return declared;
    if (declared && declared->kind != inferred->kind) declared = nullptr;
    Type type = {.kind = inferred->kind,
                 .dtype = DT_UNDEFINED,
                 .rank = inferred->rank,
                 .passthrough_fields = declared ? declared->passthrough_fields : (Bytes){}};
    Dim dims[MAX_RANK];
    if (inferred->kind != TYPE_TENSOR) {
        AbstractValue item = inferred->item
                                 ? *inferred->item
                                 : (AbstractValue){.kind = TYPE_TENSOR, .dtype = inferred->dtype, .rank = -1};
        type.element = abstract_value_to_type(analysis, &item, declared ? declared->element : nullptr);
        if (!type.element) return declared;
        if (inferred->kind == TYPE_MAP) type.dtype = inferred->dtype;
    } else {
        if (inferred->rank < 0 && declared && declared->dtype == inferred->dtype) return declared;
        type.dtype = inferred->dtype;
        type.dims = dims;
    }
    for (int i = 0; i < inferred->rank; i++)
        dims[i] = dim_from_expr(analysis, inferred->dims[i],
                                declared && declared->rank == inferred->rank ? &declared->dims[i] : nullptr);
    if (type_equal(&type, declared)) return declared;
    type.dims = CLONE(analysis->graph->arena, dims, MAX(type.rank, 0));
    return CLONE(analysis->graph->arena, &type, 1);
}

static void record_type(Analysis *analysis, Value *value, bool in_value_info) {
    ValueInfo info = value->info;
    info.type = abstract_value_to_type(analysis, abstract_value_get(value), info.type);
    info.in_value_info |=
        in_value_info && info.type && node_is_operation(value->node) && !value_is_output(value);
    if (info.type != value->info.type || info.in_value_info != value->info.in_value_info)
        value_set_info(value, info);
}

void analysis_record_types(Analysis *analysis, bool in_value_info) {
    EACH (entry, analysis->graph->nodes) {
        Node *node = *entry;
        if (!node || (!node_is_operation(node) && !(node->output_count && value_get_outer(node->outputs))) ||
            scope_get_top_level(node->scope) != analysis->graph->root || scope_is_kernel(node->scope))
            continue;
        for (uint32_t i = 0; i < node->output_count; i++)
            if (node->outputs[i].name->size) record_type(analysis, &node->outputs[i], in_value_info);
    }
}

void analysis_infer_missing_output_types(Graph *graph, Arena *scratch) {
    const Node *output = graph->root->output;
    Analysis *analysis = nullptr;
    for (const Input *port = output->inputs; port && port < output->inputs + output->operand_count; port++) {
        if (port->info || port->value->info.type) continue;
        if (!analysis) analysis_infer_scope(analysis = analysis_begin(graph, scratch), graph->root);
        record_type(analysis, port->value, false);
    }
}
