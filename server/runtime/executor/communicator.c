#include "executor/communicator.h"

#include "ir/graph.h"

#include <inttypes.h>
#include <pthread.h>

// The number of elements that AllReduce accumulates at a time.
constexpr int64_t REDUCTION_BLOCK_LENGTH = 1024;

// What a rank publishes for the duration of a collective.
typedef struct {
    const Collective *collective;
    const BackendCall *call;
    bool was_abandoned;
} Participant;

struct Communicator {
    pthread_mutex_t mutex; // guards the barrier
    pthread_cond_t has_changed;
    size_t rank_count, arrived_count;
    uint64_t generation; // the number of completed barriers
    int64_t left_rank;   // the first rank that has left, or -1
    Participant *participants;
};

// Rows of the whole tensor, from `start` up to `stop`.
typedef struct {
    int64_t start, stop;
} RowRange;

Communicator *communicator_new(Arena *arena, size_t rank_count) {
    Communicator *communicator = NEW(arena, Communicator);
    *communicator = (Communicator){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                   .has_changed = PTHREAD_COND_INITIALIZER,
                                   .rank_count = rank_count,
                                   .left_rank = -1,
                                   .participants = NEW_ARRAY(arena, Participant, rank_count)};
    return communicator;
}

bool communicator_parse_collective(const Communicator *communicator, const json_t *description,
                                   Collective *collective, Error *error) {
    const char *op = json_get_string(json_get_field(description, "op")),
               *domain = json_get_string(json_get_field(description, "domain"));
    const json_t *attrs = json_get_field(description, "attrs"), *pads = json_get_field(attrs, "pads");
    OpCode opcode = op && domain ? opcode_find(domain, op) : OP_Unknown;
    *collective = (Collective){};
    if (opcode != PB_AllReduce && opcode != PB_AllGather && opcode != PB_HaloExchange &&
        opcode != PB_RankBroadcast)
        return true;
    int64_t axis = json_integer_value(json_get_field(attrs, "axis"));
    *collective = (Collective){
        .opcode = opcode,
        .axis = axis,
        .pad_before = json_integer_value(json_array_get(pads, (size_t)axis)),
        .pad_after = json_integer_value(json_array_get(pads, json_array_size(pads) / 2 + (size_t)axis)),
        .identity = description};
    const char *reduction = json_get_string(json_get_field(attrs, "reduction"));
    int64_t group_size = json_integer_value(json_get_field(attrs, "group_size"));
    if (group_size != (int64_t)communicator->rank_count)
        return fail(error, ERROR_UNPROCESSABLE,
                    "\"group_size\" of %s is %" PRId64 "; expected the graph's number of devices, %zu", op,
                    group_size, communicator->rank_count);
    return !reduction || reduction_parse(reduction, &collective->reduction, error);
}

static HostTensor get_tensor(const BackendValue *value) {
    return (HostTensor){value->layout->types, value->data};
}

static int64_t get_vector_element(const BackendCall *call, size_t input, size_t index) {
    return element_get_integer(DT_INT64, call->inputs[input].data, (int64_t)index);
}

static bool is_row_exchange(const Collective *collective) {
    return collective->opcode == PB_AllGather || collective->opcode == PB_HaloExchange;
}

// Returns the rows that `rank` receives. Rows outside the bounds are padding.
static RowRange get_window(const Communicator *communicator, size_t rank, const Collective *collective,
                           const BackendCall *call) {
    if (collective->opcode == PB_AllGather)
        return (RowRange){0, get_vector_element(call, 1, communicator->rank_count)};
    return (RowRange){get_vector_element(call, 2, rank) - collective->pad_before,
                      get_vector_element(call, 3, rank) - collective->pad_before};
}

