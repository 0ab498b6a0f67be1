#include "transforms/decompose/einsum.h"

#include <ctype.h>

// A tensor with a label for each axis. The axes of an ellipsis have the labels 1, 2, ... from its end, which
// are below every letter.
typedef struct {
    Value *value;
    char labels[MAX_RANK + 1];
} Operand;

// Expands the `length` characters of `term` to `rank` labels, or if `rank` is negative, with an ellipsis of
// `*ellipsis_rank` axes. Raises `*ellipsis_rank` to that of the term.
static bool parse_term(const char *term, size_t length, int rank, int *ellipsis_rank, char *labels) {
    int letter_count = 0, count = 0;
    for (size_t i = 0; i < length; i++) letter_count += isalpha((unsigned char)term[i]) != 0;
    int own_rank = rank < 0 ? *ellipsis_rank : rank - letter_count;
    MATCH(own_rank >= 0 && own_rank < 'A' && letter_count + own_rank <= MAX_RANK);
    *ellipsis_rank = MAX(*ellipsis_rank, own_rank);
    for (size_t i = 0; i < length; i++) {
        if (term[i] == '.')
            while (own_rank) labels[count++] = (char)own_rank--;
        if (!isalpha((unsigned char)term[i])) continue;
        MATCH(!strchr(labels, term[i]));
        labels[count++] = term[i];
    }
    return own_rank == 0;
}

static int count_label_uses(const Operand *operands, size_t count, char label) {
    int use_count = 0;
    for (size_t i = 0; i < count; i++) use_count += strchr(operands[i].labels, label) != nullptr;
    return use_count;
}

// Fills an entry of `operands` for each operand, and one more for the output.
static bool parse_equation(const Emitter *emitter, Operand *operands) {
    const char *term = op_get_string_attr(&emitter->context, "equation");
    size_t count = emitter->node->operand_count;
    int ellipsis_rank = 0;
    for (size_t i = 0; i < count; i++) {
        size_t length = strcspn(term, ",-");
        operands[i].value = emitter_get_operand(emitter, i);
        int rank = abstract_value_get(operands[i].value)->rank;
        MATCH(rank >= 0 && parse_term(term, length, rank, &ellipsis_rank, operands[i].labels));
        MATCH((term[length] == ',') == (i + 1 < count));
        term += length + (term[length] == ',');
    }
    char *output = operands[count].labels;
    if (*term) return parse_term(term, strlen(term), -1, &ellipsis_rank, output);
    int rank = 0;
    while (ellipsis_rank) output[rank++] = (char)ellipsis_rank--;
    for (int letter = 'A'; letter <= 'z'; letter++) {
        char label = (char)letter;
        if (count_label_uses(operands, count, label) != 1) continue;
        MATCH(rank < MAX_RANK);
        output[rank++] = label;
    }
    return true;
}

static int find_axis(const Operand *operand, char label) {
    const char *position = strchr(operand->labels, label);
    return position ? (int)(position - operand->labels) : -1;
}

// Sums over the axes whose labels neither `other`, which may be nullptr, nor the `later` operands have.
static Operand sum_private_axes(Emitter *emitter, const Operand *operand, const Operand *other,
                                const Operand *later, size_t later_count) {
    Operand result = {};
    int64_t axes[MAX_RANK];
    size_t summed_count = 0, rank = 0;
    for (const char *label = operand->labels; *label; label++) {
        if ((other && find_axis(other, *label) >= 0) || count_label_uses(later, later_count, *label))
            result.labels[rank++] = *label;
        else
            axes[summed_count++] = label - operand->labels;
    }
    result.value = emitter_reduce(emitter, OP_ReduceSum, operand->value, false, axes, summed_count);
    return result;
}

// Returns `operand` with its axes in the order of `labels`, and an axis of size 1 for each label that it
// lacks.
static Value *arrange_axes(Emitter *emitter, const Operand *operand, const char *labels) {
    int64_t perm[MAX_RANK], new_axes[MAX_RANK];
    size_t rank = 0, new_count = 0;
    for (const char *label = labels; *label; label++) {
        if (find_axis(operand, *label) >= 0)
            perm[rank++] = find_axis(operand, *label);
        else
            new_axes[new_count++] = label - labels;
    }
    return emitter_unsqueeze(emitter, emitter_transpose(emitter, operand->value, perm, rank), new_axes,
                             new_count);
}

// The roles of the labels in one MatMul. '~' is a label that no operand has.
typedef struct {
    char batch[2 * MAX_RANK + 1], contracted[MAX_RANK + 1];
    char row, column;
} Contraction;

static void append_label(char *labels, char label) {
    labels[strlen(labels)] = label;
}

