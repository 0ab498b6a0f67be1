#include "backend/codegen/formulas.h"

#include "backend/codegen/idioms.h"
#include "ir/schema/schema.h"

#include <math.h>
#include <stdlib.h>

static const char *const storage_types[DT_COUNT] = {
    [DT_FLOAT32] = "float", [DT_FLOAT64] = "double",  [DT_FLOAT16] = "uint16_t", [DT_BFLOAT16] = "uint16_t",
    [DT_INT8] = "int8_t",   [DT_INT16] = "int16_t",   [DT_INT32] = "int32_t",    [DT_INT64] = "int64_t",
    [DT_UINT8] = "uint8_t", [DT_UINT16] = "uint16_t", [DT_UINT32] = "uint32_t",  [DT_UINT64] = "uint64_t",
    [DT_BOOL] = "uint8_t"};

// In a template, $f is the suffix of float functions and literals, $U the unsigned type in which integers
// wrap around, $W the width in bits, and ${name} a float attribute. The result is converted to its type on
// assignment.
typedef struct {
    const char *floating, *integer; // nullptr if ONNX does not define it; `integer` also applies to bool
    const char *signed_integer;     // overrides `integer`
    const char *argument, *result;  // as in Formula
    bool is_library_call, is_predicate;
} Template;

#define ANY_TYPE(text) .floating = (text), .integer = (text)
#define LIBRARY_CALL(text) {.floating = (text), .is_library_call = true}
#define SOFTPLUS "(($0 > 0 ? $0 : 0) + log1p$f(compute_exp$f(-fabs$f($0))))"
#define CLAMP_TO_UNIT(text) "((" text ") < 0 ? 0 : (" text ") > 1 ? 1 : (" text "))"
#define WRAPPED_CALL(before, function, after) \
    {.floating = function "$f($0)", .argument = (before), .result = (after), .is_library_call = true}
#define ERF_GELU WRAPPED_CALL("$0 * 0.7071067811865476$f", "erf", "0.5$f * $0 * (1 + $1)")
#define SWISH WRAPPED_CALL("-${alpha} * $0", "compute_exp", "$0 / (1 + $1)")

