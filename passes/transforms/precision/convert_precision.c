// convert-precision: converts a graph between float32, float16 and bfloat16. precision.h lists the steps.
#include "manager/measurements.h"
#include "transforms/precision/precision.h"

#include <inttypes.h>

static bool check_opset(const Converter *converter) {
    int64_t opset = scope_get_opset(converter->run->graph->root, "");
    if (opset && (opset < OLDEST_KNOWN_OPSET || opset > NEWEST_KNOWN_OPSET))
        return fail(converter->run->error, ERROR_UNPROCESSABLE,
                    "the graph has opset %" PRId64 ", and only opsets %d to %d are supported", opset,
                    OLDEST_KNOWN_OPSET, NEWEST_KNOWN_OPSET);
    return converter->target != DT_BFLOAT16 || opset >= FIRST_OPSET_WITH_BFLOAT16 ||
           fail(converter->run->error, ERROR_UNPROCESSABLE,
                "bfloat16 needs opset %d or later, and the graph has opset %" PRId64
                ": run convert-opset first, with opset 22 for a graph with convolutions",
                FIRST_OPSET_WITH_BFLOAT16, opset);
}

// Counts the converted nodes and constants, and explains each node that does not get the target dtype.
static void report_assignment(const Converter *converter) {
    int64_t converted_count = 0, unconverted_count = 0, constant_count = 0;
    EACH (entry, converter->groups) {
        const PortGroup *group = *entry;
        if (!group->node || !group->dtype) continue;
        if (group->dtype == converter->target) {
            converted_count += group->kind != GROUP_INTERFACE && group->source_dtype != group->dtype;
            continue;
        }
        unconverted_count +=
            group->kind == GROUP_ARITHMETIC || (group->kind == GROUP_OPAQUE && group->reason);
        if (group->reason && group->kind != GROUP_MOVEMENT)
            pass_emit_remark(converter->run, group->node, "uses %s: %s", dtype_get_name(group->dtype),
                             group->reason);
    }
    EACH (tensor, converter->tensors)
        constant_count += (*tensor)->literal && (*tensor)->dtype != (*tensor)->source_dtype;
    pass_set_stat(converter->run, "converted", converted_count);
    pass_set_stat(converter->run, "not_converted", unconverted_count);
    pass_set_stat(converter->run, "constants_converted", constant_count);
}

static bool run_convert_precision(PassRun *run) {
    Converter converter = {.run = run,
                           .rewriter = rewriter_new(run),
                           .arena = run->arena,
                           .keeps_io = pass_get_bool(run, "keep_io"),
                           .kept_nodes = hash_map_new(run->arena),
                           .opaque_scopes = hash_map_new(run->arena)};
    // Here "keep" selects a dtype. It does not prevent inlining, or the renaming of a result.
    converter.rewriter.is_kept = nullptr;
    converter.rewriter.kept_count = 0;
    TRY(dtype_parse(json_string_value(json_get_field(run->params, "dtype")), &converter.target, run->error));
    TRY(check_opset(&converter) && precision_prepare_functions(&converter));
    precision_collect_groups(&converter);
    if (converter.target != DT_FLOAT32) precision_find_hazards(&converter);
    precision_assign_dtypes(&converter);
    report_assignment(&converter);
    precision_apply_dtypes(&converter);
    return true;
}

static unsigned get_measurement_needs(const json_t *params) {
    if (json_get_field(params, "max_error")) return MEASURE_RANGES;
    bool is_widening = string_equal(json_string_value(json_get_field(params, "dtype")), "float32");
    return is_widening ? 0 : MEASURE_RANGES | MEASURE_OPTIONAL;
}

const Pass convert_precision_pass = {
    .name = "convert-precision",
    .summary = "Converts the graph to float16, bfloat16 or float32, with the fewest Casts.",
    .params =
        (const Param[]){
            {.name = "dtype",
             .kind = PARAM_STRING,
             .summary = "The dtype in which the graph computes and stores its weights.",
             .required = true,
             .choices = (const char *const[]){"float16", "bfloat16", "float32", nullptr}},
            {.name = "keep",
             .kind = PARAM_NODES,
             .summary = "Nodes that compute in float32, or that keep their dtype if \"dtype\" is float32."},
            {.name = "keep_io",
             .kind = PARAM_BOOL,
             .summary = "The inputs and outputs of the graph keep their dtypes.",
             .default_value = "true"},
            MAX_ERROR_PARAM,
            {}},
    .run = run_convert_precision,
    .get_measurement_needs = get_measurement_needs,
    .analyses = ANALYSIS_LOAD_CHECKS};