static bool check_vectors(const Communicator *communicator, const Collective *collective,
                          const BackendCall *call) {
    static const char *const names[] = {"x", "bounds", "starts", "stops"};
    for (size_t i = 1; i < MIN(call->input_count, COUNT_OF(names)); i++) {
        const Layout *layout = call->inputs[i].layout;
        size_t length = communicator->rank_count + (i == 1);
        bool is_valid = call->inputs[i].data && layout->dtype == DT_INT64 &&
                        type_count_elements(layout->types) == (int64_t)length;
        for (size_t index = 0; is_valid && index < length; index++)
            is_valid = (uint64_t)get_vector_element(call, i, index) <= INT64_MAX / 2;
        if (!is_valid)
            return fail(call->error, ERROR_UNPROCESSABLE, "\"%s\" must be %zu int64 row numbers", names[i],
                        length);
    }
    for (size_t rank = 0; rank < communicator->rank_count; rank++)
        if (get_vector_element(call, 1, 0) ||
            get_vector_element(call, 1, rank + 1) < get_vector_element(call, 1, rank))
            return fail(call->error, ERROR_UNPROCESSABLE, "\"bounds\" must start at 0 and must not decrease");
    return (uint64_t)collective->pad_before <= INT32_MAX ||
           fail(call->error, ERROR_UNPROCESSABLE, "\"pads\" must be from 0 to %d", INT32_MAX);
}

static bool infer_window_type(const Communicator *communicator, size_t rank, const Collective *collective,
                              const BackendCall *call, const Type **type) {
    HostTensor input = get_tensor(call->inputs);
    TRY(host_tensor_check_axis(input, collective->axis, call->error) &&
        check_vectors(communicator, collective, call));
    RowRange window = get_window(communicator, rank, collective, call);
    int64_t row_count = get_vector_element(call, 1, communicator->rank_count);
    if (window.stop < window.start || window.stop - row_count > collective->pad_after)
        return fail(call->error, ERROR_UNPROCESSABLE,
                    "rank %zu requests the rows from %" PRId64 " up to %" PRId64 " of %" PRId64
                    ", which exceeds the padding",
                    rank, window.start, window.stop, row_count);
    *type =
        host_tensor_resize_type(call->scratch, input.type, (int)collective->axis, window.stop - window.start);
    return true;
}

bool communicator_infer_layouts(const Communicator *communicator, size_t rank, const Collective *collective,
                                BackendCall *call) {
    size_t vector_count = collective->opcode == PB_HaloExchange ? 3 : collective->opcode == PB_AllGather;
    bool is_valid =
        call->input_count == call->output_count + vector_count && (call->output_count == 1 || !vector_count);
    for (size_t i = 0; is_valid && i < call->input_count; i++)
        is_valid = call->inputs[i].layout && layout_is_tensor(call->inputs[i].layout);
    if (!is_valid)
        return fail(
            call->error, ERROR_UNPROCESSABLE,
            "the collective needs one tensor for each output and %zu vectors, and has %zu inputs and %zu "
            "outputs",
            vector_count, call->input_count, call->output_count);
    for (size_t i = 0; i < call->output_count; i++) {
        const Type *type = call->inputs[i].layout->types;
        TRY(!vector_count || infer_window_type(communicator, rank, collective, call, &type));
        if (collective->opcode == PB_AllReduce && !dtype_is_numeric(type->dtype))
            return fail(call->error, ERROR_UNPROCESSABLE, "AllReduce is not defined for %s",
                        dtype_get_name(type->dtype));
        Layout layout = layout_from_type(type);
        call->outputs[i].layout = CLONE(call->scratch, &layout, 1);
    }
    return true;
}

// Fails if a rank leaves instead of arriving.
static bool wait_for_ranks(Communicator *communicator, size_t rank, Error *error) {
    pthread_mutex_lock(&communicator->mutex);
    uint64_t generation = communicator->generation;
    if (communicator->left_rank < 0 && ++communicator->arrived_count == communicator->rank_count) {
        communicator->arrived_count = 0;
        communicator->generation++;
        pthread_cond_broadcast(&communicator->has_changed);
    }
    while (generation == communicator->generation && communicator->left_rank < 0)
        pthread_cond_wait(&communicator->has_changed, &communicator->mutex);
    bool is_complete = generation != communicator->generation;
    if (!is_complete) {
        communicator->participants[rank].was_abandoned = true;
        error_set(error, ERROR_UNPROCESSABLE, "rank %" PRId64 " ended before this collective",
                  communicator->left_rank);
    }
    pthread_mutex_unlock(&communicator->mutex);
    return is_complete;
}

