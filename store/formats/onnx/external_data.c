#include "formats/onnx/external_data.h"

#include "codec/protobuf/onnx_fields.h"
#include "codec/protobuf/wire_read.h"

#include <sys/mman.h>
#include <sys/stat.h>

// Each nested graph adds three messages.
constexpr int MAX_MESSAGE_DEPTH = 512;

typedef enum {
    NO_MESSAGE,
    MODEL,
    TRAINING,
    FUNCTION,
    GRAPH,
    NODE,
    ATTRIBUTE,
    SPARSE,
    TENSOR,
    ENTRY
} MessageType;

// By parent message and field number: the type of each field that can contain a tensor.
static const MessageType field_types[ENTRY][MODEL_FUNCTION + 1] = {
    [MODEL] = {[MODEL_GRAPH] = GRAPH, [MODEL_TRAINING] = TRAINING, [MODEL_FUNCTION] = FUNCTION},
    [TRAINING] = {[TRAINING_INITIALIZATION] = GRAPH, [TRAINING_ALGORITHM] = GRAPH},
    [FUNCTION] = {[FUNCTION_NODE] = NODE, [FUNCTION_DEFAULT] = ATTRIBUTE},
    [GRAPH] = {[GRAPH_NODE] = NODE, [GRAPH_INITIALIZER] = TENSOR, [GRAPH_SPARSE_INITIALIZER] = SPARSE},
    [NODE] = {[NODE_ATTRIBUTE] = ATTRIBUTE},
    [ATTRIBUTE] = {[ATTRIBUTE_TENSOR] = TENSOR,
                   [ATTRIBUTE_TENSORS] = TENSOR,
                   [ATTRIBUTE_GRAPH] = GRAPH,
                   [ATTRIBUTE_GRAPHS] = GRAPH,
                   [ATTRIBUTE_SPARSE] = SPARSE,
                   [ATTRIBUTE_SPARSES] = SPARSE},
    [SPARSE] = {[SPARSE_VALUES] = TENSOR, [SPARSE_INDICES] = TENSOR},
    [TENSOR] = {[TENSOR_EXTERNAL] = ENTRY},
};

typedef struct {
    Arena *arena;
    Bytes file; // mapped, so that skipping a payload reads nothing
    WireReader wire;
    ExternalReferences references;
} Scanner;

static void scan_entry(Scanner *scanner, int64_t end) {
    Bytes key = {}, value = {};
    for (WireField field; wire_read_field(&scanner->wire, end, &field);) {
        if ((field.tag & 7) != PB_WT_STRING) continue;
        Bytes contents = wire_read_bytes(&scanner->wire, &field);
        if (field.tag == BYTES_FIELD(ENTRY_KEY)) key = contents;
        if (field.tag == BYTES_FIELD(ENTRY_VALUE)) value = contents;
    }
    if (scanner->wire.failed || !value.size || !bytes_equal(key, bytes_from_string("location"))) return;
    ExternalReference reference = {.location = bytes_copy(scanner->arena, value).data,
                                   .offset = value.data - scanner->file.data};
    PUSH(scanner->arena, scanner->references, reference);
}

static void scan_message(Scanner *scanner, MessageType type, int64_t end, int depth) {
    for (WireField field; wire_read_field(&scanner->wire, end, &field);) {
        uint32_t number = field.tag >> 3;
        bool is_in_table = (field.tag & 7) == PB_WT_STRING && number < COUNT_OF(field_types[type]);
        MessageType field_type = is_in_table ? field_types[type][number] : NO_MESSAGE;
        if (field_type == ENTRY)
            scan_entry(scanner, field.end);
        else if (field_type != NO_MESSAGE && depth < MAX_MESSAGE_DEPTH)
            scan_message(scanner, field_type, field.end, depth + 1);
        else
            wire_skip_field(&scanner->wire, &field);
    }
}

static void unmap_file(void *mapping) {
    const Bytes *bytes = mapping;
    munmap((void *)bytes->data, bytes->size);
}

ExternalReferences external_data_list_references(Arena *arena, int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) || !S_ISREG(status.st_mode) || status.st_size > INT32_MAX)
        return (ExternalReferences){};
    Bytes file = {mmap(nullptr, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0),
                  (size_t)status.st_size};
    if (file.data == MAP_FAILED) return (ExternalReferences){};
    arena_defer(arena, unmap_file, CLONE(arena, &file, 1));
    Error ignored;
    Scanner scanner = {.arena = arena, .file = file, .wire = wire_open_bytes(file, &ignored)};
    // Serializers write the fields in order, so a model starts with its IR version.
    if (file.data[0] == VARINT_FIELD(MODEL_IR_VERSION)) scan_message(&scanner, MODEL, status.st_size, 0);
    return scanner.references;
}
