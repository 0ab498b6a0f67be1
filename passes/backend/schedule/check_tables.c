// Checks that the stored schedule tables match the edges, and that they let every instruction run.
#include "backend/schedule/checker.h"
#include "backend/schedule/tables.h"

#include <inttypes.h>
#include <stdlib.h>

#define RERUN_HINT "; run \"schedule\" again"

static int64_t get_stored_id(const Node *instruction) {
    return attrs_get_int(instruction->annotations, ANNOTATION_ID, -1);
}

static int compare_ids(const void *a, const void *b) {
    return COMPARE(*(const int64_t *)a, *(const int64_t *)b);
}

static bool check_id_list(PlanChecker *checker, const Node *node, const char *annotation_name,
                          Nodes expected) {
    cancellation_check();
    const Attr *stored = attrs_find_list(node->annotations, annotation_name, ATTR_INT);
    int64_t *ids = CLONE(checker->arena, stored->ints, stored->count);
    qsort(ids, stored->count, sizeof *ids, compare_ids);
    EACH (instruction, expected)
        if (!bsearch(&(int64_t){get_stored_id(*instruction)}, ids, stored->count, sizeof *ids, compare_ids))
            return fail_check(checker,
                              "deadlock: " INSTRUCTION_FORMAT " lacks " INSTRUCTION_FORMAT
                              " in mark \"%s\"" RERUN_HINT,
                              node_get_label(node), node_get_label(*instruction), annotation_name);
    return stored->count == expected.count ||
           fail_check(checker,
                      "mark \"%s\" of " INSTRUCTION_FORMAT
                      " lists %zu kernels, but the edges give %zu" RERUN_HINT,
                      annotation_name, node_get_label(node), (size_t)stored->count, expected.count);
}

static bool check_indegree(PlanChecker *checker, const Node *instruction, int64_t signal_count) {
    int64_t stored = attrs_get_int(instruction->annotations, ANNOTATION_INDEGREE, 0);
    return stored == signal_count || fail_check(checker,
                                                "%s: " INSTRUCTION_FORMAT " waits for %" PRId64
                                                " signals, but the edges give %" PRId64 RERUN_HINT,
                                                stored > signal_count ? "deadlock" : "read before write",
                                                node_get_label(instruction), stored, signal_count);
}

// Only the frame's own edges lead from its entry to its exit.
static bool check_frame_instruction(PlanChecker *checker, const Node *instruction,
                                    const ScheduleTables *tables) {
    if (!plan_is_frame_instruction(node_get_opcode(instruction))) return true;
    const ControlFrame *frame = checker->plan.frames[instruction->scope->owner->id];
    if (!frame || frame->scope != instruction->scope)
        return fail_check(checker, INSTRUCTION_FORMAT " is outside a control frame",
                          node_get_label(instruction));
    if (instruction != frame->entry && !tables->indegree[instruction->id])
        return fail_check(checker, "deadlock: nothing signals " INSTRUCTION_FORMAT,
                          node_get_label(instruction));
    return instruction == frame->exit || tables->successors[instruction->id].count ||
           fail_check(checker,
                      "deadlock: " INSTRUCTION_FORMAT " signals nothing, so " INSTRUCTION_FORMAT
                      " never runs",
                      node_get_label(instruction), node_get_label(frame->exit));
}

static bool check_unique_id(PlanChecker *checker, HashMap *ids, Node *instruction) {
    int64_t id = get_stored_id(instruction);
    HashMapEntry *entry = hash_map_get_or_add(ids, HASH_KEY(id));
    if (entry->value)
        return fail_check(
            checker, INSTRUCTION_FORMAT " and " INSTRUCTION_FORMAT " have the same id %" PRId64 RERUN_HINT,
            node_get_label(entry->value), node_get_label(instruction), id);
    entry->value = instruction;
    return true;
}

bool plan_checker_check_tables(PlanChecker *checker) {
    const Plan *plan = &checker->plan;
    ScheduleTables tables = schedule_compute_tables(plan, checker->arena);
    HashMap ids = hash_map_new(checker->arena);
    Nodes instructions = plan->instructions;
    EACH (instruction, instructions) TRY(check_frame_instruction(checker, *instruction, &tables));
    EACH (instruction, instructions)
        TRY(check_indegree(checker, *instruction, tables.indegree[(*instruction)->id]));
    EACH (instruction, instructions)
        TRY(check_unique_id(checker, &ids, *instruction) &&
            check_id_list(checker, *instruction, ANNOTATION_SUCCESSORS,
                          tables.successors[(*instruction)->id]));
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        TRY(check_id_list(checker, plan->stages[stage], ANNOTATION_START, tables.start[stage]));
    return true;
}
