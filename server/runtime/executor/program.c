#include "executor/program.h"

#include "codec/json/decode.h"
#include "codec/protobuf/wire_read.h"
#include "formats/json/json_stream.h"
#include "ir/schema/schema.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

// Bounds the tables that are allocated from the counts of a plan.
constexpr int64_t MAX_TABLE_SIZE = 1 << 26;

constexpr size_t ROWS_PER_RELEASE = 256;
constexpr size_t LARGE_PAYLOAD_SIZE = 64 << 10;

typedef struct {
    Program *program;
    Arena *arena;
    JsonDecoder decoder;
    HashMap by_id; // the instructions
    Bytes mapping; // the text, if it is a mapped file
    Error *error;
} ProgramReader;

static const char *const stage_names[STAGE_COUNT] = {"init", "main", "deinit"};

static int64_t get_integer(const json_t *value, int64_t default_value) {
    return json_is_integer(value) ? json_integer_value(value) : default_value;
}

static int64_t get_number_field(const json_t *row, const char *key) {
    return get_integer(json_get_field(row, key), -1);
}

static const char *get_text_field(const json_t *row, const char *key) {
    const char *text = json_get_string(json_get_field(row, key));
    return text ? text : "";
}

static const char *intern_text_field(const ProgramReader *reader, const json_t *row, const char *key) {
    return graph_intern_string(reader->decoder.graph, bytes_from_string(get_text_field(row, key)));
}

static Indexes read_indexes(Arena *arena, const json_t *array) {
    size_t count = json_array_size(array);
    Indexes indexes = {NEW_ARRAY(arena, int64_t, count), count, count};
    for (size_t i = 0; i < count; i++) indexes.items[i] = get_integer(json_array_get(array, i), NO_SLOT);
    return indexes;
}

// Drops the pages of a mapped text from the resident memory. Those that are still needed are read again.
static void release_parsed_text(const ProgramReader *reader) {
    if (reader->mapping.size) madvise((void *)reader->mapping.data, reader->mapping.size, MADV_DONTNEED);
}

static bool read_instruction(void *context, const json_t *row, size_t index) {
    ProgramReader *reader = context;
    if (index % ROWS_PER_RELEASE == 0) release_parsed_text(reader);
    Arena *arena = reader->arena;
    const char *kernel = get_text_field(row, "kernel");
    ProgramInstruction instruction = {
        .opcode = string_equal(kernel, "NoOp") ? OP_NoOp : opcode_find(PASSBOOK_DOMAIN, kernel),
        .name = arena_strdup(arena, get_text_field(row, "name")),
        .node = intern_text_field(reader, row, "node"),
        .op = intern_text_field(reader, row, json_get_field(row, "op") ? "op" : "kernel"),
        .id = get_number_field(row, "id"),
        .priority = get_number_field(row, "priority"),
        .stream = get_number_field(row, "stream"),
        .event = get_number_field(row, "event"),
        .indegree = get_number_field(row, "indegree"),
        .offset = get_number_field(row, "offset"),
        .bytes = get_number_field(row, "bytes"),
        .branch = get_number_field(row, "branch"),
        .axis = get_integer(json_get_field(row, "axis"), 0),
        .is_reversed = get_number_field(row, "reverse") > 0,
        .is_indexed = string_equal(get_text_field(row, "choice"), "index"),
        .operands = read_indexes(arena, json_get_field(row, "operands")),
        .results = read_indexes(arena, json_get_field(row, "results")),
        .watchers = read_indexes(arena, json_get_field(row, "watchers"))};
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        if (string_equal(get_text_field(row, "stage"), stage_names[stage])) instruction.stage = stage;
    if (instruction.opcode == PB_LoadOperator)
        instruction.description = json_own(arena, json_incref((json_t *)row));
    PUSH(arena, reader->program->instructions, instruction);
    return plan_is_instruction(instruction.opcode) ||
           fail(reader->error, ERROR_INVALID, "\"%s\" has the unknown kernel \"%s\"", instruction.name,
                kernel);
}

