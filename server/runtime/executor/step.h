// The interface between executor.c, which decides when an instruction runs, and the files that implement the
// instructions: step_memory.c, step_operators.c and step_slices.c.
#pragma once

#include "executor/executor.h"
#include "executor/slot_value.h"
#include "executor/streams.h"

struct Executor {
    const Program *program;  // the tables
    Backend *backend;        // the device
    ExecutorOptions options; // as given
    Arena *arena;            // owns the executor
    Arena *scratch;          // is cleared after each instruction
    SlotValue **slots;       // by slot number; nullptr until written
    int64_t *signal_counts;  // by instruction index
    size_t waiting_count;    // the number of instructions whose signal count is not 0
    Indexes ready;           // a binary heap by priority, or a plain list in a random order
    Streams *streams;        // the device's queues
    StreamPosition *events;  // by event: its latest send; the task count is NOT_SENT after a wait
    char *workspace;         // the plan's arena on the device
    const char *poison;      // POISON_SIZE bytes in a random order; else nullptr
    int64_t acquired_count;  // the resources that the plan has yet to release
    int64_t sequence;        // the number of executed instructions
    RandomGenerator random;  // valid in a random order
};

// The task count of an event without a pending send.
constexpr uint64_t NOT_SENT = UINT64_MAX;

// One execution of an instruction, on the host or on its stream.
typedef struct {
    Executor *executor;                    // a stream may read only its constant fields
    const ProgramInstruction *instruction; // what is executed
    SlotValue **operands;                  // their kinds match the signature; nullptr if omitted
    SlotValue **results;                   // on the host: each receives one reference
    Arena *scratch;                        // is cleared after the step
    Error *error;                          // receives the failure
} Step;

typedef bool StepFunction(const Step *step);

// The implementation of one `kernel` of the plan format.
typedef struct {
    // The SlotKind of each operand, in upper case if it may be omitted, or '?' for any. After a final '*'
    // come any further operands, which the functions check.
    const char *signature;
    int result_count;     // the minimum; 0 if the functions check it
    StepFunction *run;    // runs on the host; may be nullptr
    StepFunction *queued; // then runs on the stream that is operand 0; may be nullptr
} StepKind;

// By opcode; an entry without a signature is in another table.
extern const StepKind step_memory_kinds[OP_COUNT], step_operator_kinds[OP_COUNT], step_slice_kinds[OP_COUNT];

// Fails unless operand `index` has the kind `letter`, as in a signature.
[[nodiscard]] bool step_check_operand(const Step *step, size_t index, char letter);
// Queues `function` on `stream`, with the operands of `step`.
void step_enqueue(const Step *step, size_t stream, StepFunction *function, StreamPosition dependency);
// As slot_value_get_memory().
[[nodiscard]] bool step_get_memory(const Step *step, SlotValue *value, size_t size, char **data);
// Sets result `index` to a copy of `layout`. Fails if its size overflows.
[[nodiscard]] bool step_set_shape(const Step *step, size_t index, const Layout *layout);
// Reads the first element of the value on the host that is operand `index`.
[[nodiscard]] bool step_read_integer(const Step *step, size_t index, int64_t *integer);
// Records that the plan must release `resource`, and returns it.
SlotValue *step_acquire_resource(const Step *step, SlotValue *resource);
// Records that the plan has released `resource`. Fails if it had already.
[[nodiscard]] bool step_release_resource(const Step *step, SlotValue *resource);
// Executes `step` on the host: checks its operands, and calls the functions of its StepKind.
[[nodiscard]] bool step_execute(const Step *step);
