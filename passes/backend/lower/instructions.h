// The execution graph under construction, and the state of `lower`. Converters append Instructions to Blocks,
// the steps in steps.h transform them, and lower_emit_graph() stores them as nodes. Most requested
// instructions are merged or removed, so they stay out of the stored graph and its edit log until then.
#pragma once

#include "backend/lower/placement.h"
#include "backend/vector_clock.h"
#include "manager/pass.h"

typedef struct Instruction Instruction;
typedef struct Block Block;
typedef struct DeviceBuffer DeviceBuffer;
typedef VEC(Instruction *) Instructions;

// An output of an instruction.
typedef struct {
    Instruction *instruction; // the producer
    uint32_t port;            // the output index
    int64_t bytes;            // for a static shape, the size of a tensor of that shape; otherwise -1
    DeviceBuffer *buffer;     // for an address, the buffer that it points to
} Slot;
typedef VEC(Slot *) Slots;

// A list of the given slots, with automatic storage.
#define SLOTS(...) ((Slots){(Slot *[]){__VA_ARGS__}, sizeof((Slot *[]){__VA_ARGS__}) / sizeof(Slot *)})

// A buffer on the device.
struct DeviceBuffer {
    Slot *address;             // the slot that defines it
    Instruction *writer;       // nullptr if it is written before its block starts
    int stream;                // the stream whose pool it is allocated from
    int64_t bytes;             // -1 unless its size is static
    bool is_owned;             // its block must free it or transfer its ownership
    bool is_transferred;       // its ownership leaves the block
    Instructions users;        // in its own block, once linked
    Instruction *free;         // nullptr until its block is synchronised, and if it is not freed there
    DeviceBuffer *overwritten; // the input whose memory it takes over, if its writer runs in place
};

struct Instruction {
    OpCode opcode;
    int stream;                   // -1 if it is bound to none
    Block *block;                 // the block that contains it
    Node *source;                 // the compute node that it was lowered from
    const char *task;             // without `source`: the runtime task that it belongs to
    Slots operands;               // a capture has one, in the enclosing block
    uint32_t write_count;         // see ANNOTATION_WRITES
    uint32_t overwritable_inputs; // of a Launch: see lower_find_overwritable_inputs()
    uint32_t output_count;
    Slot *outputs;                     // by port
    Instructions control_predecessors; // in the same block
    const Attrs *attrs;                // for the emitted node
    VEC(Attr) annotations;             // for the emitted node
    VEC(Block *) bodies;               // of a stage or of control flow
    Instructions captures;             // in its bodies
    Nodes merged;                      // other compute nodes that were merged into it
    bool has_side_effects;             // it runs even if its outputs are unused
    bool is_live;                      // set by lower_remove_dead_instructions()
    bool has_successor;                // during synchronisation, on its own stream; afterwards, anywhere
    uint32_t position;                 // in its block's list, from 1
    int64_t priority;                  // -1 until it is known
    int64_t offset;                    // of an Alloc or of control flow, in its block's workspace; or -1
    Instruction *sender;               // of a WaitEvent: the SendEvent
    VectorClock clock;                 // of an event: its stream's clock
    Node *node;                        // once it is emitted
    const Instruction *last_successor; // the latest instruction emitted with a control edge from it
};

// A scope of the execution graph.
struct Block {
    Instruction *owner;           // nullptr for the root
    const char *attribute_name;   // as in ScopeInfo
    int64_t position;             // as in ScopeInfo
    int main_stream;              // the stream that it starts and ends on
    bool is_open;                 // it is the current block, or encloses that block
    Instructions sources;         // its feeds and captures, which precede `instructions`
    Instructions instructions;    // in topological order
    Slots results;                // the operands of its NetOutput
    VEC(DeviceBuffer *) buffers;  // the buffers that it owns
    Instruction *last_collective; // the next collective must follow it
    int64_t last_priority;        // higher than that of each launch in it
    int64_t workspace_bytes;      // the size of its part of the workspace
    int64_t peak_bytes;           // the maximum number of workspace bytes that are live at once
};

// The kinds of event that `lower` adds, in the order in which they are numbered.
typedef enum { EVENTS_ADDED, EVENTS_START, EVENTS_END, EVENTS_CLEAN, EVENT_GROUPS } EventGroup;

// The handles that the runtime supplies: to Init before FEED_STREAMS, and to Main from there on.
typedef enum {
    FEED_SESSION,
    FEED_WEIGHTS,
    FEED_MODEL,
    FEED_STREAMS,
    FEED_ALLOCATOR,
    FEED_EVENTS,
    FEED_NOTIFIES,
    FEED_COUNT
} Feed;

