// The handler that returns the range and distribution of the tensors in a node's attributes. Each tensor is
// read twice, one chunk at a time.
#include "api/routes.h"
#include "codec/json/encode.h"

#include <inttypes.h>
#include <math.h>

static constexpr int BIN_COUNT = 32;

typedef struct {
    int64_t finite_count, zero_count, nan_count, infinity_count;
    double min, max;
    double sum, sum_of_squares; // of the values, normalised to 0 at `min` and 1 at `max`
    int64_t bins[BIN_COUNT];
} Statistics;

typedef void Accumulator(Statistics *statistics, double value);

static void accumulate_range(Statistics *statistics, double value) {
    if (!isfinite(value)) {
        ++*(isnan(value) ? &statistics->nan_count : &statistics->infinity_count);
        return;
    }
    statistics->finite_count++;
    statistics->zero_count += value == 0;
    statistics->min = MIN(statistics->min, value);
    statistics->max = MAX(statistics->max, value);
}

// Sums of normalised values cannot overflow, and keep their precision for a narrow range far from zero.
static void accumulate_distribution(Statistics *statistics, double value) {
    if (!isfinite(value)) return;
    double half_range = statistics->max / 2 - statistics->min / 2;
    double normalized = half_range > 0 ? (value / 2 - statistics->min / 2) / half_range : 0;
    statistics->sum += normalized;
    statistics->sum_of_squares += normalized * normalized;
    statistics->bins[MIN((int)(normalized * BIN_COUNT), BIN_COUNT - 1)]++;
}

static inline void accumulate_elements(const JsonEncoder *encoder, const Literal *literal,
                                       Accumulator *accumulate, Statistics *statistics) {
    size_t total_bytes = literal->blob->size, element_bytes = (size_t)dtype_get_bit_width(literal->dtype) / 8;
    char *chunk = arena_alloc_raw(encoder->scratch, MIN(total_bytes, CHUNK_BYTES));
    for (size_t offset = 0; offset < total_bytes; offset += CHUNK_BYTES) {
        size_t size = MIN(total_bytes - offset, CHUNK_BYTES);
        blob_read(encoder->weights, literal->blob, offset, chunk, size);
        for (int64_t i = 0; i < (int64_t)(size / element_bytes); i++)
            accumulate(statistics, element_get_double(literal->dtype, chunk, i));
    }
    arena_clear(encoder->scratch);
}

static void write_statistics(const JsonEncoder *encoder, const Literal *literal) {
    Buffer *out = encoder->out;
    Statistics statistics = {.min = INFINITY, .max = -INFINITY};
    accumulate_elements(encoder, literal, accumulate_range, &statistics);
    json_write_integer_field(out, "zeros", statistics.zero_count);
    json_write_integer_field(out, "nans", statistics.nan_count);
    json_write_integer_field(out, "infinities", statistics.infinity_count);
    if (!statistics.finite_count) return;
    accumulate_elements(encoder, literal, accumulate_distribution, &statistics);
    double mean = statistics.sum / (double)statistics.finite_count,
           variance = MAX(statistics.sum_of_squares / (double)statistics.finite_count - mean * mean, 0);
    json_write_double_field(out, "min", statistics.min, false);
    json_write_double_field(out, "max", statistics.max, false);
    json_write_double_field(out, "mean", statistics.min * (1 - mean) + statistics.max * mean, false);
    json_write_double_field(out, "deviation", 2 * sqrt(variance) * (statistics.max / 2 - statistics.min / 2),
                            false);
    json_write_open_field(out, "histogram", '[');
    for (int i = 0; i < BIN_COUNT; i++) json_write_integer(out, statistics.bins[i]);
    json_write_close(out, ']');
}

static void write_tensor(const JsonEncoder *encoder, const char *attribute, const Literal *literal) {
    json_write_open(encoder->out, '{');
    json_write_string_field(encoder->out, "attribute", attribute);
    json_write_string_field(encoder->out, "dtype", dtype_get_name(literal->dtype));
    json_write_integer_field(encoder->out, "count", literal->count);
    json_write_integer_field(encoder->out, "bytes", (int64_t)literal->blob->size);
    if (dtype_is_numeric(literal->dtype)) write_statistics(encoder, literal);
    json_write_close(encoder->out, '}');
}

bool api_handle_statistics(HandlerContext *handler) {
    GraphHead head;
    int64_t id, version;
    NodeRecord *node = nullptr;
    TRY(handler_read_path_id(handler, &id) && handler_find_graph(handler, handler->name, &head) &&
        handler_read_query_version(handler, &head, "version", head.version, &version));
    Graph *owner_graph = lease_acquire_empty(handler->session)->graph;
    TRY(id < 1 || id > UINT32_MAX ||
        db_read_node(handler->session, &head, version, (uint32_t)id, owner_graph, &node, handler->error));
    if (!node)
        return fail(handler->error, ERROR_NOT_FOUND, "version %" PRId64 " has no node %" PRId64, version, id);
    JsonEncoder encoder = {.out = handler->out,
                           .weights = &owner_graph->weights,
                           .scratch = arena_new_child(handler->arena),
                           .payloads = nullptr};
    json_write_open_field(handler->out, "tensors", '[');
    for (size_t i = 0; i < attrs_count(node->attrs); i++) {
        const Attr *attr = &node->attrs->items[i];
        for (size_t j = 0; attr->kind == ATTR_TENSOR && j < attr->count; j++)
            write_tensor(&encoder, attr->name, attr->tensors[j]);
    }
    json_write_close(handler->out, ']');
    return true;
}
