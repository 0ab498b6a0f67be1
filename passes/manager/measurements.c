#include "manager/measurements.h"

#include <stdlib.h>

// Compares two structs whose first member is a node id.
static int compare_node_ids(const void *left, const void *right) {
    return COMPARE(*(const uint32_t *)left, *(const uint32_t *)right);
}

static int compare_tensors(const void *left, const void *right) {
    const TensorMeasurement *a = left, *b = right;
    return a->node != b->node ? COMPARE(a->node, b->node) : COMPARE(a->port, b->port);
}

#define FIND_SORTED(key, list, compare) \
    ((list).count ? bsearch(key, (list).items, (list).count, sizeof *(list).items, compare) : nullptr)

#define SORT(list, compare) \
    ((list).count ? qsort((list).items, (list).count, sizeof *(list).items, compare) : (void)0)

void measurements_sort(Measurements *measurements) {
    SORT(measurements->tensors, compare_tensors);
    SORT(measurements->durations, compare_node_ids);
    SORT(measurements->kept_nodes, compare_node_ids);
    SORT(measurements->stale_nodes, compare_node_ids);
}

TensorMeasurement *measurements_find_tensor(const Measurements *measurements, uint32_t id, uint32_t port) {
    TensorMeasurement key = {.node = id, .port = port};
    return FIND_SORTED(&key, measurements->tensors, compare_tensors);
}

double measurements_find_duration_us(const Measurements *measurements, uint32_t id) {
    const NodeMeasurement *found = FIND_SORTED(&id, measurements->durations, compare_node_ids);
    return found ? found->duration_us : -1;
}

static void record_stale_read(Measurements *measurements, const Node *node) {
    if (!measurements->stale_read && FIND_SORTED(&node->id, measurements->stale_nodes, compare_node_ids))
        measurements->stale_read = arena_strdup(measurements->arena, node_get_label(node));
}

const TensorStatistics *pass_get_tensor_statistics(const PassRun *run, Value *value) {
    if (!run->measurements || !value) return nullptr;
    while (value_get_outer(value)) value = value_get_outer(value);
    record_stale_read(run->measurements, value->node);
    TensorMeasurement *found =
        measurements_find_tensor(run->measurements, value->node->id, (uint32_t)value->port);
    if (!found) return nullptr;
    found->is_used = true;
    return &found->statistics;
}

double pass_get_duration_us(const PassRun *run, const Node *node) {
    if (!run->measurements) return -1;
    record_stale_read(run->measurements, node);
    return measurements_find_duration_us(run->measurements, node->id);
}

bool pass_should_keep_node(PassRun *run, const Node *node, double cost, double estimated_error) {
    Measurements *measurements = run->measurements;
    if (!measurements) return false;
    PUSH(measurements->arena, measurements->candidates, (SearchCandidate){node->id, cost, estimated_error});
    return FIND_SORTED(&node->id, measurements->kept_nodes, compare_node_ids);
}
