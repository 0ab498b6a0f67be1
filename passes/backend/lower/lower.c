// lower: turns a compute graph into an execution graph, whose root holds Init, Main and DeInit.
//
// Instructions are deduplicated, and hoisted to Init, as they are created. Their operands are final by then,
// so one traversal and one dead-code elimination leave nothing to optimise. steps.h declares the steps. The
// time complexity is near-linear.
#include "analysis/totals.h"
#include "backend/lower/graphengine.h"
#include "backend/lower/steps.h"
#include "ir/order.h"
#include "rewrite/graphengine.h"

static void open_stages(Lowering *lowering, size_t input_count) {
    static const char *const feed_names[] = {"session",   "weights", "model_description", "streams",
                                             "allocator", "events",  "notifies"};
    lower_begin_task(lowering, lowering->root, "@feed");
    Instruction *predecessor = nullptr;
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        size_t output_count = stage == STAGE_MAIN ? lowering->graph->root->output->operand_count : 0;
        Instruction *instruction =
            instruction_append_to_block(lowering, lowering->root, PB_Init + stage, (Slots){}, output_count);
        instruction_add_dependency(lowering, instruction, predecessor);
        lowering->stages[stage] = block_open(lowering, predecessor = instruction, "body", 0);
    }
    Block *init = lowering->stages[STAGE_INIT];
    lowering->block = lowering->stages[STAGE_MAIN];
    for (int feed = 0; feed < FEED_COUNT; feed++) {
        Instruction *instruction =
            feed < FEED_STREAMS ? instruction_new(lowering, init, PB_ConstData, (Slots){}, 1)
                                : block_add_input(lowering, input_count + (size_t)(feed - FEED_STREAMS));
        if (feed < FEED_STREAMS) PUSH(lowering->arena, init->sources, instruction);
        instruction_annotate_string(lowering, instruction, ANNOTATION_FEED, feed_names[feed]);
        lowering->feeds[feed] = instruction->outputs;
    }
}

typedef struct {
    int64_t instruction_counts[STAGE_COUNT], launch_count, event_count, dynamic_buffer_count;
} PlanStats;

static void count_instructions(const Block *block, int stage, PlanStats *stats) {
    EACH (entry, block->instructions) {
        const Instruction *instruction = *entry;
        stats->instruction_counts[stage] += plan_is_instruction(instruction->opcode);
        stats->launch_count += stage == STAGE_MAIN && instruction->opcode == PB_Launch;
        stats->event_count += instruction->opcode == PB_SendEvent;
        stats->dynamic_buffer_count +=
            stage == STAGE_MAIN && instruction->opcode == PB_Alloc && instruction->offset < 0;
        EACH (body, instruction->bodies) count_instructions(*body, stage, stats);
    }
}

static void report_stats(const Lowering *lowering) {
    PassRun *run = lowering->run;
    PlanStats stats = {};
    int64_t weight_bytes = 0, used_stream_count = 1;
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        count_instructions(lowering->stages[stage], stage, &stats);
    EACH (buffer, lowering->stages[STAGE_INIT]->buffers)
        weight_bytes += (*buffer)->is_transferred ? MAX((*buffer)->bytes, 0) : 0;
    for (int side_stream = 1; side_stream < lowering->stream_count; side_stream++)
        used_stream_count += lowering->uses_stream[side_stream];
    pass_set_stat(run, "kernels",
                  stats.instruction_counts[STAGE_INIT] + stats.instruction_counts[STAGE_MAIN] +
                      stats.instruction_counts[STAGE_DEINIT]);
    pass_set_stat(run, "main_kernels", stats.instruction_counts[STAGE_MAIN]);
    pass_set_stat(run, "launches", stats.launch_count);
    pass_set_stat(run, "streams", used_stream_count);
    pass_set_stat(run, "events", stats.event_count);
    pass_set_stat(run, "arena_bytes", lowering->stages[STAGE_MAIN]->workspace_bytes);
    pass_set_stat(run, "peak_live_bytes", lowering->stages[STAGE_MAIN]->peak_bytes);
    pass_set_stat(run, "in_place", lowering->in_place_count);
    pass_set_stat(run, "reordered_scopes", lowering->reordered_count);
    pass_set_stat(run, "weight_bytes", weight_bytes);
    pass_set_stat(run, "dynamic_buffers", stats.dynamic_buffer_count);
    pass_set_stat(run, "merged", lowering->merged_count);
    pass_set_stat(run, "dropped", lowering->dropped_count);
}