static const Template templates[OP_COUNT] = {
    [OP_Abs] = {"fabs$f($0)", "$0", "$0 < 0 ? -($U)$0 : ($U)$0"},
    [OP_Acos] = LIBRARY_CALL("acos$f($0)"),
    [OP_Acosh] = LIBRARY_CALL("acosh$f($0)"),
    [OP_Add] = {"$0 + $1", "($U)$0 + ($U)$1"},
    [OP_And] = {.integer = "$0 & $1"},
    [OP_Asin] = LIBRARY_CALL("asin$f($0)"),
    [OP_Asinh] = LIBRARY_CALL("asinh$f($0)"),
    [OP_Atan] = LIBRARY_CALL("atan$f($0)"),
    [OP_Atanh] = LIBRARY_CALL("atanh$f($0)"),
    [OP_BitwiseAnd] = {.integer = "$0 & $1"},
    [OP_BitwiseNot] = {.integer = "~$0"},
    [OP_BitwiseOr] = {.integer = "$0 | $1"},
    [OP_BitwiseXor] = {.integer = "$0 ^ $1"},
    [OP_Ceil] = {"ceil$f($0)"},
    [OP_Celu] = LIBRARY_CALL("$0 > 0 ? $0 : ${alpha} * expm1$f($0 / ${alpha})"),
    [OP_Cos] = LIBRARY_CALL("cos$f($0)"),
    [OP_Cosh] = LIBRARY_CALL("cosh$f($0)"),
    [OP_Div] = {"$0 / $1", "$1 ? $0 / $1 : ($U)fail_division(tile)",
                "$1 == -1 ? -($U)$0 : ($U)($1 ? $0 / $1 : fail_division(tile))"},
    [OP_Elu] = LIBRARY_CALL("$0 < 0 ? ${alpha} * expm1$f($0) : $0"),
    [OP_Equal] = {ANY_TYPE("$0 == $1"), .is_predicate = true},
    [OP_Erf] = LIBRARY_CALL("erf$f($0)"),
    [OP_Exp] = LIBRARY_CALL("compute_exp$f($0)"),
    [OP_Floor] = {"floor$f($0)"},
    [OP_Gelu] = ERF_GELU,
    [OP_Greater] = {ANY_TYPE("$0 > $1"), .is_predicate = true},
    [OP_GreaterOrEqual] = {ANY_TYPE("$0 >= $1"), .is_predicate = true},
    [OP_HardSigmoid] = {CLAMP_TO_UNIT("${alpha} * $0 + ${beta}")},
    [OP_HardSwish] = {"$0 * " CLAMP_TO_UNIT("$0 * (1.0$f / 6) + 0.5$f")},
    [OP_IsNaN] = {"$0 != $0", .is_predicate = true},
    [OP_LeakyRelu] = {"$0 < 0 ? ${alpha} * $0 : $0"},
    [OP_Less] = {ANY_TYPE("$0 < $1"), .is_predicate = true},
    [OP_LessOrEqual] = {ANY_TYPE("$0 <= $1"), .is_predicate = true},
    [OP_Log] = LIBRARY_CALL("log$f($0)"),
    [OP_Max] = {"($0 > $1) | ($0 != $0) ? $0 : $1", "$0 > $1 ? $0 : $1"},
    [OP_Mean] = {"$0 + $1"},
    [OP_Min] = {"($0 < $1) | ($0 != $0) ? $0 : $1", "$0 < $1 ? $0 : $1"},
    [OP_Mish] = LIBRARY_CALL("$0 * tanh$f" SOFTPLUS),
    [OP_Mod] = {.integer = "$1 ? $0 % $1 : ($U)fail_division(tile)",
                .signed_integer = "$1 == -1 ? 0 : !$1 ? fail_division(tile) : "
                                  "$0 % $1 + ($0 % $1 && ($0 < 0) != ($1 < 0) ? $1 : 0)"},
    [OP_Mul] = {"$0 * $1", "($U)$0 * ($U)$1"},
    [OP_Neg] = {"-$0", "-($U)$0"},
    [OP_Not] = {.integer = "!$0"},
    [OP_Or] = {.integer = "$0 | $1"},
    [OP_PRelu] = {"$0 < 0 ? $0 * $1 : $0", "$0", "$0 < 0 ? ($U)$0 * ($U)$1 : ($U)$0"},
    [OP_Reciprocal] = {"1 / $0"},
    [OP_Relu] = {ANY_TYPE("$0 < 0 ? 0 : $0")},
    [OP_Round] = {"rint$f($0)"},
    [OP_Selu] = LIBRARY_CALL("${gamma} * ($0 > 0 ? $0 : ${alpha} * expm1$f($0))"),
    [OP_Shrink] = {"$0 < -${lambd} ? $0 + ${bias} : $0 > ${lambd} ? $0 - ${bias} : 0"},
    [OP_Sigmoid] = WRAPPED_CALL("-$0", "compute_exp", "1 / (1 + $1)"),
    [OP_Sign] = {"$0 > 0 ? 1 : $0 < 0 ? -1 : $0 == 0 ? 0 : $0", "$0 > 0", "($0 > 0) - ($0 < 0)"},
    [OP_Sin] = LIBRARY_CALL("sin$f($0)"),
    [OP_Sinh] = LIBRARY_CALL("sinh$f($0)"),
    [OP_Softplus] = LIBRARY_CALL(SOFTPLUS),
    [OP_Softsign] = {"$0 / (1 + fabs$f($0))"},
    [OP_Sqrt] = {"sqrt$f($0)"},
    [OP_Sub] = {"$0 - $1", "($U)$0 - ($U)$1"},
    [OP_Sum] = {"$0 + $1"},
    [OP_Swish] = SWISH,
    [OP_Tan] = LIBRARY_CALL("tan$f($0)"),
    [OP_Tanh] = LIBRARY_CALL("tanh$f($0)"),
    [OP_ThresholdedRelu] = {"$0 > ${alpha} ? $0 : 0"},
    [OP_Where] = {ANY_TYPE("$0 ? $1 : $2")},
    [OP_Xor] = {.integer = "$0 ^ $1"},
    [MS_Gelu] = ERF_GELU,
    [MS_QuickGelu] = SWISH,
};

const char *formula_get_storage_type(DType dtype) {
    return storage_types[dtype];
}

DType formula_get_compute_dtype(DType dtype) {
    return dtype == DT_FLOAT16 || dtype == DT_BFLOAT16 ? DT_FLOAT32 : dtype;
}

const char *formula_decode_element(Arena *arena, DType dtype, const char *operand) {
    if (formula_get_compute_dtype(dtype) == dtype) return operand;
    return arena_printf(arena, "decode_%s(%s)", dtype_get_name(dtype), operand);
}

const char *formula_encode_element(Arena *arena, DType dtype, const char *operand) {
    if (formula_get_compute_dtype(dtype) == dtype) return operand;
    return arena_printf(arena, "encode_%s(%s)", dtype_get_name(dtype), operand);
}

static void append_float_literal(Buffer *out, double value, DType dtype) {
    bool is_float32 = dtype != DT_FLOAT64, is_negative = signbit(value);
    buffer_append_string(out, is_negative ? "(-" : "");
    if (isfinite(value)) {
        buffer_append_double(out, fabs(value), is_float32);
        buffer_append_string(out, is_float32 ? "f" : "");
    } else {
        buffer_append_string(out, isnan(value) ? "NAN" : "INFINITY");
    }
    buffer_append_string(out, is_negative ? ")" : "");
}