static HostTensor convert_literal(const ProgramReader *reader, const Literal *literal) {
    const Type *type = type_from_sizes(reader->arena, literal->dtype, literal->rank, literal->dims);
    if (literal->dtype != DT_STRING) return (HostTensor){type, (char *)literal->blob->data};
    HostTensor tensor = host_tensor_new(reader->arena, type);
    Bytes *string = (Bytes *)tensor.data;
    WireReader wire = wire_open_bytes((Bytes){literal->blob->data, literal->blob->size}, reader->error);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);)
        *string++ = wire_read_bytes(&wire, &field);
    return tensor;
}

// The indices of a sparse tensor are linear, or have one coordinate for each axis.
static bool densify_literal(const ProgramReader *reader, const SparseLiteral *sparse, HostTensor *dense) {
    const Literal *indices = sparse->indices;
    HostTensor values = convert_literal(reader, sparse->values);
    const Type *type = type_from_sizes(reader->arena, values.type->dtype, sparse->rank, sparse->dims);
    int64_t value_count = sparse->values->count, width = indices->rank == 2 ? sparse->rank : 1;
    if (type_count_bytes(type) < 0 || dtype_get_bit_width(type->dtype) % 8 || indices->dtype != DT_INT64 ||
        indices->count != value_count * width)
        return fail(reader->error, ERROR_UNPROCESSABLE,
                    "a sparse tensor needs elements of whole bytes, and an int64 index for each value");
    size_t element_size = (size_t)dtype_get_bit_width(type->dtype) / 8;
    *dense = (HostTensor){type, arena_alloc(reader->arena, (size_t)type_count_bytes(type), 1)};
    for (int64_t i = 0; i < value_count; i++) {
        uint64_t index = 0;
        for (int64_t axis = 0; axis < width; axis++)
            index = (axis ? index * (uint64_t)sparse->dims[axis] : 0) +
                    (uint64_t)element_get_integer(DT_INT64, indices->blob->data, i * width + axis);
        if (index >= (uint64_t)type_count_elements(type))
            return fail(reader->error, ERROR_UNPROCESSABLE,
                        "index %" PRId64 " of a sparse tensor is out of range", i);
        memcpy(dense->data + index * element_size, values.data + (size_t)i * element_size, element_size);
    }
    return true;
}

// A weight gets an allocation of its own, since an arena would round it up to huge pages.
static bool read_large_tensor(const ProgramReader *reader, const json_t *value, HostTensor *tensor) {
    ValueInfo info = {};
    Bytes bytes;
    TRY(json_decode_value_info(&reader->decoder, value, &info) &&
        json_decode_base64(reader->decoder.scratch, json_get_field(value, "data"), &bytes, reader->error));
    if (!bytes.size || type_count_bytes(info.type) != (int64_t)bytes.size)
        return fail(reader->error, ERROR_INVALID, "\"data\" has %zu bytes, which does not match the shape",
                    bytes.size);
    *tensor = (HostTensor){info.type, arena_defer(reader->arena, free, malloc(bytes.size))};
    memcpy(tensor->data, bytes.data, bytes.size);
    return true;
}

static bool read_tensor(const ProgramReader *reader, json_t *value, HostTensor *tensor) {
    if (json_string_length(json_get_field(value, "data")) > LARGE_PAYLOAD_SIZE)
        return read_large_tensor(reader, value, tensor);
    const Attrs *attrs;
    json_t *object = json_own(reader->decoder.scratch, json_pack("{sO}", "value", value));
    TRY(json_decode_attrs(&reader->decoder, object, OP_Unknown, &attrs));
    const Attr *attr = attrs_find(attrs, "value");
    if (attr && attr->kind == ATTR_SPARSE && attr->count)
        return densify_literal(reader, *attr->sparse, tensor);
    const Literal *literal = attrs_get_tensor(attrs, "value");
    if (!literal) return fail(reader->error, ERROR_INVALID, "the value is not a tensor");
    *tensor = convert_literal(reader, literal);
    return true;
}

