// The state that the parts of `check-plan` share. For each scope, check_plan.c sets `scope` and `sorted` and
// calls the checks below, starting with plan_checker_check_events(). A failed check sets `error`.
//
// The host issues instructions in any order that the edges allow. Each stream then runs its work in the order
// in which it was enqueued, and only events order one stream after another.
#pragma once

#include "backend/schedule/precedence.h"
#include "backend/vector_clock.h"
#include "ir/plan/plan.h"

// A half-open range of workspace bytes. `end` is 0 if there is none.
typedef struct {
    int64_t start, end;
} ByteRange;

typedef struct {
    Plan plan;              // the plan that is checked
    Arena *arena, *scratch; // `scratch` is cleared after each check
    Error *error;           // receives the first violation
    Precedence precedence;  // the order that the edges impose on the host
    HashMap events;         // the send and the wait, by event number
    int stream_count;       // one more than the highest stream in use
    int64_t buffer_count;   // the buffers checked so far

    // By node id.
    VectorClock *clocks;      // what the node's stream has certainly waited for before the node
    uint32_t *first_send;     // the position of the first send on its stream that certainly follows it
    Node **frees;             // of an Alloc: the instruction that releases it
    const Node **overwritten; // of an Alloc: the Alloc of the input that it overwrites in place
    ByteRange *extents;       // of a control-flow node: the workspace that its bodies use

    Scope *scope;            // the scope that is being checked
    Nodes sorted;            // its nodes, in topological order
    VectorClock final_clock; // of its main stream, at its end
} PlanChecker;

// The printf format of an instruction's label.
#define INSTRUCTION_FORMAT "\"%.200s\""
// Reports a violation, and evaluates to false.
#define fail_check(checker, ...) fail((checker)->error, ERROR_UNPROCESSABLE, __VA_ARGS__)

// Pairs the scope's sends and waits, and computes `clocks`, `first_send` and `final_clock`.
[[nodiscard]] bool plan_checker_check_events(PlanChecker *checker);
// Returns whether the device finishes `before` before it starts `after`, if the host enqueues them in order.
bool plan_checker_finishes_before(const PlanChecker *checker, const Node *before, const Node *after);
// Checks that side streams start after the scope and end before it, and that each orders its events totally.
[[nodiscard]] bool plan_checker_check_side_streams(PlanChecker *checker);
// Checks the scope for reads before writes, uses after free, leaks and races on buffers.
[[nodiscard]] bool plan_checker_check_memory(PlanChecker *checker);
// Checks the operator, the shapes and the offsets of `launch`, which has ANNOTATION_IN_PLACE. Sets `*input`
// and `*output` to the Allocs of the two buffers that share memory.
[[nodiscard]] bool plan_checker_check_in_place(PlanChecker *checker, const Node *launch, const Node **input,
                                               const Node **output);
// Checks the stored schedule tables of the whole plan against the edges.
[[nodiscard]] bool plan_checker_check_tables(PlanChecker *checker);
