// Internal interface of the ONNX importer. A function with an `end` parameter reads the contents of one
// message, up to that offset. Errors are recorded in the WireReader (see wire_read.h); the results are then
// incomplete but valid.
#pragma once

#include "codec/json/passthrough.h"
#include "codec/protobuf/wire_read.h"
#include "formats/onnx/onnx.h"

typedef struct {
    WireReader wire;               // the input and the error state
    Graph *graph;                  // receives the model
    Arena *scratch;                // lives until the graph is linked
    ExternalFiles *files;          // nullptr if there are no external files
    Locations *external_locations; // if not nullptr, payloads are skipped and external files are listed
    HashMap external_blobs;        // by offset, length and location: the blobs already loaded
    // Stacks. The reader of each message pops what it pushed.
    Buffer *passthrough;                     // encoded passthrough fields
    Buffer *items;                           // attribute values
    Buffer *attrs;                           // Attr structs
    Buffer *ports;                           // input and output names of nodes
    Buffer *payload;                         // payload of the current tensor
    VEC(struct ScopeParts *) pending_scopes; // scopes to assemble
    int depth;                               // nesting depth of the current graph
} OnnxReader;

// A decoded ValueInfoProto.
typedef struct {
    Name *name;     // the tensor's name
    ValueInfo info; // its type and passthrough fields
    Bytes encoded;  // the serialized message
} Declaration;

// A graph or function that has been read. Assembly is deferred, since it depends on the model's IR version.
typedef struct ScopeParts {
    Scope *scope;                                  // holds the nodes
    ScopeInfo *info;                               // the scope's info, still mutable
    VEC(Declaration) inputs, outputs, value_infos; // in file order
    VEC(Attr) initializers;                        // each has the name of its tensor
    VEC(Name *) pinned;                            // tensors named by quantization annotations
} ScopeParts;

// Pops the passthrough stack down to offset `start`, and returns a copy of the popped bytes in the graph's
// arena.
Bytes onnx_pop_passthrough(OnnxReader *reader, size_t start);
// Interns a string field, which must be valid UTF-8.
Name *onnx_read_name(OnnxReader *reader, const WireField *field);
// As onnx_read_name(), but returns the string, or nullptr if it is empty.
const char *onnx_read_optional_string(OnnxReader *reader, const WireField *field);

// Reads a TypeProto at nesting depth `depth`, starting at 1.
const Type *onnx_read_type(OnnxReader *reader, int64_t end, int depth);
// Reads the ValueInfoProto in `message`.
Declaration onnx_read_declaration(OnnxReader *reader, const WireField *message);
// Reads a TensorProto and stores its payload.
Literal *onnx_read_tensor(OnnxReader *reader, int64_t end);
// Reads a SparseTensorProto.
SparseLiteral *onnx_read_sparse_tensor(OnnxReader *reader, int64_t end);
// Reads an AttributeProto. Graphs become bodies of `owner`. Returns whether `*attr` must be kept, which is
// false for a graph attribute without passthrough fields.
bool onnx_read_attribute(OnnxReader *reader, int64_t end, Node *owner, Attr *attr);
// Reads a GraphProto into `scope`, and queues it for assembly.
ScopeParts *onnx_read_graph(OnnxReader *reader, int64_t end, Scope *scope);
// Creates the input, initializer and output nodes of `parts`, and applies its value_info.
void onnx_assemble_scope(OnnxReader *reader, ScopeParts *parts, bool has_training);
