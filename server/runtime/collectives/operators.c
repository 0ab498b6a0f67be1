// Each operator validates its own inputs before the agreement check, while its peers can still be notified.
#include "runtime/collectives/operators.h"

#include "runtime/collectives/agreement.h"

#include <inttypes.h>

// Sends `outgoing` to `destination`, and sets the elements of `incoming` to those that `source` sends.
static bool exchange_tensors(Call *call, HostTensor outgoing, int destination, HostTensor incoming,
                             int source) {
    Bytes bytes = destination == TRANSPORT_NO_PEER ? (Bytes){} : host_tensor_serialize(call->arena, outgoing);
    size_t size = source == TRANSPORT_NO_PEER ? 0 : host_tensor_get_size(incoming), serialized_size = 0;
    if (call->input.type->dtype != DT_STRING)
        return transport_exchange_bytes(bytes, destination, incoming.data, size, source, call->error);
    TRY(transport_exchange_bytes((Bytes){(const char *)&bytes.size, sizeof bytes.size}, destination,
                                 &serialized_size, sizeof serialized_size, source, call->error));
    char *serialized = arena_alloc_raw(call->arena, serialized_size);
    TRY(transport_exchange_bytes(bytes, destination, serialized, serialized_size, source, call->error));
    if (size)
        memcpy(incoming.data,
               host_tensor_deserialize(call->arena, incoming.type, (Bytes){serialized, serialized_size}).data,
               size);
    return true;
}

static bool send_tensor(Call *call, HostTensor tensor, int destination) {
    return exchange_tensors(call, tensor, destination, (HostTensor){}, TRANSPORT_NO_PEER);
}

static bool receive_result(Call *call, int source) {
    return exchange_tensors(call, (HostTensor){}, TRANSPORT_NO_PEER, call->result, source);
}

static bool run_all_reduce(Call *call) {
    TRY(reduction_check_dtype(call->kernel->reduction, call->input.type->dtype, call->error) &&
        call_create_result(call, call->input.type) && agreement_check_group(call, -1));
    reduction_run(call->arena, call->kernel->reduction, call->input, call->result);
    return true;
}

// A binomial tree: in each round, the ranks that have the tensor double.
static bool run_rank_broadcast(Call *call) {
    int rank = transport_get_rank(), rank_count = transport_get_rank_count();
    size_t size = host_tensor_get_size(call->input);
    TRY(call_create_result(call, call->input.type) && agreement_check_group(call, -1));
    if (rank == 0 && size) memcpy(call->result.data, call->input.data, size);
    for (int distance = 1; distance < rank_count; distance *= 2) {
        if (rank < distance && rank + distance < rank_count)
            TRY(send_tensor(call, call->result, rank + distance));
        else if (rank >= distance && rank < 2 * distance)
            TRY(receive_result(call, rank - distance));
    }
    return true;
}

// Rows of the whole tensor, from `start` up to `stop`.
typedef struct {
    int64_t start, stop;
} RowRange;

static const int64_t *get_vector(const Call *call, size_t index) {
    return (const int64_t *)call->vectors[index].data;
}

// Returns the rows that `rank` receives. Rows outside the bounds are padding.
static RowRange get_window(const Call *call, int rank) {
    if (call->kernel->operator == &operators[OPERATOR_ALL_GATHER])
        return (RowRange){0, get_vector(call, 0)[transport_get_rank_count()]};
    return (RowRange){get_vector(call, 1)[rank] - call->kernel->pad_before,
                      get_vector(call, 2)[rank] - call->kernel->pad_before};
}

// Returns the rows that `source` sends to `destination`.
static RowRange get_transfer(const Call *call, int source, int destination) {
    RowRange window = get_window(call, destination);
    const int64_t *bounds = get_vector(call, 0);
    return (RowRange){MAX(window.start, bounds[source]), MIN(window.stop, bounds[source + 1])};
}

