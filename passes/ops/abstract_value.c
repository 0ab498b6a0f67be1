#include "ops/analysis_state.h"

const AbstractValue *abstract_value_get(const Value *value) {
    static const AbstractValue unknown = {.kind = TYPE_OTHER, .rank = -1};
    return value && value->pass_data ? value->pass_data : &unknown;
}

bool abstract_value_get_static_sizes(const AbstractValue *tensor, int64_t *sizes) {
    for (int i = 0; i < tensor->rank; i++) {
        MATCH(sym_is_constant(tensor->dims[i]));
        sizes[i] = tensor->dims[i]->constant;
    }
    return tensor->rank >= 0;
}

int64_t abstract_value_count_elements(const AbstractValue *tensor) {
    int64_t sizes[MAX_RANK];
    return abstract_value_get_static_sizes(tensor, sizes) ? literal_count_elements(tensor->rank, sizes) : -1;
}

bool abstract_value_has_same_shape(const AbstractValue *a, const AbstractValue *b) {
    MATCH(a->rank >= 0 && a->rank == b->rank);
    for (int i = 0; i < a->rank; i++) MATCH(a->dims[i] == b->dims[i]);
    return true;
}

const void *abstract_value_load_data(Analysis *analysis, const AbstractValue *tensor, Arena *scratch) {
    return blob_load(&analysis->graph->weights, tensor->literal->blob, scratch);
}

const Expr **abstract_value_get_elements(Analysis *analysis, const AbstractValue *tensor) {
    const Literal *literal = tensor->literal;
    if (tensor->elements || !literal || literal->count > MAX_TRACKED_ELEMENTS) return tensor->elements;
    if ((!dtype_is_integer(tensor->dtype) && tensor->dtype != DT_BOOL) || tensor->dtype == DT_UINT64)
        return nullptr;
    const void *data = abstract_value_load_data(analysis, tensor, analysis->arena);
    const Expr **elements = NEW_ARRAY(analysis->arena, const Expr *, literal->count);
    for (int64_t i = 0; i < literal->count; i++)
        elements[i] = sym_make_constant(analysis->symbols, element_get_integer(tensor->dtype, data, i));
    return ((AbstractValue *)tensor)->elements = elements;
}

const Expr *abstract_value_drop_overflow(const Expr *element, DType dtype) {
    if (!element) return nullptr;
    if (sym_is_constant(element))
        return dtype_wrap_integer(dtype, element->constant) == element->constant ? element : nullptr;
    bool fits = dtype == DT_INT64 ? sym_fits_int64(element) : dtype == DT_INT32 && sym_fits_int32(element);
    return fits ? element : nullptr;
}

static double estimate_element_count(const AbstractValue *tensor) {
    double count = tensor->rank < 0 ? -1 : 1;
    for (int i = 0; i < tensor->rank; i++) {
        double size = sym_estimate(tensor->dims[i]);
        count *= MAX(size, 0);
    }
    return count;
}

double abstract_value_estimate_bytes(const AbstractValue *tensor) {
    return dtype_get_bit_width(tensor->dtype)
               ? estimate_element_count(tensor) * dtype_get_bit_width(tensor->dtype) / 8
               : -1;
}

AbstractValue abstract_value_from_literal(Analysis *analysis, const Literal *literal) {
    AbstractValue result = {.kind = TYPE_TENSOR,
                            .dtype = literal->dtype,
                            .rank = literal->rank,
                            .dims = NEW_ARRAY(analysis->arena, const Expr *, literal->rank),
                            .literal = literal};
    for (int i = 0; i < literal->rank; i++)
        result.dims[i] = sym_make_constant(analysis->symbols, literal->dims[i]);
    return result;
}

bool abstract_value_is_placeholder_symbol(const char *symbol) {
    static const char *const placeholders[] = {"",     "?",    "*",   "-1",      "None",
                                               "none", "null", "unk", "unknown", "dynamic"};
    for (size_t i = 0; i < COUNT_OF(placeholders); i++)
        if (string_equal(symbol, placeholders[i])) return true;
    return !symbol;
}

AbstractValue abstract_value_from_type(Analysis *analysis, const Type *type, bool keep_symbols) {
    if (!type || type->kind == TYPE_SPARSE || type->kind >= TYPE_MAP) return *abstract_value_get(nullptr);
    AbstractValue result = {
        .kind = type->kind, .dtype = type->dtype, .rank = type->kind == TYPE_TENSOR ? type->rank : -1};
    result.dims = NEW_ARRAY(analysis->arena, const Expr *, MAX(result.rank, 0));
    for (int i = 0; i < result.rank; i++) {
        const Dim *dim = &type->dims[i];
        const char *name =
            keep_symbols && !abstract_value_is_placeholder_symbol(dim->symbol) ? dim->symbol : nullptr;
        result.dims[i] =
            dim->has_size && dim->size >= 0
                ? sym_make_constant(analysis->symbols, dim->size)
                : sym_make_symbol(analysis->symbols, name, i ? ESTIMATED_AXIS_SIZE : ESTIMATED_BATCH_SIZE);
    }
    if (type->kind == TYPE_TENSOR) return result;
    AbstractValue item = abstract_value_from_type(analysis, type->element, keep_symbols);
    // The tensors of a sequence may differ in shape, so a named size does not imply that they are equal.
    if (type->kind == TYPE_SEQUENCE) item = abstract_value_widen(analysis, &item, 0);
    result.item = CLONE(analysis->arena, &item, 1);
    return result;
}

AbstractValue abstract_value_widen(Analysis *analysis, const AbstractValue *original,
                                   uint32_t max_symbol_id) {
    AbstractValue widened = {.kind = original->kind,
                             .dtype = original->dtype,
                             .rank = original->rank,
                             .dims = CLONE(analysis->arena, original->dims, MAX(original->rank, 0))};
    for (int i = 0; i < original->rank; i++)
        if (original->dims[i]->max_symbol_id > max_symbol_id)
            widened.dims[i] = sym_make_symbol(analysis->symbols, nullptr, sym_estimate(original->dims[i]));
    if (!original->item) return widened;
    AbstractValue item = abstract_value_widen(analysis, original->item, max_symbol_id);
    widened.item = CLONE(analysis->arena, &item, 1);
    return widened;
}

AbstractValue abstract_value_join(Analysis *analysis, const AbstractValue *a, const AbstractValue *b) {
    if (a->kind != b->kind) return *abstract_value_get(nullptr);
    AbstractValue joined = {
        .kind = a->kind, .dtype = a->dtype ? a->dtype : b->dtype, .rank = a->rank == b->rank ? a->rank : -1};
    joined.dims = NEW_ARRAY(analysis->arena, const Expr *, MAX(joined.rank, 0));
    for (int i = 0; i < joined.rank; i++)
        joined.dims[i] = a->dims[i] == b->dims[i]
                             ? a->dims[i]
                             : sym_make_symbol(analysis->symbols, nullptr, sym_estimate(a->dims[i]));
    if (!a->item || !b->item) {
        joined.item = a->item ? a->item : b->item;
        return joined;
    }
    AbstractValue item = abstract_value_join(analysis, a->item, b->item);
    joined.item = CLONE(analysis->arena, &item, 1);
    return joined;
}