static int64_t get_opset(const Node *node) {
    return scope_get_opset(node->scope, node->op->domain);
}

static int64_t get_int_attr(const Node *node, const char *name) {
    return schema_get_int(node_get_opcode(node), get_opset(node), node->attrs, name);
}

static const char *get_string_attr(const Node *node, const char *name) {
    return schema_get_string(node_get_opcode(node), get_opset(node), node->attrs, name);
}

// Replaces the placeholders of a template, other than the operands. `node` supplies the attributes.
static const char *expand_template(Arena *arena, const char *text, DType dtype, const Node *node) {
    if (!text) return nullptr;
    Buffer *out = buffer_new(arena);
    for (; *text; text++) {
        switch (*text == '$' ? text[1] : 0) {
        case 'f': buffer_append_string(out, dtype == DT_FLOAT64 ? "" : "f"); break;
        case 'U': buffer_append_string(out, dtype_get_bit_width(dtype) > 32 ? "uint64_t" : "uint32_t"); break;
        case 'W': buffer_append_integer(out, dtype_get_bit_width(dtype)); break;
        case '{':
            assert(node);
            const char *name = arena_copy(arena, text + 2, strcspn(text + 2, "}"));
            append_float_literal(
                out, schema_get_float(node_get_opcode(node), get_opset(node), node->attrs, name), dtype);
            text += strlen(name) + 1;
            break;
        default: buffer_append_char(out, *text); continue;
        }
        text++;
    }
    return buffer_get_string(out);
}

const char *formula_substitute(Arena *arena, const char *text, const char *const *operands,
                               const char *size) {
    Buffer *out = buffer_new(arena);
    for (char *end; *text; text = end) {
        end = (char *)text + 1;
        if (*text != '$')
            buffer_append_char(out, *text);
        else
            buffer_append_string(out, *end == 'N' ? (end++, size) : operands[strtoul(end, &end, 10)]);
    }
    return buffer_get_string(out);
}

static Formula instantiate_template(Arena *arena, Template template, DType dtype, const Node *node) {
    const char *text = dtype_is_float(dtype)                               ? template.floating
                       : dtype_is_signed(dtype) && template.signed_integer ? template.signed_integer
                                                                           : template.integer;
    return (Formula){.text = expand_template(arena, text, dtype, node),
                     .argument = expand_template(arena, template.argument, dtype, node),
                     .result = expand_template(arena, template.result, dtype, node),
                     .dtype = template.is_predicate ? DT_BOOL : dtype,
                     .is_library_call = template.is_library_call};
}

static const char *convert_value(Arena *arena, const char *operand, DType from, DType to) {
    if (from == to) return operand;
    if (to == DT_BOOL) return arena_printf(arena, "%s != 0", operand);
    if (formula_get_compute_dtype(to) != to)
        return formula_decode_element(arena, to, formula_encode_element(arena, to, operand));
    if (!dtype_is_float(from) || dtype_is_float(to)) return operand;
    DType wide = to == DT_UINT64 ? to : to == DT_INT64 || to == DT_UINT32 ? DT_INT64 : DT_INT32;
    return arena_printf(arena, "truncate_to_%s(%s)", dtype_get_name(wide), operand);
}

Formula formula_from_cast(Arena *arena, DType from, DType to) {
    return (Formula){.text = storage_types[to] ? convert_value(arena, "$0", from, to) : nullptr,
                     .dtype = to,
                     .is_conversion = formula_get_compute_dtype(from) == formula_get_compute_dtype(to)};
}

static Template create_clip_template(Arena *arena, const Node *node) {
    bool has_min = node_get_operand(node, 1), has_max = node_get_operand(node, 2);
    const char *min = has_min ? "$1" : attrs_find(node->attrs, "min") ? "${min}" : nullptr;
    const char *max = has_max ? (has_min ? "$2" : "$1") : attrs_find(node->attrs, "max") ? "${max}" : nullptr;
    const char *text = min ? arena_printf(arena, "($0 < %s ? %s : $0)", min, min) : "$0";
    return (Template){ANY_TYPE(max ? arena_printf(arena, "%s > %s ? %s : %s", text, max, max, text) : text)};
}