// Replaces the value of `port`, a vector of sizes, by the shape that it describes.
static bool convert_to_shape(const ProgramReader *reader, const char *dtype_name, ProgramPort *port) {
    DType dtype = DT_UNDEFINED;
    const Type *vector = port->value.type;
    TRY(!*dtype_name || dtype_parse(dtype_name, &dtype, reader->error));
    if (!vector || vector->dtype != DT_INT64 || type_count_elements(vector) > MAX_RANK)
        return fail(reader->error, ERROR_INVALID, "a shape must have at most %d int64 sizes", MAX_RANK);
    int64_t sizes[MAX_RANK];
    int rank = (int)type_count_elements(vector);
    for (int axis = 0; axis < rank; axis++)
        sizes[axis] = element_get_integer(DT_INT64, port->value.data, axis);
    port->value = (HostTensor){.type = type_from_sizes(reader->arena, dtype, rank, sizes)};
    port->is_shape = true;
    return true;
}

static bool read_port(const ProgramReader *reader, const json_t *row, ProgramPorts *ports) {
    ValueInfo info = {};
    json_t *value = json_get_field(row, json_get_field(row, "default") ? "default" : "value");
    const char *shape_dtype = json_get_string(json_get_field(row, "shape_of"));
    ProgramPort port = {.slot = get_number_field(row, "slot"),
                        .name = arena_strdup(reader->arena, get_text_field(row, "name"))};
    TRY((json_decode_value_info(&reader->decoder, row, &info) &&
         (!value || read_tensor(reader, value, &port.value)) &&
         (!shape_dtype || convert_to_shape(reader, shape_dtype, &port))) ||
        fail_with_context(reader->error, "\"%s\"", port.name));
    port.type = info.type;
    port.is_on_host = string_equal(attrs_get_string(info.attrs, "placement", nullptr), "host");
    PUSH(reader->arena, *ports, port);
    arena_clear(reader->decoder.scratch);
    return true;
}

static bool read_constant(void *context, const json_t *row, size_t index) {
    const ProgramReader *reader = context;
    const json_t *payload = json_get_field(json_get_field(row, "value"), "data");
    if (index % ROWS_PER_RELEASE == 0 || json_string_length(payload) > LARGE_PAYLOAD_SIZE)
        release_parsed_text(reader);
    return json_require_field(row, "value", reader->error) &&
           read_port(reader, row, &reader->program->constants);
}

static bool read_ports(const ProgramReader *reader, const json_t *rows, ProgramPorts *ports) {
    for (size_t i = 0; i < json_array_size(rows); i++) TRY(read_port(reader, json_array_get(rows, i), ports));
    return true;
}

static bool check_range(const ProgramReader *reader, const char *subject, int64_t value, int64_t min,
                        int64_t limit) {
    return (value >= min && value < limit) ||
           fail(reader->error, ERROR_INVALID, "%s is %" PRId64 "; expected %" PRId64 " to %" PRId64, subject,
                value, min, limit - 1);
}

// Replaces instruction ids by indexes.
static bool resolve_ids(const ProgramReader *reader, Indexes ids) {
    EACH (id, ids) {
        const ProgramInstruction *instruction = hash_map_get(&reader->by_id, HASH_KEY(*id));
        if (!instruction)
            return fail(reader->error, ERROR_UNPROCESSABLE,
                        "no kernel has the id %" PRId64 "; run \"schedule\" again after an edit", *id);
        *id = instruction - reader->program->instructions.items;
    }
    return true;
}

static bool link_instruction(const ProgramReader *reader, const ProgramInstruction *instruction) {
    const Program *program = reader->program;
    EACH (slot, instruction->operands)
        TRY(check_range(reader, "an operand's slot", *slot, NO_SLOT, program->slot_count));
    EACH (slot, instruction->results)
        TRY(check_range(reader, "a result's slot", *slot, NO_SLOT, program->slot_count));
    return check_range(reader, "\"stream\"", instruction->stream, -1, program->stream_count) &&
           (!plan_is_event(instruction->opcode) ||
            check_range(reader, "\"event\"", instruction->event, 0, program->event_count)) &&
           resolve_ids(reader, instruction->watchers);
}

