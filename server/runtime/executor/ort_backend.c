#include "executor/ort_backend.h"

#include "base/hash_map.h"
#include "executor/operator_model.h"

#include <pthread.h>
#include <stdlib.h>

constexpr size_t MEMORY_ALIGNMENT = 64;
// Shapes that depend on more bytes of input values are computed by running the operator, and are not cached.
constexpr int64_t MAX_SHAPE_INPUT_BYTES = 2048;
// The cache of inferred layouts is emptied at this size, so that a loop with growing shapes cannot fill
// memory.
constexpr size_t MAX_LAYOUT_CACHE_BYTES = 32 << 20;

// The number of elements that run_in_tiles() copies at a time.
constexpr int64_t TILE_LENGTH = 32768;

typedef struct {
    Backend backend;
    Arena *arena; // owns the operators and their sessions; only for the host thread
    const Runtime *runtime;
    const json_t *opsets;
    Communicator *communicator;
    size_t rank;
    Buffer *key;      // the key that is being built
    HashMap sessions; // by operator and operator_model_append_key()
    HashMap layouts;  // the output layouts, by operator, input layouts and input values
    pthread_mutex_t strings_mutex;
    HashMap strings; // owns the characters of computed string tensors, whose buffers hold only Bytes
} OrtBackend;

typedef struct {
    OperatorSource source;
    const char *op;
    Collective collective;
} Operator;

// A tiling is the session for the dtypes of the inputs.
typedef struct {
    RuntimeModel *model;
    const char **input_names, **output_names; // as in OperatorModel
} Session;

static char *allocate_memory(Backend *, size_t size) {
    void *memory;
    return posix_memalign(&memory, MEMORY_ALIGNMENT, MAX(size, 1)) ? nullptr : memory;
}

static void free_memory(Backend *, char *address) {
    free(address);
}

static char *map_memory(Backend *, Bytes contents) {
    return (char *)contents.data;
}

static void unmap_memory(Backend *, char *) {
}

static void copy_memory(Backend *, CopyDirection, char *target, const char *source, size_t size) {
    memcpy(target, source, size);
}

// Sessions are created on first use, since a branch that is never taken may be invalid.
static bool load_operator(Backend *backend, const json_t *description, void **result, Error *error) {
    OrtBackend *self = (OrtBackend *)backend;
    Operator *operator = *result = NEW(self->arena, Operator);
    operator->source = (OperatorSource){description, self->opsets};
    operator->op = json_get_string(json_get_field(description, "op"));
    return communicator_parse_collective(self->communicator, description, &operator->collective, error);
}

// The sessions end with the backend's arena.
static void unload_operator(Backend *, void *) {
}

static const char **copy_names(Arena *arena, const char **names, size_t count) {
    const char **copies = NEW_ARRAY(arena, const char *, count);
    for (size_t i = 0; i < count; i++) copies[i] = names[i] ? arena_strdup(arena, names[i]) : nullptr;
    return copies;
}

static void begin_key(OrtBackend *self, const BackendCall *call) {
    self->key->size = 0;
    buffer_append(self->key, (const void *)&call->operator, sizeof call->operator);
}

static bool get_session(OrtBackend *self, const BackendCall *call, bool has_all_outputs, Session **result) {
    const Operator *operator = call->operator;
    begin_key(self, call);
    operator_model_append_key(operator->source, call, has_all_outputs, self->key);
    HashMapEntry *entry = hash_map_get_or_add(&self->sessions, buffer_get_bytes(self->key));
    if (!entry->value) {
        OperatorModel model;
        Session session;
        TRY(operator_model_build(operator->source, call, has_all_outputs, &model));
        TRY(runtime_load_operator(self->arena, self->runtime, model.onnx, &session.model, call->error) ||
            fail_with_context(call->error, "ONNX Runtime cannot load %s", operator->op));
        session.input_names = copy_names(self->arena, model.input_names, call->input_count);
        session.output_names = copy_names(self->arena, model.output_names, call->output_count);
        entry->value = CLONE(self->arena, &session, 1);
    }
    *result = entry->value;
    return true;
}