static Template create_power_template(Arena *arena, const Node *node, const DType *dtypes) {
    double exponent = idiom_get_constant_operand(arena, node, 1);
    if (dtype_is_float(dtypes[0]) && (exponent == 2 || exponent == 3))
        return (Template){.floating = exponent == 2 ? "$0 * $0" : "$0 * $0 * $0"};
    bool is_same_type = formula_get_compute_dtype(dtypes[0]) == formula_get_compute_dtype(dtypes[1]);
    return (Template){.floating = is_same_type ? "pow$f($0, $1)" : "pow($0, $1)",
                      .integer = dtype_is_float(dtypes[1])
                                     ? convert_value(arena, "pow($0, $1)", DT_FLOAT64, dtypes[0])
                                     : "compute_integer_power($0, $1)",
                      .is_library_call = true};
}

// Returns the template of `node`, which for some operators depends on the attributes or operands.
static Template select_template(Arena *arena, const Node *node, const DType *dtypes) {
    switch (node_get_opcode(node)) {
    case OP_Clip: return create_clip_template(arena, node);
    case OP_Pow: return create_power_template(arena, node, dtypes);
    case OP_BitShift:
        return (Template){.integer = string_equal(get_string_attr(node, "direction"), "LEFT")
                                         ? "($U)$1 < $W ? ($U)$0 << $1 : 0"
                                         : "($U)$1 < $W ? $0 >> $1 : 0"};
    case OP_IsInf:
        return (Template){.floating =
                              arena_printf(arena, "(%d & ($0 == INFINITY)) | (%d & ($0 == -INFINITY))",
                                           !!get_int_attr(node, "detect_positive"),
                                           !!get_int_attr(node, "detect_negative")),
                          .is_predicate = true};
    case OP_Gelu:
        // (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), and exp is the faster function.
        if (!string_equal(get_string_attr(node, "approximate"), "tanh")) break;
        return (Template)WRAPPED_CALL("-1.5957691216057308$f * ($0 + 0.044715$f * $0 * $0 * $0)",
                                      "compute_exp", "$0 / (1 + $1)");
    case OP_Mod:
        if (!get_int_attr(node, "fmod")) break;
        return (Template){"fmod$f($0, $1)", templates[OP_Mod].integer,
                          "$1 == -1 ? 0 : $1 ? $0 % $1 : fail_division(tile)"};
    default: break;
    }
    return templates[node_get_opcode(node)];
}

Formula formula_from_node(Arena *arena, const Node *node, const DType *dtypes) {
    OpCode opcode = node_get_opcode(node);
    if (opcode == OP_Cast)
        return formula_from_cast(arena, dtypes[0], dtype_from_number(get_int_attr(node, "to")));
    return instantiate_template(arena, select_template(arena, node, dtypes), dtypes[opcode == OP_Where],
                                node);
}

// This form is faster, and does not cancel for a negative operand.
Formula formula_from_shifted_tanh(Arena *arena, DType dtype) {
    return instantiate_template(arena, (Template)WRAPPED_CALL("-2 * $0", "compute_exp", "2 / (1 + $1)"),
                                dtype, nullptr);
}

Formula formula_from_literal(Arena *arena, Graph *graph, const Literal *literal) {
    DType dtype = literal->dtype;
    if (!storage_types[dtype]) return (Formula){.dtype = dtype};
    const void *data = blob_load(&graph->weights, literal->blob, arena);
    Buffer *out = buffer_new(arena);
    if (dtype_is_float(dtype)) {
        append_float_literal(out, element_get_double(dtype, data, 0), dtype);
    } else {
        int64_t value = element_get_integer(dtype, data, 0);
        if (value == INT64_MIN)
            buffer_append_string(out, "INT64_MIN");
        else
            buffer_append_integer(out, value);
    }
    return (Formula){.text = buffer_get_string(out), .dtype = dtype};
}

Formula formula_from_reduction(Arena *arena, LoopReductionKind kind, DType dtype) {
    static const OpCode opcodes[] = {[LOOP_REDUCTION_SUM] = OP_Add,
                                     [LOOP_REDUCTION_MEAN] = OP_Mean,
                                     [LOOP_REDUCTION_MAX] = OP_Max,
                                     [LOOP_REDUCTION_MIN] = OP_Min,
                                     [LOOP_REDUCTION_PROD] = OP_Mul};
    return dtype == DT_BOOL ? (Formula){.dtype = dtype}
                            : instantiate_template(arena, templates[opcodes[kind]], dtype, nullptr);
}

const char *formula_get_identity(Arena *arena, LoopReductionKind kind, DType dtype) {
    bool is_max = kind == LOOP_REDUCTION_MAX;
    if (!is_max && kind != LOOP_REDUCTION_MIN) return kind == LOOP_REDUCTION_PROD ? "1" : "0";
    if (dtype_is_float(dtype)) return is_max ? "-INFINITY" : "INFINITY";
    if (!dtype_is_signed(dtype)) return is_max ? "0" : "-1";
    return arena_printf(arena, "INT%d_%s", dtype_get_bit_width(dtype), is_max ? "MIN" : "MAX");
}
