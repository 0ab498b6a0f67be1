#include "formats/diff/diff_weights.h"

#include <math.h>

constexpr int64_t BLOCK_ELEMENT_COUNT = 8192;

typedef struct {
    const Literal *literal;
    int64_t data[BLOCK_ELEMENT_COUNT];
} Block;

static void read_block(Weights *weights, Block *block, int64_t first, int64_t count) {
    DType dtype = block->literal->dtype;
    blob_read(weights, block->literal->blob, (size_t)dtype_count_bytes(dtype, first), block->data,
              (size_t)dtype_count_bytes(dtype, count));
}

// Returns long double, since a double cannot represent every 64-bit integer.
static long double get_element(const Block *block, int64_t index) {
    DType dtype = block->literal->dtype;
    if (dtype == DT_UINT64) return (uint64_t)block->data[index];
    return dtype == DT_INT64 ? (long double)block->data[index]
                             : element_get_double(dtype, block->data, index);
}

static void update_distance(WeightDistance *distance, long double a, long double b, int64_t index) {
    if (a == b || (isnan(a) && isnan(b))) return;
    double difference = isnan(a) || isnan(b) ? INFINITY : (double)fabsl(a - b);
    distance->differing_count++;
    if (difference <= distance->max_difference) return;
    distance->max_difference = difference;
    distance->max_index = index;
}

WeightDistance diff_measure_weight_distance(Weights *weights, const Literal *a, const Literal *b) {
    bool is_comparable = dtype_is_numeric(a->dtype) && dtype_is_numeric(b->dtype) && a->rank == b->rank;
    is_comparable &= weights || (a->blob->data && b->blob->data);
    for (int i = 0; is_comparable && i < a->rank; i++) is_comparable = a->dims[i] == b->dims[i];
    WeightDistance distance = {.count = is_comparable ? a->count : 0};
    Block block_a, block_b;
    block_a.literal = a;
    block_b.literal = b;
    for (int64_t first = 0; first < distance.count; first += BLOCK_ELEMENT_COUNT) {
        cancellation_check();
        int64_t count = MIN(distance.count - first, BLOCK_ELEMENT_COUNT);
        read_block(weights, &block_a, first, count);
        read_block(weights, &block_b, first, count);
        if (a->dtype == b->dtype &&
            !memcmp(block_a.data, block_b.data, (size_t)dtype_count_bytes(a->dtype, count)))
            continue;
        for (int64_t i = 0; i < count; i++)
            update_distance(&distance, get_element(&block_a, i), get_element(&block_b, i), first + i);
    }
    return distance;
}
