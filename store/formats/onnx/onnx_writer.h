// Internal interface of the ONNX exporter. A function with a `number` parameter writes complete fields with
// that field number. A wrapper (partition, fused graph or kernel) is either outlined as a function or
// inlined.
#pragma once

#include "codec/protobuf/onnx_fields.h"
#include "codec/protobuf/wire_write.h"
#include "formats/onnx/onnx.h"

// A function to write.
typedef struct Callee {
    Scope *scope;     // a function, or the body of a partition, fused graph or kernel
    const char *name; // the generated function name of a body, else nullptr
} Callee;

typedef struct {
    Rope *out;                  // receives the ModelProto
    Buffer *buffer;             // the inline bytes of `out`
    const OnnxOutput *output;   // the caller's destinations and options
    Graph *graph;               // shared with other requests, so not modified
    Arena *scratch;             // lives as long as `out`
    int64_t ir_version;         // of the output, which may exceed the graph's
    bool has_outlined_bodies;   // some body is written as a function
    VEC(Callee) callees;        // the functions to write
    bool *is_queued;            // by scope id: the scope has been considered for `callees`
    const char **outline_names; // by scope id: the function name of an outlined body
    size_t outlined_count;      // the last suffix used in `outline_names`
    HashMap external_offsets;   // the offsets of external payloads, by digest
    // The next three fields are created for the first kernel.
    Graph *decomposed_kernels; // owns the decomposed copies of kernel bodies
    struct LoopContext *loops; // the context of loops_decompose_kernel()
    Arena *kernel_scratch;     // cleared for each kernel
    bool *is_inlined;          // by scope id: the body is written as nodes of the enclosing graph
    bool has_inlined_bodies;   // any element of `is_inlined` is true
    HashMap value_names;       // from a Value within an inlined body to its Name in the file
    HashMap introduced_names;  // by string: the Names that inlining assigns
    size_t name_suffix;        // the last suffix used by onnx_make_unique_name()
    bool has_compiled_kernels; // some kernel is a call of a custom operator
    HashMap queued_operators;  // the set of those operators whose function is in `callees`
    Error *error;              // set if `has_failed`
    bool has_failed;           // an inlined kernel could not be decomposed, and the output is incomplete
} OnnxWriter;

// Sets `*function` to a scope of ONNX operators that is equivalent to `kernel`. Writes nothing.
[[nodiscard]] bool onnx_decompose_kernel(OnnxWriter *writer, const Node *kernel, Scope **function,
                                         Error *error);

// Fills `is_inlined`, `has_inlined_bodies` and `has_outlined_bodies`. A wrapper is inlined unless ONNX
// Runtime is known to load its body as a function.
void onnx_choose_inlined_bodies(OnnxWriter *writer);
// Returns whether `node` is a wrapper whose body is written inline.
[[nodiscard]] bool onnx_is_inlined(const OnnxWriter *writer, const Node *node);
// Returns the inlined wrapper whose body holds `node` directly, or nullptr.
const Node *onnx_get_inlined_owner(const OnnxWriter *writer, const Node *node);
// Returns `nodes` with the members of each inlined body, without its Data nodes, in front of the wrapper.
Nodes onnx_expand_inlined_bodies(OnnxWriter *writer, Nodes nodes);
// Returns the exported name of `value`, which in an inlined body may differ from its name in the graph.
const Name *onnx_get_value_name(OnnxWriter *writer, const Value *value);
// Returns the exported name of `node`, likewise.
const char *onnx_get_node_name(OnnxWriter *writer, const Node *node);
// Returns "<prefix>/<name>", with a number appended if the graph or the file has that name already.
const Name *onnx_make_unique_name(OnnxWriter *writer, const char *prefix, const char *name);
// If no Constant node can hold the value of `constant` at its opset, writes operators that compute it, and
// returns true. For functions, which have no initializers.
[[nodiscard]] bool onnx_write_cast_constant(OnnxWriter *writer, uint32_t number, const Node *constant);
// Writes the node's passthrough fields, and metadata that names the inlined wrappers around it.
void onnx_write_node_metadata(OnnxWriter *writer, const Node *node);

// Sets `has_compiled_kernels`. Fails if the graph has a function with the name of one of the library's
// operators.
[[nodiscard]] bool onnx_prepare_compiled_kernels(OnnxWriter *writer, Error *error);
// Returns the custom operator of `node` if it is a compiled kernel, else nullptr.
const char *onnx_get_compiled_name(const OnnxWriter *writer, const Node *node);
// Returns the type of `value`, an output of a compiled kernel. The runtime infers no shapes for a custom
// operator.
const ValueInfo *onnx_describe_compiled_output(OnnxWriter *writer, const Value *value);
// Write the node that makes the library of another model fail, and the function that runs without a library.
void onnx_write_library_check(OnnxWriter *writer);
void onnx_write_library_check_function(OnnxWriter *writer);

// Writes a NodeProto with one output, one attribute, and the input `input` unless that is nullptr.
void onnx_write_node_with_attribute(OnnxWriter *writer, uint32_t number, OpCode opcode, const char *input,
                                    const char *output, Attr attr);
// Writes an OperatorSetIdProto.
void onnx_write_opset(OnnxWriter *writer, uint32_t number, Opset opset);
// Writes a ValueInfoProto.
void onnx_write_declaration(OnnxWriter *writer, uint32_t number, const Name *name, const ValueInfo *info);
// Writes the dense or sparse tensor of `attr` as the initializer `name`.
void onnx_write_initializer(OnnxWriter *writer, const Attr *attr, const char *name);
// Writes the fields of an AttributeProto, except graphs.
void onnx_write_attribute_fields(OnnxWriter *writer, const Attr *attr);
// Writes an AttributeProto for each of `attrs`.
void onnx_write_attributes(OnnxWriter *writer, uint32_t number, const Attrs *attrs);
