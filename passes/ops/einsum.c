#include "ops/einsum.h"

#include <ctype.h>

// Binds the labels of `term` to the sizes of `operand`. Returns the next term, or nullptr if the labels do
// not match the rank.
static const char *bind_labels(const OpContext *context, const char *term, const AbstractValue *operand,
                               Einsum *einsum) {
    size_t length = strcspn(term, ",-");
    int label_count = 0, axis = 0;
    for (size_t i = 0; i < length; i++) label_count += isalpha((unsigned char)term[i]) != 0;
    int ellipsis_rank = operand->rank - label_count;
    if (ellipsis_rank < 0 || (ellipsis_rank && !memchr(term, '.', length))) return nullptr;
    for (size_t i = 0; i < length; i++) {
        unsigned char label = (unsigned char)term[i];
        if (isalpha(label) && label < COUNT_OF(einsum->sizes)) {
            const Expr *size = operand->dims[axis++];
            einsum->sizes[label] = einsum->use_counts[label]++
                                       ? sym_broadcast(context->symbols, einsum->sizes[label], size)
                                       : size;
        } else if (label == '.' && ellipsis_rank) {
            op_broadcast_dims(context, einsum->batch, MAX_RANK, operand->dims + axis, ellipsis_rank);
            einsum->batch_rank = MAX(einsum->batch_rank, ellipsis_rank);
            axis += ellipsis_rank;
            ellipsis_rank = 0;
        }
    }
    return term + length + (term[length] == ',');
}

bool einsum_parse_equation(const OpContext *context, Einsum *einsum) {
    *einsum = (Einsum){.remainder = attrs_get_string(context->attrs, "equation", nullptr)};
    for (int i = 0; i < MAX_RANK; i++) einsum->batch[i] = op_make_constant_dim(context, 1);
    for (uint32_t i = 0; i < context->node->operand_count && einsum->remainder; i++)
        einsum->remainder = bind_labels(context, einsum->remainder, op_get_input(context, i), einsum);
    return einsum->remainder;
}
