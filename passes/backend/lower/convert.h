// The interface of `lower`'s converters. lower_convert_scope() calls one Converter per compute node. It reads
// the LoweredTensors of the node's inputs, appends instructions to the current block, and fills in the
// LoweredTensors of the node's outputs. Failures are reported in lowering->run->error.
#pragma once

#include "backend/lower/steps.h"

// A tensor of the compute graph. It has either `address` or `host`.
typedef struct LoweredTensor {
    Slot *shape;                     // nullptr for an omitted tensor
    Slot *address;                   // of its device buffer
    Slot *host;                      // its value in host memory
    Instruction *control_dependency; // what its consumers must follow, because of control edges
} LoweredTensor;

// Fills in the tensors of `node`. Sets `*launch` to the instruction that computes them, if it appended one.
typedef bool Converter(Lowering *lowering, Node *node, Instruction **launch);
// Converts an operator that runs on the device to a Launch.
[[nodiscard]] bool lower_convert_operator(Lowering *lowering, Node *node, Instruction **launch);
// Converts an operator that runs on the host to a HostCompute.
[[nodiscard]] bool lower_convert_on_host(Lowering *lowering, Node *node, Instruction **launch);
// Makes the output an alias of the first input, with its own shape.
[[nodiscard]] bool lower_convert_view(Lowering *lowering, Node *node, Instruction **launch);
// Converts If and Case.
[[nodiscard]] bool lower_convert_branches(Lowering *lowering, Node *node, Instruction **launch);
// Converts While, Loop and Scan.
[[nodiscard]] bool lower_convert_loop(Lowering *lowering, Node *node, Instruction **launch);

// Fails if `node` has a "lowering" hint that names no converter.
[[nodiscard]] bool lower_check_converter_name(const Node *node, Error *error);
// Fails if `node` has a "host_inputs" hint that is not a list of its operand indexes.
[[nodiscard]] bool lower_check_host_inputs(const Node *node, Error *error);
// Converts each node of `scope`. The tensors of the scope's inputs must have been filled in.
[[nodiscard]] bool lower_convert_scope(Lowering *lowering, Scope *scope);
// Restores the current source node and stream to those of `control`, after its bodies were converted.
void lower_restore_source_node(Lowering *lowering, const Instruction *control);

// Returns the tensor of `value`, which is zeroed until its producer is converted.
LoweredTensor *lower_get_tensor(Lowering *lowering, const Value *value);
// Returns the tensor of a Const with `attrs`. Equal constants share one instruction in Init.
LoweredTensor lower_emit_constant(Lowering *lowering, const Attrs *attrs);
// Returns the host value of a scalar constant.
Slot *lower_emit_host_scalar(Lowering *lowering, DType dtype, int64_t value);
// Returns a constant shape. Equal shapes share one instruction in Init.
Slot *lower_emit_static_shape(Lowering *lowering, DType dtype, int rank, const int64_t *sizes);
// Returns a shape that the analysis proves to be that of `value`, or nullptr if none is visible yet.
Slot *lower_find_shape(Lowering *lowering, const Value *value);
// Returns lower_find_shape() if there is one. Otherwise records `computed` as that shape, and returns it.
Slot *lower_intern_shape(Lowering *lowering, const Value *value, Slot *computed);

// Returns the device address of `tensor`, and appends a copy if it is only on the host.
Slot *lower_ensure_on_device(Lowering *lowering, const LoweredTensor *tensor);
// Returns the host value of `tensor`, and appends a copy if it is only on the device.
Slot *lower_ensure_on_host(Lowering *lowering, const LoweredTensor *tensor);
// Returns the address of a buffer for `value`, which may be nullptr. A graph output uses the caller's buffer.
Slot *lower_allocate_buffer(Lowering *lowering, Block *block, Slot *shape, const Value *value);
// Appends an instruction on the current stream, which writes its last `write_count` operands. The first
// operand, the stream handle, must be nullptr until linking.
Instruction *lower_enqueue_instruction(Lowering *lowering, Block *block, OpCode opcode, Slots operands,
                                       size_t write_count);
// Returns a buffer that holds `tensor` and whose ownership leaves the current block. It is a copy, unless
// `can_move` is set and the block owns the tensor's buffer.
Slot *lower_transfer_ownership(Lowering *lowering, const LoweredTensor *tensor, bool can_move);
// Copies `value` to the caller's buffer of each graph output that uses it and has no buffer yet.
void lower_copy_to_output(Lowering *lowering, const Value *value);

// Returns a control-flow instruction, which is in no block's list until lower_end_control_flow().
Instruction *lower_begin_control_flow(Lowering *lowering, OpCode opcode, Slots operands, size_t output_count);
// Appends `control` to its block, once its bodies are converted.
void lower_end_control_flow(Lowering *lowering, Instruction *control);
// Appends an instruction to a control frame. `branch` is -1 for none, and `predecessor` may be nullptr.
Instruction *lower_add_frame_instruction(Lowering *lowering, Block *frame, OpCode opcode, int64_t branch,
                                         Instruction *predecessor);
// Returns the tensor of `value`, given the two outputs of a control-flow instruction that hold it.
LoweredTensor lower_make_control_flow_result(Lowering *lowering, const Value *value, Slot *shape,
                                             Slot *address);
// Appends the shape of `value` and a transferred buffer to the current block's results.
void lower_add_block_result(Lowering *lowering, const Value *value);
// Fails unless `body` exists, has `result_count` results, and reads no input beyond `input_count`.
[[nodiscard]] bool lower_check_body(Lowering *lowering, Scope *body, const char *attribute_name,
                                    size_t input_count, size_t result_count);
// Fails if an operand at or after `first_index` is omitted.
[[nodiscard]] bool lower_check_operands(Lowering *lowering, const Node *node, uint32_t first_index);

// An event that the compute graph's annotations define.
typedef struct {
    Node *sender, *receiver; // the nodes that list it in ANNOTATION_SENDS and ANNOTATION_WAITS
    Instruction *send;       // the SendEvent, once `sender` is converted
} StreamEvent;

typedef struct {
    const int64_t *items;
    size_t count;
} EventNumbers;

// Returns the events that `node` lists in `annotation_name`: ANNOTATION_SENDS or ANNOTATION_WAITS.
EventNumbers lower_get_node_events(const Node *node, const char *annotation_name);
// Returns the event `number`, which is created zeroed on first use.
StreamEvent *lower_get_event(Lowering *lowering, int64_t number);