// Returns elements for an input whose values must not affect the result. A divisor is not zero.
static const char *make_placeholder(const BackendCall *call, const Layout *layout) {
    const char *op = ((const Operator *)call->operator)->op;
    // These two never read the elements.
    if ((string_equal(op, "Shape") || string_equal(op, "Size")) && layout->dtype != DT_STRING &&
        !layout->is_sequence)
        return arena_alloc(call->scratch, 1, sizeof(int64_t));
    size_t size = (size_t)layout_count_bytes(layout);
    char *data = arena_defer(call->scratch, free, calloc(MAX(size, 1), 1));
    return string_equal(op, "Div") || string_equal(op, "Mod") ? memset(data, 1, size) : data;
}

static RuntimeValues list_inputs(const Session *session, const BackendCall *call) {
    RuntimeValues inputs = {};
    for (size_t i = 0; i < call->input_count; i++) {
        const BackendValue *input = &call->inputs[i];
        if (!session->input_names[i]) continue;
        const char *data = input->data ? input->data : make_placeholder(call, input->layout);
        PUSH(call->scratch, inputs, layout_to_runtime_value(call->scratch, input->layout, data));
        LAST(inputs).name = session->input_names[i];
    }
    return inputs;
}

// Returns whether the runtime can write `output` into its buffer. A body of several nodes may read an input
// after it has started to write, so it cannot run in place.
static bool can_write_directly(const BackendCall *call, const BackendValue *output) {
    MATCH(layout_is_tensor(output->layout) && output->layout->dtype != DT_STRING);
    bool has_bodies = json_get_field(((const Operator *)call->operator)->source.description, "graphs");
    for (size_t i = 0; has_bodies && i < call->input_count; i++) MATCH(call->inputs[i].data != output->data);
    return true;
}

typedef struct {
    OrtBackend *backend;
    RuntimeValue *value;
} StringInterning;

static bool intern_strings(void *context, Error *) {
    const StringInterning *interning = context;
    EACH (tensor, interning->value->tensors)
        if (tensor->type->dtype == DT_STRING && tensor->data.size)
            tensor->data.data = hash_map_get_or_add(&interning->backend->strings, tensor->data)->key;
    return true;
}

static bool store_output(OrtBackend *self, const BackendCall *call, size_t index, RuntimeValue *value) {
    const BackendValue *output = &call->outputs[index];
    Layout actual = layout_from_runtime_value(call->scratch, value, output->layout->dtype);
    if (!layout_equal(&actual, output->layout))
        return fail(call->error, ERROR_UNPROCESSABLE, "output %zu is %s; the plan expects %s", index,
                    layout_format(call->scratch, &actual), layout_format(call->scratch, output->layout));
    pthread_mutex_lock(&self->strings_mutex);
    bool is_interned = error_try(intern_strings, &(StringInterning){self, value}, call->error);
    pthread_mutex_unlock(&self->strings_mutex);
    if (is_interned) layout_write_runtime_value(value, output->data);
    return is_interned;
}

static bool run_session(OrtBackend *self, const Session *session, const BackendCall *call) {
    RuntimeValues outputs = {};
    for (size_t i = 0; i < call->output_count; i++) {
        const BackendValue *output = &call->outputs[i];
        if (!output->layout) continue;
        PUSH(call->scratch, outputs,
             can_write_directly(call, output)
                 ? layout_to_runtime_value(call->scratch, output->layout, output->data)
                 : (RuntimeValue){});
        LAST(outputs).name = session->output_names[i];
    }
    TRY(!outputs.count ||
        runtime_run_model(call->scratch, session->model, list_inputs(session, call), outputs, call->error));
    RuntimeValue *value = outputs.items;
    for (size_t i = 0; i < call->output_count; i++) {
        if (!call->outputs[i].layout) continue;
        TRY(can_write_directly(call, &call->outputs[i]) || store_output(self, call, i, value));
        value++;
    }
    return true;
}

