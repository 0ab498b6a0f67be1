// The functions with which adapters read a node, edit it, and add nodes around it.
#include "transforms/opset/conversion.h"

#include <stdarg.h>
#include <stdio.h>

bool opset_refuse(Conversion *conversion, const char *format, ...) {
    char reason[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    conversion->reason = arena_strdup(conversion->rewriter->run->arena, reason);
    return false;
}

bool opset_require_rank(Conversion *conversion, size_t index, int *rank) {
    *rank = opset_get_input(conversion, index)->rank;
    return *rank >= 0 || opset_refuse(conversion, "the rank of input %zu is unknown", index);
}

void opset_set_rule(const Conversion *conversion, const char *rule) {
    if (!conversion->is_emitted) edit_log_set_rule(conversion->rewriter->graph, rule, false);
}

Value *opset_get_operand(const Conversion *conversion, size_t index) {
    return node_get_operand(conversion->node, index);
}

const AbstractValue *opset_get_input(const Conversion *conversion, size_t index) {
    return abstract_value_get(opset_get_operand(conversion, index));
}

OpContext opset_make_context(const Conversion *conversion) {
    OpContext context = op_make_context(conversion->rewriter->analysis, conversion->node);
    context.opset = conversion->opset;
    return context;
}

int64_t opset_get_int(const Conversion *conversion, const char *name) {
    const Node *node = conversion->node;
    return schema_get_int(node_get_opcode(node), conversion->opset, node->attrs, name);
}

const char *opset_get_string(const Conversion *conversion, const char *name) {
    const Node *node = conversion->node;
    return schema_get_string(node_get_opcode(node), conversion->opset, node->attrs, name);
}

bool opset_has_string(const Conversion *conversion, const char *name, const char *expected) {
    return string_equal(opset_get_string(conversion, name), expected);
}

void opset_set_int(Conversion *conversion, const char *name, int64_t value) {
    node_set_attr(conversion->node, attr_from_int(conversion->arena, name, value));
}

void opset_set_ints(Conversion *conversion, const char *name, const int64_t *values, int count) {
    node_set_attr(conversion->node, attr_from_ints(conversion->arena, name, values, (size_t)count));
}

void opset_set_string(Conversion *conversion, const char *name, const char *value) {
    node_set_attr(conversion->node, attr_from_string(conversion->arena, name, value));
}

void opset_remove_attr(Conversion *conversion, const char *name) {
    Node *node = conversion->node;
    if (attrs_find(node->attrs, name))
        node_set_attrs(node, attrs_remove(conversion->arena, node->attrs, name));
}

void opset_remove_operand(Conversion *conversion, size_t index) {
    Node *node = conversion->node;
    if (node_get_operand(node, index)) node_set_operand(node, index, nullptr);
    while (node->operand_count && !node_get_operand(node, node->operand_count - 1))
        node_remove_last_operand(node);
}

const Attrs *opset_make_int_attrs(const Conversion *conversion, const char *name, int64_t value) {
    return rewriter_make_int_attrs(conversion->rewriter, name, value);
}

const Attrs *opset_make_ints_attrs(const Conversion *conversion, const char *name, const int64_t *values,
                                   int count) {
    return attrs_set(conversion->arena, nullptr,
                     attr_from_ints(conversion->arena, name, values, (size_t)count));
}

static Value *record_emitted(Conversion *conversion, Value *value) {
    PUSH(conversion->rewriter->scratch, conversion->emitted_nodes, value->node);
    return value;
}

Value *opset_emit(Conversion *conversion, OpCode code, const Attrs *attrs, Value *const *operands,
                  size_t count) {
    Rewriter *rewriter = conversion->rewriter;
    Value *value = record_emitted(
        conversion, rewriter_emit_node(rewriter, conversion->node, code, attrs, operands, count));
    const Literal *literal = abstract_value_get(value)->literal;
    if (!literal || literal->count > MAX_TRACKED_ELEMENTS) return value;
    return record_emitted(conversion, rewriter_emit_literal(rewriter, conversion->node, literal));
}

Value *opset_emit_constant(Conversion *conversion, DType dtype, int rank, const int64_t *sizes,
                           const void *data) {
    return record_emitted(
        conversion, rewriter_emit_constant(conversion->rewriter, conversion->node, dtype, rank, sizes, data));
}

Value *opset_emit_ints(Conversion *conversion, const int64_t *values, int count) {
    return opset_emit_constant(conversion, DT_INT64, 1, &(int64_t){count}, values);
}

Value *opset_emit_scalar(Conversion *conversion, DType dtype, double value) {
    int64_t data = 0;
    if (dtype_is_float(dtype))
        element_set_double(dtype, &data, 0, value);
    else
        element_set_integer(dtype, &data, 0, (int64_t)value);
    return opset_emit_constant(conversion, dtype, 0, &(int64_t){}, &data);
}

Value *opset_emit_cast(Conversion *conversion, Value *value, DType dtype) {
    if (abstract_value_get(value)->dtype == dtype) return value;
    return opset_emit(conversion, OP_Cast, opset_make_int_attrs(conversion, "to", dtype), VALUES(value));
}

Value *opset_emit_shape(Conversion *conversion, Value *value) {
    return opset_emit(conversion, OP_Shape, nullptr, VALUES(value));
}

Value *opset_emit_size(Conversion *conversion, Value *value, int64_t axis) {
    return opset_emit_slice(conversion, opset_emit_shape(conversion, value), 0, axis,
                            axis == -1 ? INT64_MAX : axis + 1);
}

Value *opset_emit_slice(Conversion *conversion, Value *value, int64_t axis, int64_t start, int64_t end) {
    Value *starts = opset_emit_ints(conversion, &start, 1), *ends = opset_emit_ints(conversion, &end, 1),
          *axes = opset_emit_ints(conversion, &axis, 1);
    return opset_emit(conversion, OP_Slice, nullptr, VALUES(value, starts, ends, axes));
}

Value *opset_emit_selection(Conversion *conversion, Value *first, Value *second, const int64_t *indices,
                            int count) {
    Value *joined =
        opset_emit(conversion, OP_Concat, opset_make_int_attrs(conversion, "axis", 0), VALUES(first, second));
    Value *selected = opset_emit_ints(conversion, indices, count);
    return opset_emit(conversion, OP_Gather, nullptr, VALUES(joined, selected));
}

static void set_operator(Node *node, OpCode code, const Attrs *attrs, Value *const *operands, size_t count) {
    node_set_op(node, graph_get_known_op(node->scope->graph, code));
    node_set_attrs(node, attrs);
    node_set_operands(node, operands, count);
}

bool opset_replace_node(Conversion *conversion, OpCode code, const Attrs *attrs, Value *const *operands,
                        size_t count) {
    set_operator(conversion->node, code, attrs, operands, count);
    conversion->opset = EMITTED_OPSET;
    conversion->is_replaced = true;
    return true;
}

Node *opset_begin_epilogue(Conversion *conversion, uint32_t port, DType dtype, int rank) {
    Analysis *analysis = conversion->rewriter->analysis;
    Node *epilogue = node_add(conversion->node, OP_Identity, nullptr, nullptr, 0, 1);
    Value *inner = &conversion->node->outputs[port], *outer = epilogue->outputs;
    Name *original_name = inner->name;
    const char *inner_name = arena_printf(conversion->rewriter->scratch, "%s_%s", original_name->string,
                                          conversion->node->op->name);
    value_replace_uses(inner, outer);
    value_set_name(inner, graph_make_unique_name(analysis->graph, inner_name, epilogue->id));
    value_set_name(outer, original_name);
    value_set_info(outer, inner->info);
    value_set_info(inner, (ValueInfo){});
    outer->pass_data = inner->pass_data;
    AbstractValue tensor = {.kind = TYPE_TENSOR,
                            .dtype = dtype,
                            .rank = MAX(rank, -1),
                            .dims = NEW_ARRAY(analysis->arena, const Expr *, MAX(rank, 0))};
    for (int i = 0; i < rank; i++) tensor.dims[i] = sym_make_symbol(analysis->symbols, nullptr, 1);
    inner->pass_data = CLONE(analysis->arena, &tensor, 1);
    return epilogue;
}

void opset_finish_epilogue(Conversion *conversion, Node *epilogue, OpCode code, const Attrs *attrs,
                           Value *const *operands, size_t count) {
    Name *output_name = epilogue->outputs->name;
    set_operator(epilogue, code, attrs, operands, count);
    node_derive_names(epilogue, conversion->node);
    value_set_name(epilogue->outputs, output_name);
    record_emitted(conversion, epilogue->outputs);
}

void opset_append_operator(Conversion *conversion, uint32_t port, DType dtype, int rank, OpCode code,
                           const Attrs *attrs, Value *operand) {
    Node *epilogue = opset_begin_epilogue(conversion, port, dtype, rank);
    opset_finish_epilogue(conversion, epilogue, code, attrs,
                          (Value *[]){&conversion->node->outputs[port], operand}, operand ? 2 : 1);
}

void opset_append_cast(Conversion *conversion, uint32_t port, DType dtype) {
    const AbstractValue *original = abstract_value_get(&conversion->node->outputs[port]);
    opset_append_operator(conversion, port, dtype, original->rank, OP_Cast,
                          opset_make_int_attrs(conversion, "to", original->dtype), nullptr);
}