static bool check_vectors(Call *call) {
    static const char *const names[] = {"bounds", "starts", "stops"};
    const Kernel *kernel = call->kernel;
    int rank = transport_get_rank(), rank_count = transport_get_rank_count();
    for (size_t i = 0; i < MIN(kernel->operator->vector_count, COUNT_OF(names)); i++)
        if (type_count_elements(call->vectors[i].type) != rank_count + !i)
            return fail(call->error, ERROR_INVALID, "\"%s\" has %" PRId64 " elements; expected %d", names[i],
                        type_count_elements(call->vectors[i].type), rank_count + !i);
    const int64_t *bounds = get_vector(call, 0);
    for (int i = 0; i < rank_count; i++) {
        if (bounds[0] || bounds[i + 1] < bounds[i])
            return fail(call->error, ERROR_INVALID, "\"bounds\" must start at 0 and must not decrease");
        RowRange window = get_window(call, i);
        if (window.start < -kernel->pad_before || window.stop < window.start ||
            window.stop - kernel->pad_after > bounds[rank_count])
            return fail(call->error, ERROR_INVALID,
                        "rank %d requests the rows from %" PRId64 " up to %" PRId64 " of %" PRId64
                        ", which exceeds the padding",
                        i, window.start, window.stop, bounds[rank_count]);
    }
    int64_t owned_count = bounds[rank + 1] - bounds[rank];
    return owned_count <= call->input.type->dims[kernel->axis].size ||
           fail(call->error, ERROR_INVALID,
                "the tensor is %s, but \"bounds\" gives rank %d the size %" PRId64 " on axis %" PRId64,
                host_tensor_format_type(call->arena, call->input.type), rank, owned_count, kernel->axis);
}

// Sends the rank `distance` ahead the rows that it needs, and receives those of the rank `distance` behind.
static bool shift_rows(Call *call, int distance) {
    int rank = transport_get_rank(), rank_count = transport_get_rank_count(), axis = (int)call->kernel->axis;
    int destination = (rank + distance) % rank_count, source = (rank + rank_count - distance) % rank_count;
    RowRange sent = get_transfer(call, rank, destination), received = get_transfer(call, source, rank);
    int64_t offset = get_vector(call, 0)[rank], received_count = received.stop - received.start;
    HostTensor outgoing = {}, incoming = {};
    if (sent.start < sent.stop)
        outgoing = host_tensor_slice(call->arena, call->input, axis, sent.start - offset, sent.stop - offset);
    if (received_count > 0)
        incoming = host_tensor_new(
            call->arena, host_tensor_resize_type(call->arena, call->input.type, axis, received_count));
    TRY(exchange_tensors(call, outgoing, outgoing.type ? destination : TRANSPORT_NO_PEER, incoming,
                         incoming.type ? source : TRANSPORT_NO_PEER));
    host_tensor_copy_rows(call->result, received.start - get_window(call, rank).start, incoming, 0, axis,
                          received_count);
    return true;
}

// AllGather is a HaloExchange in which every window is the whole tensor.
static bool run_row_exchange(Call *call) {
    int rank = transport_get_rank(), rank_count = transport_get_rank_count(), axis = (int)call->kernel->axis;
    TRY(host_tensor_check_axis(call->input, call->kernel->axis, call->error) && check_vectors(call));
    const int64_t *bounds = get_vector(call, 0);
    RowRange window = get_window(call, rank), own = get_transfer(call, rank, rank);
    TRY(call_create_result(
            call, host_tensor_resize_type(call->arena, call->input.type, axis, window.stop - window.start)) &&
        agreement_check_group(call, axis));
    size_t size = host_tensor_get_size(call->result);
    if (size && (window.start < 0 || window.stop > bounds[rank_count])) memset(call->result.data, 0, size);
    host_tensor_copy_rows(call->result, own.start - window.start, call->input, own.start - bounds[rank], axis,
                          own.stop - own.start);
    for (int distance = 1; distance < rank_count; distance++) TRY(shift_rows(call, distance));
    return true;
}

static bool run_send(Call *call) {
    return agreement_check_peer(call, &(const Type *){}) &&
           send_tensor(call, call->input, (int)call->kernel->peer);
}

static bool run_recv(Call *call) {
    const Type *type;
    return agreement_check_peer(call, &type) && call_create_result(call, type) &&
           receive_result(call, (int)call->kernel->peer);
}

const Operator operators[OPERATOR_COUNT] = {
    [OPERATOR_ALL_REDUCE] = {"AllReduce", 0, true, run_all_reduce},
    [OPERATOR_ALL_GATHER] = {"AllGather", 1, true, run_row_exchange},
    [OPERATOR_HALO_EXCHANGE] = {"HaloExchange", 3, true, run_row_exchange},
    [OPERATOR_RANK_BROADCAST] = {"RankBroadcast", 0, true, run_rank_broadcast},
    [OPERATOR_SEND] = {"Send", 0, false, run_send},
    [OPERATOR_RECV] = {"Recv", 0, true, run_recv},
};