static void report_dynamic_inputs(PassRun *run, Nodes inputs) {
    EACH (input, inputs)
        if (abstract_value_count_elements(abstract_value_get((*input)->outputs)) < 0)
            pass_emit_remark(run, *input,
                             "the input's shape is not static, so dependent tensors are allocated outside "
                             "the arena; run \"set-shape\" to make the shape static");
}

static bool run_lower(PassRun *run) {
    Graph *graph = run->graph;
    Arena *arena = run->arena;
    Lowering lowering = {
        .run = run,
        .graph = graph,
        .arena = arena,
        .scratch = arena_new_child(arena),
        .root = NEW(arena, Block),
        .shared = hash_map_new(arena),
        .key = buffer_new(arena),
        .attrs_key = buffer_new(arena),
        .events = hash_map_new(arena),
        .stream_count = 1,
        .capacity = json_object_get(run->params, "capacity") ? pass_get_integer(run, "capacity") : INT64_MAX};
    lower_report_graphengine_arena(run);
    TRY(graphengine_canonicalize(run));
    edit_log_set_rule(graph, "lower", false);
    TRY(lower_expand_calls(&lowering) && lower_pair_events(&lowering));
    Nodes inputs = scope_list_inputs(graph->root, arena);
    lowering.tensors = NEW_ARRAY(arena, struct LoweredTensor *, graph->nodes.count);
    open_stages(&lowering, inputs.count);
    TRY(lower_convert_graph(&lowering));
    lower_remove_dead_instructions(&lowering);
    lower_link_stages(&lowering);
    Block *init = lowering.stages[STAGE_INIT], *main = lowering.stages[STAGE_MAIN];
    init->last_priority = main->last_priority;
    lower_synchronise_block(&lowering, init);
    block_visit_postorder(&lowering, main, lower_synchronise_block);
    block_visit_postorder(&lowering, main, lower_select_in_place_launches);
    TRY(lower_plan_workspace(&lowering));
    lower_finish_stages(&lowering);
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        block_visit_postorder(&lowering, lowering.stages[stage], lower_set_priorities);
    report_stats(&lowering);
    report_dynamic_inputs(run, inputs);
    TRY(lower_emit_graph(&lowering));
    totals_annotate_plan(plan_find_main(graph), lowering.placement.estimates);
    return true;
}

const Pass lower_pass = {
    .name = "lower",
    .summary = "Turns a compute graph into an execution graph, with a plan for its memory.",
    .params =
        (const Param[]){{.name = "alignment",
                         .kind = PARAM_INTEGER,
                         .summary = "Offsets in the arena are multiples of this number of bytes.",
                         .default_value = "64",
                         .min = 1,
                         .max = 1 << 16},
                        {.name = "in_place",
                         .kind = PARAM_BOOL,
                         .summary = "Let an operator overwrite an input that it is the last to use.",
                         .default_value = "true"},
                        {.name = "reorder",
                         .kind = PARAM_BOOL,
                         .summary = "Change the order of the launches where that lowers the peak.",
                         .default_value = "true"},
                        {.name = "capacity",
                         .kind = PARAM_INTEGER,
                         .summary = "Search until the arena fits in this number of bytes, or fail.",
                         .min = 1,
                         .max = INT64_C(1) << 53},
                        {.name = "search_steps",
                         .kind = PARAM_INTEGER,
                         .summary = "The number of steps after which the search for \"capacity\" gives up.",
                         .default_value = "4000000000",
                         .min = 0,
                         .max = INT64_C(1) << 53},
                        {}},
    .run = run_lower,
    .analyses = ANALYSIS_SHAPES};
