// Checks that the operator and the shapes of an in-place launch allow it. Nothing is taken from `lower`'s
// decision: the operator is that of the LoadOperator, and the shapes are the operands of the Tiling.
#include "backend/in_place.h"
#include "backend/schedule/checker.h"

#include <inttypes.h>

// Returns the node that produces operand `index` of `node` if it has `opcode`, and otherwise nullptr.
static const Node *find_producer(const Node *node, size_t index, OpCode opcode) {
    const Value *value = node ? plan_resolve_alias(node_get_operand(node, index)) : nullptr;
    while (value && node_get_opcode(value->node) == PB_AccessMemCrossStream)
        value = plan_resolve_alias(node_get_operand(value->node, 0));
    return value && node_get_opcode(value->node) == opcode ? value->node : nullptr;
}

typedef struct {
    const char *dtype_name;
    int64_t element_count; // -1 unless the shape is constant
} StaticShape;

static StaticShape read_shape(PlanChecker *checker, const Node *tiling, size_t index) {
    const Node *constant = find_producer(tiling, index, OP_Const);
    const Literal *sizes = constant ? attrs_get_tensor(constant->attrs, "value") : nullptr;
    if (!sizes || sizes->dtype != DT_INT64 || sizes->count > MAX_RANK)
        return (StaticShape){.element_count = -1};
    int64_t dims[MAX_RANK];
    if (sizes->count) blob_read(&checker->plan.graph->weights, sizes->blob, 0, dims, sizes->blob->size);
    return (StaticShape){.dtype_name = attrs_get_string(constant->annotations, ANNOTATION_DTYPE, ""),
                         .element_count = literal_count_elements((int)sizes->count, dims)};
}

static bool check_input(PlanChecker *checker, const Node *launch, size_t index, size_t input_count) {
    const Node *loader = find_producer(launch, LAUNCH_OPERATOR, PB_LoadOperator),
               *tiling = find_producer(launch, LAUNCH_TILING, PB_Tiling);
    const Attrs *annotations = loader ? loader->annotations : nullptr;
    const char *op_name = attrs_get_string(annotations, ANNOTATION_OP, "");
    if (!in_place_allows_input(opcode_find(attrs_get_string(annotations, "domain", ""), op_name), index))
        return fail_check(checker,
                          "in place: " INSTRUCTION_FORMAT
                          " overwrites input %zu, which operator \"%.60s\" does not allow",
                          node_get_label(launch), index, op_name);
    StaticShape input = read_shape(checker, tiling, 1 + index),
                output = read_shape(checker, tiling, 1 + 2 * input_count);
    return (input.element_count >= 0 && input.element_count == output.element_count &&
            string_equal(input.dtype_name, output.dtype_name)) ||
           fail_check(checker,
                      "in place: " INSTRUCTION_FORMAT
                      " overwrites input %zu, which lacks the static element count and dtype of the output",
                      node_get_label(launch), index);
}

static bool have_same_annotation(const Node *a, const Node *b, const char *name) {
    int64_t value = attrs_get_int(a->annotations, name, -1);
    return value >= 0 && value == attrs_get_int(b->annotations, name, -1);
}

bool plan_checker_check_in_place(PlanChecker *checker, const Node *launch, const Node **input,
                                 const Node **output) {
    int64_t index = attrs_get_int(launch->annotations, ANNOTATION_IN_PLACE, -1),
            input_count = (int64_t)launch->operand_count - LAUNCH_FIRST_INPUT - 1;
    if (node_get_opcode(launch) != PB_Launch || index < 0 || index >= input_count ||
        attrs_get_int(launch->annotations, ANNOTATION_WRITES, 0) != 1)
        return fail_check(
            checker, "in place: " INSTRUCTION_FORMAT " is not a launch with one output and input %" PRId64,
            node_get_label(launch), index);
    *input = find_producer(launch, LAUNCH_FIRST_INPUT + (size_t)index, PB_Alloc);
    *output = find_producer(launch, launch->operand_count - 1, PB_Alloc);
    // The buffer may be several inputs, also through views.
    for (size_t i = 0; *input && i < (size_t)input_count; i++)
        TRY(find_producer(launch, LAUNCH_FIRST_INPUT + i, PB_Alloc) != *input ||
            check_input(checker, launch, i, (size_t)input_count));
    return (*input && *output && *input != *output && (*input)->scope == launch->scope &&
            (*output)->scope == launch->scope && have_same_annotation(*input, *output, ANNOTATION_OFFSET) &&
            have_same_annotation(*input, *output, ANNOTATION_BYTES)) ||
           fail_check(checker,
                      "in place: input %" PRId64 " and the output of " INSTRUCTION_FORMAT
                      " are not two buffers of its scope with the same offset and size",
                      index, node_get_label(launch));
}
