#include "runtime/collectives/agreement.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

constexpr int MAX_EXCERPT_LENGTH = 32;

// Represents a vector of any length in a header.
typedef struct {
    uint64_t hash;
    int64_t length;
    int64_t excerpt[MAX_EXCERPT_LENGTH]; // the first elements, for the error message
} VectorSummary;

typedef struct {
    char export_id[EXPORT_ID_SIZE];
    char label[sizeof(Kernel){}.label];
    int64_t ordinal;
    VectorSummary input_sizes, bounds;
    DType dtype;
    int rank;
    int64_t sizes[MAX_RANK];
} Header;
static_assert(sizeof(Header) <= TRANSPORT_MAX_HEADER_SIZE);

static void add_to_summary(VectorSummary *summary, HostTensor vector) {
    int64_t count = type_count_elements(vector.type);
    for (int64_t i = 0; i < count && summary->length + i < MAX_EXCERPT_LENGTH; i++)
        summary->excerpt[summary->length + i] =
            vector.type->dtype == DT_INT64 ? ((const int64_t *)vector.data)[i]
                                           : (int64_t)MAX(-0x1p62F, MIN(((float *)vector.data)[i], 0x1p62F));
    summary->length += count;
    if (vector.data) summary->hash = XXH64(vector.data, host_tensor_get_size(vector), summary->hash);
}

static const char *format_summary(Arena *arena, const VectorSummary *summary) {
    Buffer *out = buffer_new(arena);
    for (int64_t i = 0; i < MIN(summary->length, MAX_EXCERPT_LENGTH); i++) {
        if (i) buffer_append_char(out, ',');
        buffer_append_integer(out, summary->excerpt[i]);
    }
    if (summary->length > MAX_EXCERPT_LENGTH) buffer_append_string(out, ",...");
    return buffer_get_string(out);
}

static void fill_header(const Call *call, Header *header) {
    const Kernel *kernel = call->kernel;
    const Type *type = call->input.type;
    memset(header, 0, sizeof *header);
    memcpy(header->export_id, kernel->export_id, sizeof header->export_id);
    memcpy(header->label, kernel->label, sizeof header->label);
    header->ordinal = kernel->ordinal;
    header->dtype = type->dtype;
    header->rank = type->rank;
    for (int axis = 0; axis < type->rank; axis++) header->sizes[axis] = type->dims[axis].size;
    add_to_summary(&header->input_sizes, call->after);
    for (size_t i = 0; i < kernel->operator->vector_count; i++)
        add_to_summary(&header->bounds, call->vectors[i]);
}

static const Type *get_type(const Call *call, const Header *header) {
    return type_from_sizes(call->arena, header->dtype, header->rank, header->sizes);
}

static bool check_summary(Call *call, const char *subject, const VectorSummary *own,
                          const VectorSummary *other, int peer) {
    return (own->hash == other->hash && own->length == other->length) ||
           fail(call->error, ERROR_INVALID,
                "the input shapes differ between ranks: %s are [%s] on rank %d and [%s] on rank %d", subject,
                format_summary(call->arena, own), transport_get_rank(), format_summary(call->arena, other),
                peer);
}

static bool check_operation(Call *call, const Header *own, const Header *other, int peer) {
    TRY(transport_check_export_id(own->export_id, other->export_id, peer, call->error));
    if (own->ordinal != other->ordinal)
        return fail(call->error, ERROR_INVALID,
                    "the ranks are out of step: rank %d is at %s; an earlier run failed on one rank, or the "
                    "ranks got different inputs",
                    peer, other->label);
    return check_summary(call, "the input sizes", &own->input_sizes, &other->input_sizes, peer) &&
           check_summary(call, "the shard bounds", &own->bounds, &other->bounds, peer);
}

static bool check_type(Call *call, const Header *own, const Header *other, int free_axis, int peer) {
    bool is_equal = own->dtype == other->dtype && own->rank == other->rank;
    for (int axis = 0; is_equal && axis < own->rank; axis++)
        is_equal = axis == free_axis || own->sizes[axis] == other->sizes[axis];
    return is_equal ||
           fail(call->error, ERROR_INVALID,
                "the input shapes differ between ranks: the tensor is %s on rank %d and %s on rank %d",
                host_tensor_format_type(call->arena, call->input.type), transport_get_rank(),
                host_tensor_format_type(call->arena, get_type(call, other)), peer);
}

// A dissemination barrier. A rank continues after a round only if the headers were equal, so one that
// completes all rounds has transitively compared its header with every other.
bool agreement_check_group(Call *call, int free_axis) {
    int rank = transport_get_rank(), rank_count = transport_get_rank_count();
    Header own, other;
    fill_header(call, &own);
    for (int distance = 1; distance < rank_count; distance *= 2) {
        int source = (rank + rank_count - distance) % rank_count;
        TRY(transport_exchange_headers(&own, (rank + distance) % rank_count, &other, source, sizeof own,
                                       call->error));
        TRY(check_operation(call, &own, &other, source) && check_type(call, &own, &other, free_axis, source));
    }
    return true;
}

bool agreement_check_peer(Call *call, const Type **peer_type) {
    int peer = (int)call->kernel->peer;
    Header own, other;
    fill_header(call, &own);
    TRY(transport_exchange_headers(&own, peer, &other, peer, sizeof own, call->error) &&
        check_operation(call, &own, &other, peer));
    *peer_type = get_type(call, &other);
    return own.dtype == other.dtype ||
           fail(call->error, ERROR_INVALID, "the tensor is %s on rank %d and %s on rank %d",
                dtype_get_name(own.dtype), transport_get_rank(), dtype_get_name(other.dtype), peer);
}
