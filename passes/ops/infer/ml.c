// Shape rules of the operators of ai.onnx.ml. Most read a matrix of N examples by C features, or one example
// of rank 1.
#include "ops/infer/rules.h"

static void set_matrix_output(OpContext *context, size_t port, DType dtype, int64_t column_count) {
    OP_SET_OUTPUT_DIMS(context, port, dtype, op_get_example_count(context),
                       column_count > 0 ? op_make_constant_dim(context, column_count) : nullptr);
}

static void infer_classifier(OpContext *context) {
    int64_t string_count = op_get_list_length(context, "classlabels_strings");
    int64_t class_count = string_count + op_get_list_length(context, "classlabels_ints") +
                          op_get_list_length(context, "classlabels_int64s");
    OP_SET_OUTPUT_DIMS(context, 0, string_count ? DT_STRING : DT_INT64, op_get_example_count(context));
    // Without probabilities, a support vector machine may return one score for each pair of classes.
    bool has_class_scores = context->code != ML_SVMClassifier || op_get_list_length(context, "prob_a");
    // With one row of coefficients and two classes, ONNX Runtime returns two scores.
    int64_t row_count = op_get_list_length(context, "intercepts");
    if (context->code == ML_LinearClassifier && row_count != class_count &&
        (row_count != 1 || class_count != 2))
        has_class_scores = false;
    set_matrix_output(context, 1, DT_FLOAT32, has_class_scores && class_count > 1 ? class_count : 0);
}

static DType get_encoded_dtype(const OpContext *context) {
    const Literal *values = attrs_get_tensor(context->attrs, "values_tensor");
    if (values) return values->dtype;
    if (op_get_list_length(context, "values_strings")) return DT_STRING;
    if (op_get_list_length(context, "values_int64s")) return DT_INT64;
    if (op_get_list_length(context, "values_floats")) return DT_FLOAT32;
    // CategoryMapper, and LabelEncoder of opset 1, map strings to integers and back.
    DType input_dtype = op_get_input(context, 0)->dtype;
    return input_dtype == DT_STRING ? DT_INT64 : input_dtype == DT_INT64 ? DT_STRING : DT_UNDEFINED;
}

static void infer_one_hot_encoder(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int64_t category_count =
        op_get_list_length(context, "cats_strings") + op_get_list_length(context, "cats_int64s");
    AbstractValue *output = op_set_output(context, 0, DT_FLOAT32, x->rank < 0 ? -1 : x->rank + 1);
    for (int i = 0; i < output->rank; i++)
        output->dims[i] = i < x->rank ? x->dims[i] : op_make_constant_dim(context, category_count);
}

// ONNX Runtime returns a matrix of one row for a vector, and the specification a vector.
static void infer_feature_extractor(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0), *indices = op_get_input(context, 1);
    if (x->rank < 2) {
        op_set_output(context, 0, x->dtype, -1);
        return;
    }
    op_set_output_like(context, 0, x->dtype, x)->dims[x->rank - 1] =
        indices->rank < 0 ? nullptr : sym_multiply_all(context->symbols, indices->dims, indices->rank);
}

static void infer_feature_vectorizer(OpContext *context) {
    const Attr *sizes = attrs_find_list(context->attrs, "inputdimensions", ATTR_INT);
    int64_t column_count = 0;
    for (size_t i = 0; sizes && i < sizes->count; i++) column_count += MIN(MAX(sizes->ints[i], 0), INT32_MAX);
    set_matrix_output(context, 0, DT_FLOAT32, column_count);
}

// Abstract values do not describe maps among the graph's inputs, so the dtype comes from the declared type.
static void infer_dict_vectorizer(OpContext *context) {
    const Type *map = op_has_input(context, 0) ? node_get_operand(context->node, 0)->info.type : nullptr;
    int64_t vocabulary_size =
        op_get_list_length(context, "string_vocabulary") + op_get_list_length(context, "int64_vocabulary");
    OP_SET_OUTPUT_DIMS(context, 0,
                       map && map->kind == TYPE_MAP && map->element ? map->element->dtype : DT_UNDEFINED,
                       op_make_constant_dim(context, 1), op_make_constant_dim(context, vocabulary_size));
}

static void infer_cast_map(OpContext *context) {
    const char *target = op_get_string_attr(context, "cast_to");
    op_set_output(context, 0,
                  string_equal(target, "TO_STRING")  ? DT_STRING
                  : string_equal(target, "TO_INT64") ? DT_INT64
                                                     : DT_FLOAT32,
                  -1);
}

static void infer_zip_map(OpContext *context) {
    Arena *arena = context->analysis->arena;
    AbstractValue score = {.kind = TYPE_TENSOR, .dtype = DT_FLOAT32, .rank = -1};
    AbstractValue map = {.kind = TYPE_MAP,
                         .dtype = op_get_list_length(context, "classlabels_strings") ? DT_STRING : DT_INT64,
                         .rank = -1,
                         .item = CLONE(arena, &score, 1)};
    context->outputs[0] = (AbstractValue){.kind = TYPE_SEQUENCE, .rank = -1, .item = CLONE(arena, &map, 1)};
}

void infer_ml_operator(OpContext *context) {
    const AbstractValue *x = op_get_input(context, 0);
    int64_t target_count = attrs_get_int(context->attrs, "n_targets", 0);
    switch (context->code) {
    case ML_Binarizer:
    case ML_Imputer: op_set_output_like(context, 0, x->dtype, x); break;
    case ML_Normalizer:
    case ML_Scaler: op_set_output_like(context, 0, DT_FLOAT32, x); break;
    case ML_CategoryMapper:
    case ML_LabelEncoder: op_set_output_like(context, 0, get_encoded_dtype(context), x); break;
    case ML_LinearClassifier:
    case ML_SVMClassifier:
    case ML_TreeEnsembleClassifier: infer_classifier(context); break;
    case ML_LinearRegressor:
        set_matrix_output(context, 0, DT_FLOAT32, op_get_int_attr(context, "targets"));
        break;
    case ML_SVMRegressor: set_matrix_output(context, 0, DT_FLOAT32, 1); break;
    case ML_TreeEnsembleRegressor: set_matrix_output(context, 0, DT_FLOAT32, target_count); break;
    case ML_TreeEnsemble: set_matrix_output(context, 0, x->dtype, target_count); break;
    case ML_OneHotEncoder: infer_one_hot_encoder(context); break;
    case ML_ArrayFeatureExtractor: infer_feature_extractor(context); break;
    case ML_FeatureVectorizer: infer_feature_vectorizer(context); break;
    case ML_DictVectorizer: infer_dict_vectorizer(context); break;
    case ML_CastMap: infer_cast_map(context); break;
    case ML_ZipMap: infer_zip_map(context); break;
    default: break;
    }
}