// An empty sequence has the dtype that SequenceEmpty names, or that of the operator's first input.
static DType get_default_dtype(const BackendCall *call) {
    const json_t *description = ((const Operator *)call->operator)->source.description,
                 *dtype = json_get_field(json_get_field(description, "attrs"), "dtype");
    if (dtype) return dtype_from_number(json_integer_value(dtype));
    return call->input_count && call->inputs->layout ? call->inputs->layout->dtype : DT_FLOAT32;
}

static bool infer_by_running(OrtBackend *self, BackendCall *call) {
    Session *session;
    RuntimeValues outputs = {};
    TRY(get_session(self, call, true, &session));
    for (size_t i = 0; i < call->output_count; i++)
        PUSH(call->scratch, outputs, (RuntimeValue){.name = session->output_names[i]});
    TRY(runtime_run_model(call->scratch, session->model, list_inputs(session, call), outputs, call->error));
    for (size_t i = 0; i < outputs.count; i++) {
        Layout layout = layout_from_runtime_value(call->scratch, &outputs.items[i], get_default_dtype(call));
        call->outputs[i].layout = CLONE(call->scratch, &layout, 1);
    }
    return true;
}

// Builds the key of the layout cache. Returns false if the input values are too large, or are strings.
static bool make_layout_key(OrtBackend *self, const BackendCall *call) {
    int64_t value_size = 0;
    begin_key(self, call);
    for (const BackendValue *input = call->inputs; input < call->inputs + call->input_count; input++) {
        const Layout *layout = input->layout;
        buffer_append_char(self->key, (char)(!layout ? 0 : 1 + layout->is_sequence + 2 * !input->data));
        if (!layout) continue;
        buffer_append_char(self->key, (char)layout->dtype);
        buffer_append(self->key, &layout->count, sizeof layout->count);
        for (const Type *type = layout->types; type < layout->types + layout->count; type++) {
            buffer_append_char(self->key, (char)type->rank);
            for (int axis = 0; axis < type->rank; axis++)
                buffer_append(self->key, &type->dims[axis].size, sizeof(int64_t));
        }
        if (!input->data) continue;
        int64_t size = layout_count_bytes(layout);
        value_size += size;
        MATCH(value_size <= MAX_SHAPE_INPUT_BYTES && layout->dtype != DT_STRING);
        buffer_append(self->key, input->data, (size_t)size);
    }
    return true;
}

static bool infer_layouts(Backend *backend, BackendCall *call) {
    OrtBackend *self = (OrtBackend *)backend;
    const Operator *operator = call->operator;
    Arena *cache = self->layouts.arena;
    if (operator->collective.opcode)
        return communicator_infer_layouts(self->communicator, self->rank, &operator->collective, call);
    if (!make_layout_key(self, call)) return infer_by_running(self, call);
    if (arena_get_size(cache) > MAX_LAYOUT_CACHE_BYTES) {
        arena_clear(cache);
        self->layouts = hash_map_new(cache);
    }
    HashMapEntry *entry = hash_map_get_or_add(&self->layouts, buffer_get_bytes(self->key));
    if (!entry->value) {
        TRY(operator_model_infer_layouts(operator->source, call) || infer_by_running(self, call));
        Layout *layouts = NEW_ARRAY(cache, Layout, call->output_count);
        for (size_t i = 0; i < call->output_count; i++)
            layouts[i] = layout_copy(cache, call->outputs[i].layout);
        entry->value = layouts;
    }
    for (size_t i = 0; i < call->output_count; i++)
        call->outputs[i].layout = (const Layout *)entry->value + i;
    return true;
}

