// Execution graphs (plans), which the pass `lower` produces. The root holds the stages Init, Main and DeInit,
// whose bodies hold instructions; users see these as "kernels". plan_open checks and indexes a plan.
#pragma once

#include "ir/graph.h"

// Annotations of compute nodes and instructions.
#define ANNOTATION_STREAM "stream"
// Annotations of compute nodes: lists of events.
#define ANNOTATION_SENDS "sends"
#define ANNOTATION_WAITS "waits"
// Annotations of instructions.
#define ANNOTATION_NODE "node"         // the name of the compute node that it was lowered from
#define ANNOTATION_OP "op"             // the operator that it loads or runs
#define ANNOTATION_PRIORITY "priority" // a lower value runs first
#define ANNOTATION_EVENT "event"       // the event that it sends or waits for
#define ANNOTATION_BRANCH "branch"     // the index of the branch that it opens or closes
#define ANNOTATION_COST "cost_ns"      // the estimated duration
#define ANNOTATION_WRITES "writes"     // the number of trailing operands that are addresses to write to
#define ANNOTATION_OWNS "owns"         // the outputs whose resources its scope must release or transfer
#define ANNOTATION_TENSOR "tensor"     // the name of the tensor that it allocates or builds
#define ANNOTATION_OFFSET "offset"     // of an allocation in the workspace
#define ANNOTATION_BYTES "bytes"       // the static size of an allocation
#define ANNOTATION_FEED "feed"         // the name of a value that the runtime provides
#define ANNOTATION_DTYPE "dtype"       // a Const that is a shape: the dtype of the tensors that have it
#define ANNOTATION_IN_PLACE "in_place" // of a Launch: the index of the input that its output overwrites
#define ANNOTATION_CAPACITY "capacity" // of Main: the size that its workspace must not exceed
// Annotations that `schedule` adds. They refer to instructions by ANNOTATION_ID, which a copy of the graph
// preserves.
#define ANNOTATION_ID "id"
#define ANNOTATION_INDEGREE "indegree"   // the number of predecessors
#define ANNOTATION_SUCCESSORS "watchers" // the instructions that depend on it
#define ANNOTATION_START "start"         // of a stage: the instructions that run first

constexpr int MAX_STREAMS = 256;
// The operands of a Launch. The addresses of the outputs follow those of the inputs.
enum { LAUNCH_STREAM, LAUNCH_OPERATOR, LAUNCH_TILING, LAUNCH_NOTIFIES, LAUNCH_FIRST_INPUT };
typedef enum { STAGE_INIT, STAGE_MAIN, STAGE_DEINIT, STAGE_COUNT } PlanStage;

// Returns the node Main if `graph` is an execution graph, else nullptr.
Node *plan_find_main(Graph *graph);
// Fails if `graph` is an execution graph.
[[nodiscard]] bool plan_require_compute_graph(Graph *graph, Error *error);

// A body of a control-flow node.
typedef struct {
    Scope *body;
    Node *pivot, *done; // the BranchPivot and BranchDone that open and close it
} PlanBranch;

// The instructions that implement a control-flow node.
typedef struct {
    Scope *scope;             // the node's body "frame", which holds them
    Node *entry, *exit;       // the first and the last to execute
    Node *join;               // its WaitAnyone; a SubgraphCall has none
    VEC(PlanBranch) branches; // the node's other bodies
} ControlFrame;

typedef struct {
    Graph *graph;              // the execution graph
    Node *stages[STAGE_COUNT]; // indexed by PlanStage
    Scopes scopes;             // all scopes that hold instructions, in preorder
    Nodes instructions;        // of all stages
    ControlFrame **frames;     // indexed by the id of a control-flow node
} Plan;

// Fills `plan`. Fails unless `graph` is an execution graph whose stages and control frames are complete.
[[nodiscard]] bool plan_open(Graph *graph, Arena *arena, Plan *plan, Error *error);
// As plan_open, but also fails unless every instruction has the annotations of `schedule`.
[[nodiscard]] bool plan_open_scheduled(Graph *graph, Arena *arena, Plan *plan, Error *error);
// Returns the PlanStage that contains `scope`.
int plan_get_stage(const Plan *plan, const Scope *scope);

// Returns the value that `value`, which may be nullptr, stands for. A capture stands for the captured value,
// an output of Init for the result of its body, and a loop variable for the loop's output.
const Value *plan_resolve_alias(const Value *value);

// Returns whether `opcode` is specific to execution graphs.
static inline bool plan_is_operator(OpCode opcode) {
    return opcode >= PB_Init && opcode <= PB_StackSlices;
}

// Returns whether a node with `opcode` has a ControlFrame.
static inline bool plan_is_control_flow(OpCode opcode) {
    return opcode >= PB_If && opcode <= PB_SubgraphCall;
}

// Returns whether the runtime executes a node with `opcode`.
static inline bool plan_is_instruction(OpCode opcode) {
    return opcode == OP_NoOp || (opcode >= PB_SwitchNotify && opcode <= PB_StackSlices);
}

// Returns whether `opcode` belongs in a ControlFrame.
static inline bool plan_is_frame_instruction(OpCode opcode) {
    return opcode >= PB_SwitchNotify && opcode <= PB_Exit;
}

// Returns whether the first operand of `opcode` is a stream.
static inline bool plan_takes_stream(OpCode opcode) {
    return opcode >= PB_SyncStream && opcode <= PB_StackSlices;
}

// Returns whether `opcode` enqueues work that accesses memory on its stream.
static inline bool plan_is_queued(OpCode opcode) {
    return (opcode >= PB_Launch && opcode <= PB_StackSlices) || plan_is_control_flow(opcode);
}

// Returns whether `opcode` sends or waits for an event.
static inline bool plan_is_event(OpCode opcode) {
    return opcode == PB_SendEvent || opcode == PB_WaitEvent;
}

// Returns the stream of `instruction`, or -1 if it has none.
static inline int plan_get_stream(const Node *instruction) {
    return (int)attrs_get_int(instruction->annotations, ANNOTATION_STREAM, -1);
}