static bool link_program(ProgramReader *reader, const json_t *start) {
    Program *program = reader->program;
    TRY(check_range(reader, "\"slots\"", program->slot_count, 0, MAX_TABLE_SIZE) &&
        check_range(reader, "\"events\"", program->event_count, 0, MAX_TABLE_SIZE) &&
        check_range(reader, "\"streams\"", program->stream_count, 1, MAX_STREAMS + 1) &&
        check_range(reader, "\"arena_bytes\"", program->workspace_bytes, 0, INT64_MAX));
    const ProgramPorts tables[] = {program->feeds, program->inputs, program->outputs, program->constants};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        EACH (port, tables[i]) TRY(check_range(reader, "\"slot\"", port->slot, 0, program->slot_count));
    EACH (instruction, program->instructions)
        hash_map_get_or_add(&reader->by_id, HASH_KEY(instruction->id))->value = instruction;
    EACH (instruction, program->instructions)
        TRY(link_instruction(reader, instruction) ||
            fail_with_context(reader->error, "\"%s\"", instruction->name));
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        program->start[stage] = read_indexes(reader->arena, json_get_field(start, stage_names[stage]));
        TRY(resolve_ids(reader, program->start[stage]));
    }
    return true;
}

// A sharded graph has one record for each device, as JSON text.
static bool read_deployment(const ProgramReader *reader, const json_t *records) {
    json_t *record;
    reader->program->rank_count = MAX((int64_t)json_array_size(records), 1);
    if (!json_is_string(json_array_get(records, 0))) return true;
    TRY(json_parse(reader->arena, json_get_bytes(json_array_get(records, 0)), &record, reader->error));
    reader->program->rank_input = json_get_string(json_get_field(record, "device_id_input"));
    return true;
}

static bool read_text(Arena *arena, Bytes text, bool is_mapped, const Program **result, Error *error) {
    Program *program = NEW(arena, Program);
    Arena *temporary = arena_new_child(arena);
    ProgramReader reader = {.program = program,
                            .arena = arena,
                            .decoder = {.graph = graph_new(arena, nullptr),
                                        .scratch = arena_new_child(temporary),
                                        .error = error},
                            .by_id = hash_map_new(temporary),
                            .mapping = is_mapped ? text : (Bytes){},
                            .error = error};
    const JsonTable tables[] = {{"kernels", read_instruction}, {"constants", read_constant, true}};
    json_t *plan;
    *result = program;
    TRY(json_stream_read_tables(arena, text, tables, COUNT_OF(tables), &reader, &plan, error));
    program->slot_count = get_number_field(plan, "slots");
    program->workspace_bytes = get_number_field(plan, "arena_bytes");
    program->stream_count = get_number_field(plan, "streams");
    program->event_count = get_number_field(plan, "events");
    program->opsets = json_get_field(plan, "opsets");
    TRY(read_ports(&reader, json_get_field(plan, "feeds"), &program->feeds) &&
        read_ports(&reader, json_get_field(plan, "inputs"), &program->inputs) &&
        read_ports(&reader, json_get_field(plan, "outputs"), &program->outputs) &&
        read_deployment(&reader, json_get_field(json_get_field(plan, "attrs"), "deployment")) &&
        link_program(&reader, json_get_field(plan, "start")));
    arena_clear(temporary);
    return true;
}

bool program_read(Arena *arena, Bytes text, const Program **result, Error *error) {
    return read_text(arena, text, false, result, error);
}

static void unmap_file(void *context) {
    const Bytes *mapping = context;
    munmap((void *)mapping->data, mapping->size);
}

bool program_read_file(Arena *arena, const char *path, const Program **result, Error *error) {
    Arena *file_arena = arena_new_child(arena);
    Bytes *text = NEW(file_arena, Bytes);
    struct stat status;
    int descriptor = arena_own_file(file_arena, open(path, O_RDONLY | O_CLOEXEC));
    void *data = descriptor < 0 || fstat(descriptor, &status)
                     ? MAP_FAILED
                     : mmap(nullptr, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return fail(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    *text = (Bytes){data, (size_t)status.st_size};
    arena_defer(file_arena, unmap_file, text);
    TRY(read_text(arena, *text, true, result, error));
    arena_clear(file_arena);
    return true;
}