static bool compute_tiling(Backend *backend, BackendCall *call) {
    Session *session = nullptr;
    TRY(((const Operator *)call->operator)->collective.opcode ||
        get_session((OrtBackend *)backend, call, false, &session));
    call->tiling = session;
    return true;
}

static bool compute_on_host(Backend *backend, BackendCall *call) {
    Session *session;
    return get_session((OrtBackend *)backend, call, false, &session) &&
           run_session((OrtBackend *)backend, session, call);
}

// These elementwise kernels of ONNX Runtime keep an intermediate result in the output, and then read the
// input again.
static bool needs_tiles(const BackendCall *call) {
    const char *op = ((const Operator *)call->operator)->op;
    MATCH(call->input_count == 1 && call->output_count == 1 && call->inputs->data == call->outputs->data);
    MATCH(string_equal(op, "Gelu") || string_equal(op, "QuickGelu") || string_equal(op, "FastGelu"));
    const Layout *input = call->inputs->layout, *output = call->outputs->layout;
    return input && output && layout_is_tensor(input) && dtype_is_float(input->dtype) &&
           layout_equal(input, output);
}

// Runs an elementwise operator in place, on a copy of one tile of its input at a time.
static bool run_in_tiles(OrtBackend *self, const BackendCall *call) {
    DType dtype = call->inputs->layout->dtype;
    int64_t count = type_count_elements(call->inputs->layout->types);
    char *copy = arena_alloc_raw(call->scratch, (size_t)dtype_count_bytes(dtype, MIN(count, TILE_LENGTH)));
    BackendCall tile_call = *call;
    tile_call.scratch = arena_new_child(call->scratch);
    for (int64_t start = 0; start < count; start += TILE_LENGTH) {
        int64_t length = MIN(count - start, TILE_LENGTH);
        Layout layout = layout_from_type(type_from_sizes(tile_call.scratch, dtype, 1, &length));
        BackendValue input = {.layout = &layout, .data = copy},
                     output = {.layout = &layout,
                               .data = call->outputs->data + dtype_count_bytes(dtype, start)};
        memcpy(copy, output.data, (size_t)dtype_count_bytes(dtype, length));
        tile_call.inputs = &input;
        tile_call.outputs = &output;
        TRY(run_session(self, call->tiling, &tile_call));
        arena_clear(tile_call.scratch);
    }
    return true;
}

static bool launch_operator(Backend *backend, BackendCall *call) {
    OrtBackend *self = (OrtBackend *)backend;
    const Operator *operator = call->operator;
    if (needs_tiles(call)) return run_in_tiles(self, call);
    return operator->collective.opcode
               ? communicator_run_collective(self->communicator, self->rank, &operator->collective, call)
               : run_session(self, call->tiling, call);
}

Backend *ort_backend_new(Arena *arena, const Runtime *runtime, const json_t *opsets,
                         Communicator *communicator, size_t rank) {
    OrtBackend *self = NEW(arena, OrtBackend);
    Arena *own_arena = arena_new_child(arena);
    *self = (OrtBackend){.backend = {.allocate_memory = allocate_memory,
                                     .free_memory = free_memory,
                                     .map_memory = map_memory,
                                     .unmap_memory = unmap_memory,
                                     .copy_memory = copy_memory,
                                     .load_operator = load_operator,
                                     .unload_operator = unload_operator,
                                     .infer_layouts = infer_layouts,
                                     .compute_tiling = compute_tiling,
                                     .compute_on_host = compute_on_host,
                                     .launch_operator = launch_operator},
                         .arena = own_arena,
                         .runtime = runtime,
                         .opsets = opsets,
                         .communicator = communicator,
                         .rank = rank,
                         .key = buffer_new(own_arena),
                         .sessions = hash_map_new(own_arena),
                         .layouts = hash_map_new(arena_new_child(arena)),
                         .strings_mutex = PTHREAD_MUTEX_INITIALIZER,
                         .strings = hash_map_new(arena_new_child(arena))};
    return &self->backend;
}