// Returns whether `other` runs the same operator on tensors that fit those of `own`. Allocates nothing.
static bool is_compatible(const Participant *own, const Participant *other) {
    MATCH(own->collective->identity == other->collective->identity);
    for (size_t i = 0; i < own->call->input_count; i++) {
        HostTensor a = get_tensor(&own->call->inputs[i]), b = get_tensor(&other->call->inputs[i]);
        bool is_exchanged = is_row_exchange(own->collective);
        MATCH(a.type->dtype == b.type->dtype && a.type->rank == b.type->rank);
        for (int axis = 0; axis < a.type->rank; axis++)
            MATCH(a.type->dims[axis].size == b.type->dims[axis].size ||
                  (is_exchanged && !i && axis == own->collective->axis));
        MATCH(!is_exchanged || !i || !memcmp(a.data, b.data, host_tensor_get_size(a)));
    }
    return true;
}

static void exchange_rows(const Communicator *communicator, size_t rank) {
    const Participant *own = &communicator->participants[rank];
    HostTensor result = get_tensor(own->call->outputs);
    RowRange window = get_window(communicator, rank, own->collective, own->call);
    size_t size = host_tensor_get_size(result);
    if (size &&
        (window.start < 0 || window.stop > get_vector_element(own->call, 1, communicator->rank_count)))
        memset(result.data, 0, size);
    for (size_t source = 0; source < communicator->rank_count; source++) {
        int64_t first_row = get_vector_element(own->call, 1, source), start = MAX(window.start, first_row),
                stop = MIN(window.stop, get_vector_element(own->call, 1, source + 1));
        host_tensor_copy_rows(result, start - window.start,
                              get_tensor(communicator->participants[source].call->inputs), start - first_row,
                              (int)own->collective->axis, stop - start);
    }
}

static void sum_floats(const Communicator *communicator, size_t port, int64_t start, int64_t length,
                       float *sums) {
    for (size_t rank = 0; rank < communicator->rank_count; rank++) {
        const float *terms = (const float *)communicator->participants[rank].call->inputs[port].data + start;
        for (int64_t i = 0; i < length; i++) sums[i] = rank ? sums[i] + terms[i] : terms[i];
    }
}

// A float is rounded once, after the last rank.
static void reduce_element(const Communicator *communicator, size_t port, int64_t index, void *block,
                           int64_t block_index) {
    const Participant *participants = communicator->participants;
    Reduction reduction = participants->collective->reduction;
    DType dtype = participants->call->inputs[port].layout->dtype;
    const char *first = participants->call->inputs[port].data;
    if (dtype_is_float(dtype)) {
        double result = element_get_double(dtype, first, index);
        for (size_t rank = 1; rank < communicator->rank_count; rank++)
            result = reduction_combine_floats(
                reduction, result,
                element_get_double(dtype, participants[rank].call->inputs[port].data, index));
        element_set_double(dtype, block, block_index, result);
        return;
    }
    int64_t result = element_get_integer(dtype, first, index);
    for (size_t rank = 1; rank < communicator->rank_count; rank++)
        result = reduction_combine_integers(
            reduction, dtype, result,
            element_get_integer(dtype, participants[rank].call->inputs[port].data, index));
    element_set_integer(dtype, block, block_index, result);
}

// Each rank reduces every rank_count-th block and writes it to all ranks, which therefore get the same bits.
static void reduce_blocks(const Communicator *communicator, size_t rank, size_t port) {
    const Participant *own = &communicator->participants[rank];
    const Type *type = own->call->inputs[port].layout->types;
    int64_t count = type_count_elements(type), width = dtype_get_bit_width(type->dtype) / 8;
    union {
        float floats[REDUCTION_BLOCK_LENGTH];
        int64_t widest[REDUCTION_BLOCK_LENGTH];
    } block;
    for (int64_t start = (int64_t)rank * REDUCTION_BLOCK_LENGTH; start < count;
         start += (int64_t)communicator->rank_count * REDUCTION_BLOCK_LENGTH) {
        int64_t length = MIN(count - start, REDUCTION_BLOCK_LENGTH);
        if (type->dtype == DT_FLOAT32 && own->collective->reduction == REDUCTION_SUM)
            sum_floats(communicator, port, start, length, block.floats);
        else
            for (int64_t i = 0; i < length; i++) reduce_element(communicator, port, start + i, &block, i);
        for (size_t target = 0; target < communicator->rank_count; target++)
            memcpy(communicator->participants[target].call->outputs[port].data + start * width, &block,
                   (size_t)(length * width));
    }
}