typedef struct {
    PassRun *run;
    Graph *graph;
    Arena *arena, *scratch;            // `scratch` may be cleared after each block
    PlacementAnalysis placement;       // of the graph after inlining
    Block *root, *stages[STAGE_COUNT]; // `stages` are the bodies of Init, Main and DeInit
    Slot *feeds[FEED_COUNT];           // by Feed
    HashMap shared;                    // interns instructions, shapes, constants, operators and captures
    Buffer *key, *attrs_key;           // reusable buffers for the keys of `shared`

    // The insertion point and the origin of new instructions. See the fields of Instruction.
    Block *block;
    Node *source;
    const char *task;
    int stream;
    int64_t priority;
    bool is_pinned; // `source` can be neither merged nor hoisted to Init

    struct LoweredTensor **tensors;          // by compute node id, then by output port
    HashMap events;                          // StreamEvents by number
    int stream_count;                        // one more than the highest stream in use
    bool uses_stream[MAX_STREAMS];           // by stream
    int64_t next_event;                      // the lowest event number above those in use
    Instructions waits[EVENT_GROUPS];        // the WaitEvents that `lower` adds
    int64_t merged_count, dropped_count;     // instructions that were deduplicated, and removed as dead
    int64_t in_place_count, reordered_count; // launches that run in place, and scopes that were reordered
    int64_t capacity;                        // the maximum size of the workspace; INT64_MAX if there is none
    int64_t search_steps;                    // what remains of the budget of the search for offsets
} Lowering;

// Returns an instruction that is in no block's list yet. `operands` is copied.
Instruction *instruction_new(Lowering *lowering, Block *block, OpCode opcode, Slots operands,
                             size_t output_count);
// Appends a new instruction to `block`.
Instruction *instruction_append_to_block(Lowering *lowering, Block *block, OpCode opcode, Slots operands,
                                         size_t output_count);
// Appends a new instruction to the current block.
Instruction *instruction_append(Lowering *lowering, OpCode opcode, Slots operands, size_t output_count);
// Adds a control edge. Does nothing if `predecessor` is nullptr, or is in another block and so has already
// run.
void instruction_add_dependency(Lowering *lowering, Instruction *instruction, Instruction *predecessor);
// Adds the integer annotation `name`.
void instruction_annotate_int(Lowering *lowering, Instruction *instruction, const char *name, int64_t value);
// Adds the string annotation `name`. `string` must live as long as the graph.
void instruction_annotate_string(Lowering *lowering, Instruction *instruction, const char *name,
                                 const char *string);

// Returns the entry of lowering->shared for the key (`kind`, `variant`, `details`). A new entry has no value.
HashMapEntry *lower_get_shared_entry(Lowering *lowering, OpCode kind, int64_t variant, Bytes details);
// Returns the entry of lowering->shared for an instruction that its opcode and operands identify.
HashMapEntry *instruction_get_duplicate_entry(Lowering *lowering, OpCode opcode, Slots operands);
// Records the current source node as a further origin of `duplicate`.
void instruction_add_merged_source(Lowering *lowering, Instruction *duplicate);
// Returns whether the current block can use the outputs of `instruction`, which may be nullptr.
bool instruction_is_visible(const Lowering *lowering, const Instruction *instruction);
// Returns Init if `can_move` is set and all `operands` are defined there, and otherwise the current block.
Block *block_choose_for_operands(const Lowering *lowering, Slots operands, bool can_move);
// Returns a visible duplicate of a pure instruction, or appends one to block_choose_for_operands().
Instruction *instruction_get_or_append(Lowering *lowering, OpCode opcode, Slots operands, size_t output_count,
                                       bool can_move);

// Adds a body to `owner`, and makes it the current block until block_close().
Block *block_open(Lowering *lowering, Instruction *owner, const char *attribute_name, int64_t position);
// Makes the enclosing block the current one.
void block_close(Lowering *lowering);
// Adds input `index` to the current block.
Instruction *block_add_input(Lowering *lowering, size_t index);
// Creates a buffer and makes `address` its address.
DeviceBuffer *device_buffer_new(Lowering *lowering, Slot *address, int stream, bool is_owned);

typedef void BlockVisitor(Lowering *lowering, Block *block);
// Visits `block` and its nested blocks, inner ones first. This is a cancellation point.
void block_visit_postorder(Lowering *lowering, Block *block, BlockVisitor *visitor);
// Sets the `position` of each instruction of `block`.
void block_number_instructions(Block *block);
// Makes `block` the current block, and attributes new instructions to the runtime task `task`.
void lower_begin_task(Lowering *lowering, Block *block, const char *task);