// MatMul broadcasts its batch axes, so all free axes but one of each operand can be batch axes. That needs no
// Reshape, and so no sizes.
static Contraction classify_labels(const Operand *left, const Operand *right, const Operand *later,
                                   size_t later_count) {
    Contraction result = {.row = '~', .column = '~'};
    for (const char *label = left->labels; *label; label++) {
        if (find_axis(right, *label) >= 0) {
            append_label(count_label_uses(later, later_count, *label) ? result.batch : result.contracted,
                         *label);
            continue;
        }
        if (result.row != '~') append_label(result.batch, result.row);
        result.row = *label;
    }
    for (const char *label = right->labels; *label; label++) {
        if (find_axis(left, *label) >= 0) continue;
        if (result.column != '~') append_label(result.batch, result.column);
        result.column = *label;
    }
    return result;
}

// Returns `operand` as [batch..., free_label, contracted], with the contracted axes merged.
static Value *emit_matrix(Emitter *emitter, const Operand *operand, const Contraction *contraction,
                          char free_label) {
    const char *labels =
        arena_printf(emitter->arena, "%s%c%s", contraction->batch, free_label, contraction->contracted);
    Value *matrix = arrange_axes(emitter, operand, labels);
    if (!contraction->contracted[1]) return matrix;
    int64_t sizes[MAX_RANK] = {};
    size_t rank = strlen(contraction->batch) + 2;
    sizes[rank - 1] = -1;
    return emitter_reshape(emitter, matrix, sizes, rank);
}

static Value *emit_product(Emitter *emitter, const Operand *left, const Operand *right,
                           const Contraction *contraction) {
    for (const char *label = contraction->contracted; *label; label++) {
        int64_t left_size = emitter_get_static_size(left->value, find_axis(left, *label)),
                right_size = emitter_get_static_size(right->value, find_axis(right, *label));
        REQUIRE(emitter, (left_size == 1) == (right_size == 1), "it may broadcast a contracted axis");
    }
    size_t rank = strlen(contraction->batch) + 2;
    Value *rows = emit_matrix(emitter, left, contraction, contraction->row), *columns;
    if (contraction->contracted[1]) {
        int64_t perm[MAX_RANK];
        for (size_t i = 0; i < rank; i++) perm[i] = (int64_t)(i + 2 < rank ? i : 2 * rank - 3 - i);
        columns = emitter_transpose(emitter, emit_matrix(emitter, right, contraction, contraction->column),
                                    perm, rank);
    } else {
        columns = arrange_axes(emitter, right,
                               arena_printf(emitter->arena, "%s%s%c", contraction->batch,
                                            contraction->contracted, contraction->column));
    }
    Value *product = EMIT(emitter, MatMul, rows, columns);
    if (contraction->column == '~') product = emitter_squeeze(emitter, product, INTS((int64_t)rank - 1));
    return contraction->row == '~' ? emitter_squeeze(emitter, product, INTS((int64_t)rank - 2)) : product;
}

// Contracts `left` with the first of `operands`, whose others are the later operands and the output.
static Operand contract_pair(Emitter *emitter, const Operand *left, const Operand *operands,
                             size_t later_count) {
    Operand first = sum_private_axes(emitter, left, operands, operands + 1, later_count), result = {};
    Operand second = sum_private_axes(emitter, operands, left, operands + 1, later_count);
    Contraction contraction = classify_labels(&first, &second, operands + 1, later_count);
    if (strlen(contraction.batch) + strlen(contraction.contracted) + 2 > MAX_RANK) {
        emitter_fail(emitter, "it has too many labels");
        return result;
    }
    memcpy(result.labels, contraction.batch, strlen(contraction.batch));
    if (contraction.row != '~') append_label(result.labels, contraction.row);
    if (contraction.column != '~') append_label(result.labels, contraction.column);
    result.value = *contraction.contracted ? emit_product(emitter, &first, &second, &contraction)
                                           : EMIT(emitter, Mul, arrange_axes(emitter, &first, result.labels),
                                                  arrange_axes(emitter, &second, result.labels));
    return result;
}

Value *decompose_einsum(Emitter *emitter) {
    size_t count = emitter->node->operand_count;
    Operand *operands = NEW_ARRAY(emitter->arena, Operand, count + 1);
    REQUIRE(emitter, parse_equation(emitter, operands),
            "a term of its equation repeats a label, or a rank is unknown");
    // Intermediate results may exceed the range of a 16-bit float.
    for (size_t i = 0; i < count && count > 2; i++)
        operands[i].value = emitter_widen(emitter, operands[i].value);
    Operand result = operands[0];
    for (size_t i = 1; i < count; i++) result = contract_pair(emitter, &result, &operands[i], count - i);
    result = sum_private_axes(emitter, &result, nullptr, &operands[count], 1);
    return emitter_cast(emitter, arrange_axes(emitter, &result, operands[count].labels), emitter->dtype);
}