static void compute_outputs(const Communicator *communicator, size_t rank) {
    const Participant *own = &communicator->participants[rank];
    if (is_row_exchange(own->collective)) exchange_rows(communicator, rank);
    for (size_t port = 0; port < own->call->output_count; port++) {
        HostTensor source = get_tensor(&communicator->participants->call->inputs[port]);
        char *target = own->call->outputs[port].data;
        if (own->collective->opcode == PB_AllReduce) reduce_blocks(communicator, rank, port);
        if (own->collective->opcode == PB_RankBroadcast && target != source.data &&
            host_tensor_get_size(source))
            memcpy(target, source.data, host_tensor_get_size(source));
    }
}

// Validates what `rank` can alone, before the others read its memory.
static bool check_own_call(const Communicator *communicator, size_t rank, const Collective *collective,
                           const BackendCall *call) {
    BackendCall inferred = *call;
    inferred.outputs = NEW_ARRAY(call->scratch, BackendValue, call->output_count);
    TRY(communicator_infer_layouts(communicator, rank, collective, &inferred));
    for (size_t i = 0; i < call->output_count; i++)
        if (!call->outputs[i].layout || !layout_equal(call->outputs[i].layout, inferred.outputs[i].layout))
            return fail(call->error, ERROR_UNPROCESSABLE, "output %zu of the collective must be %s", i,
                        layout_format(call->scratch, inferred.outputs[i].layout));
    if (!is_row_exchange(collective)) return true;
    int64_t owned_count = get_vector_element(call, 1, rank + 1) - get_vector_element(call, 1, rank);
    return owned_count <= call->inputs->layout->types->dims[collective->axis].size ||
           fail(call->error, ERROR_UNPROCESSABLE,
                "the tensor is %s, but \"bounds\" gives rank %zu the size %" PRId64 " on axis %" PRId64,
                layout_format(call->scratch, call->inputs->layout), rank, owned_count, collective->axis);
}

bool communicator_run_collective(Communicator *communicator, size_t rank, const Collective *collective,
                                 BackendCall *call) {
    Participant *own = &communicator->participants[rank];
    TRY(check_own_call(communicator, rank, collective, call));
    own->collective = collective;
    own->call = call;
    TRY(wait_for_ranks(communicator, rank, call->error));
    // No rank may return or throw between the barriers, since the others read its memory.
    size_t peer = 0;
    while (peer < communicator->rank_count && is_compatible(own, &communicator->participants[peer])) peer++;
    if (peer == communicator->rank_count) compute_outputs(communicator, rank);
    TRY(wait_for_ranks(communicator, rank, call->error));
    return peer == communicator->rank_count ||
           fail(call->error, ERROR_UNPROCESSABLE,
                "rank %zu is at another collective, or its shapes or bounds differ", peer);
}

void communicator_leave(Communicator *communicator, size_t rank) {
    pthread_mutex_lock(&communicator->mutex);
    if (communicator->left_rank < 0) communicator->left_rank = (int64_t)rank;
    pthread_cond_broadcast(&communicator->has_changed);
    pthread_mutex_unlock(&communicator->mutex);
}

bool communicator_was_abandoned(const Communicator *communicator, size_t rank) {
    return communicator->participants[rank].was_abandoned;
}

void communicator_reset(Communicator *communicator) {
    communicator->arrived_count = 0;
    communicator->left_rank = -1;
    memset(communicator->participants, 0, communicator->rank_count * sizeof *communicator->participants);
}
