// The tables of a plan in memory, read from format=plan, which docs/lower.md specifies. A program is
// immutable, so the executors of all ranks share one.
#pragma once

#include "base/json_read.h"
#include "ir/plan/plan.h"
#include "runtime/host_tensor.h"

// The slot number of an omitted operand or result.
constexpr int64_t NO_SLOT = -1;

typedef VEC(int64_t) Indexes;

// A row of "kernels". An absent number is -1, except that `axis` is 0.
typedef struct {
    OpCode opcode;             // from "kernel"
    PlanStage stage;           // the stage that executes it
    const char *name, *node;   // its own name, and that of its compute node
    const char *op;            // the operator that it loads or runs; else its "kernel"
    int64_t id, priority;      // the ready instruction with the lowest priority runs first
    int64_t stream, event;     // below the program's counts
    int64_t indegree;          // the number of signals that make it ready
    int64_t offset, bytes;     // of an Alloc in the workspace
    int64_t branch;            // the choice of a SwitchNotify that signals it
    int64_t axis;              // of the instructions on slices
    bool is_reversed;          // slices are counted from the end
    bool is_indexed;           // the value of a SwitchNotify is the branch, not a condition
    Indexes operands, results; // slot numbers, or NO_SLOT
    Indexes watchers;          // indexes into Program.instructions
    const json_t *description; // the row of a LoadOperator
} ProgramInstruction;

// A row of "feeds", "inputs", "outputs" or "constants".
typedef struct {
    int64_t slot;     // below Program.slot_count
    const char *name; // of the feed or tensor
    const Type *type; // as an input or output declares it; may be nullptr
    HostTensor value; // of a constant, or an input's default; else its type is nullptr
    bool is_shape;    // a constant that is only value.type
    bool is_on_host;  // an input whose placement is "host"
} ProgramPort;
typedef VEC(ProgramPort) ProgramPorts;

typedef struct {
    int64_t slot_count, workspace_bytes, stream_count, event_count; // the resources to provide
    int64_t rank_count;                                             // the devices of a sharded graph; else 1
    const char *rank_input;               // the input that receives the device id; else nullptr
    const json_t *opsets;                 // as in the JSON graph
    Indexes start[STAGE_COUNT];           // indexes into `instructions`
    VEC(ProgramInstruction) instructions; // of all stages
    ProgramPorts feeds, inputs, outputs, constants;
} Program;

// Reads the plan `text`, to which the result does not refer. Fails if a slot, stream, event or
// id is out of range.
[[nodiscard]] bool program_read(Arena *arena, Bytes text, const Program **result, Error *error);
// As program_read(), for a file. It keeps little of the text in memory at a time.
[[nodiscard]] bool program_read_file(Arena *arena, const char *path, const Program **result, Error *error);
