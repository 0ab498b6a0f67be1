#include "ops/graphengine/descriptor.h"

// Bounds each size, so that the products of two sizes, or of a size and a stride, do not overflow.
constexpr int64_t MAX_AXIS_SIZE = INT32_MAX;

static bool is_axis_order(const char *layout) {
    return strlen(layout) == 4 && strchr(layout, 'N') && strchr(layout, 'C') && strchr(layout, 'H') &&
           strchr(layout, 'W');
}

static GeLayoutKind classify_layout(const char *layout, int rank) {
    if (string_equal(layout, "ND") || is_axis_order(layout)) return GE_LAYOUT_PLAIN;
    if (rank == 5 && (string_equal(layout, "NC1HWC0") || string_equal(layout, "NC1HWC0_C04")))
        return GE_LAYOUT_NC1HWC0;
    return rank >= 4 && string_equal(layout, "FRACTAL_NZ") ? GE_LAYOUT_FRACTAL_NZ : GE_LAYOUT_OTHER;
}

static int64_t bound_size(int64_t size) {
    return size >= 0 && size <= MAX_AXIS_SIZE ? size : -1;
}

GeDescriptor ge_descriptor_read(const ValueInfo *info) {
    const Type *type = info->type;
    const Attr *origin_shape = attrs_find_list(info->attrs, "origin_shape", ATTR_INT);
    GeDescriptor descriptor = {
        .layout = attrs_get_string(info->attrs, "layout", "ND"),
        .origin_format = attrs_get_string(info->attrs, "origin_format", ""),
        .origin_shape = origin_shape && origin_shape->count <= GE_MAX_RANK ? origin_shape : nullptr,
        .dtype = type ? type->dtype : DT_UNDEFINED,
        .rank = type && type->kind == TYPE_TENSOR && type->rank <= GE_MAX_RANK ? type->rank : -1};
    for (int i = 0; type && i < descriptor.rank; i++)
        descriptor.sizes[i] = type->dims[i].has_size ? bound_size(type->dims[i].size) : -1;
    descriptor.kind = classify_layout(descriptor.layout, descriptor.rank);
    return descriptor;
}

GeDescriptor ge_descriptor_read_input(const Node *node, size_t index) {
    const Value *value = node_get_operand(node, index);
    if (!value) return ge_descriptor_read(&(ValueInfo){});
    const ValueInfo *info = node->inputs[index].info;
    return ge_descriptor_read(info && info->type ? info : &value->info);
}

GeDescriptor ge_descriptor_read_output(const Node *node) {
    return ge_descriptor_read(&node->outputs->info);
}

int64_t ge_descriptor_count_elements(const GeDescriptor *descriptor) {
    return descriptor->rank < 0 ? -1 : literal_count_elements(descriptor->rank, descriptor->sizes);
}

bool ge_descriptor_has_same_shape(const GeDescriptor *a, const GeDescriptor *b) {
    return a->rank >= 0 && a->rank == b->rank &&
           !memcmp(a->sizes, b->sizes, (size_t)a->rank * sizeof *a->sizes);
}

static void append_axis(GeTensor *tensor, int64_t size, int stored_axis, int64_t tile) {
    tensor->sizes[tensor->rank] = bound_size(size);
    tensor->stored_axes[tensor->rank] = stored_axis;
    tensor->tiles[tensor->rank++] = tile;
}

void ge_tensor_replicate_axes(GeTensor *tensor, int first_axis) {
    for (int i = first_axis; i < tensor->rank; i++) tensor->stored_axes[i] = AXIS_REPLICATED;
}

bool ge_tensor_read_stored(const GeDescriptor *descriptor, GeTensor *tensor) {
    *tensor = (GeTensor){};
    for (int i = 0; i < descriptor->rank; i++) append_axis(tensor, descriptor->sizes[i], i, 1);
    return descriptor->rank >= 0;
}

// Returns the size of an axis that is stored as `tile_count` tiles of `tile` rows. `origin_axis` is its index
// in "origin_shape", which excludes the padding of the last tile.
static int64_t get_unpadded_size(const GeDescriptor *descriptor, int64_t origin_axis, int64_t tile_count,
                                 int64_t tile) {
    const Attr *shape = descriptor->origin_shape;
    int64_t padded_size = tile_count < 0 || tile < 0 ? -1 : tile_count * tile;
    bool has_axis = shape && origin_axis >= 0 && origin_axis < (int64_t)shape->count;
    int64_t size = has_axis ? shape->ints[origin_axis] : -1;
    return size > padded_size - tile && size <= padded_size && size > 0 ? size : padded_size;
}

static bool read_fractal_matrix(const GeDescriptor *descriptor, GeTensor *tensor) {
    int batch_rank = descriptor->rank - 4;
    int64_t origin_rank = descriptor->origin_shape ? (int64_t)descriptor->origin_shape->count : 0;
    const int64_t *sizes = descriptor->sizes + batch_rank;
    *tensor = (GeTensor){};
    for (int i = 0; i < batch_rank; i++) append_axis(tensor, descriptor->sizes[i], i, 1);
    append_axis(tensor, get_unpadded_size(descriptor, origin_rank - 2, sizes[1], sizes[2]), batch_rank + 1,
                sizes[2]);
    append_axis(tensor, get_unpadded_size(descriptor, origin_rank - 1, sizes[0], sizes[3]), batch_rank,
                sizes[3]);
    return sizes[2] > 0 && sizes[3] > 0;
}

bool ge_tensor_read_original(const GeDescriptor *descriptor, GeTensor *tensor) {
    if (descriptor->kind == GE_LAYOUT_PLAIN) return ge_tensor_read_stored(descriptor, tensor);
    if (descriptor->kind == GE_LAYOUT_FRACTAL_NZ) return read_fractal_matrix(descriptor, tensor);
    *tensor = (GeTensor){};
    MATCH(descriptor->origin_shape);
    for (size_t i = 0; i < descriptor->origin_shape->count; i++)
        append_axis(tensor, descriptor->origin_shape->ints[i], AXIS_REPLICATED, 1);
    return true;
}

bool ge_tensor_read_image(const GeDescriptor *descriptor, const char *default_format, GeTensor *tensor) {
    const int64_t *sizes = descriptor->sizes;
    *tensor = (GeTensor){};
    if (descriptor->kind == GE_LAYOUT_NC1HWC0) {
        int64_t origin_axis = string_equal(descriptor->origin_format, "NHWC") ? 3 : 1;
        append_axis(tensor, sizes[0], 0, 1);
        append_axis(tensor, get_unpadded_size(descriptor, origin_axis, sizes[1], sizes[4]), AXIS_REPLICATED,
                    1);
        append_axis(tensor, sizes[2], 2, 1);
        append_axis(tensor, sizes[3], 3, 1);
        return true;
    }
    const char *order = is_axis_order(descriptor->layout)          ? descriptor->layout
                        : is_axis_order(descriptor->origin_format) ? descriptor->origin_format
                                                                   : default_format;
    MATCH(descriptor->kind == GE_LAYOUT_PLAIN && descriptor->rank >= 2 &&
          (*order == 'N' || !is_axis_order(order)));
    int channel_axis = string_equal(order, "NHWC") ? descriptor->rank - 1 : 1;
    append_axis(tensor, sizes[0], 0, 1);
    append_axis(tensor, sizes[channel_axis], AXIS_REPLICATED, 1);
    for (int i = 1; i < descriptor->rank; i++)
        if (i != channel_axis) append_axis(tensor, sizes[i], i, 1);
    if (!string_equal(order, "NHWC") && !string_equal(order, "NCHW")) ge_tensor_replicate_axes(tensor, 1);
    return true;
}

bool ge_tensor_read_filter(const GeDescriptor *descriptor, GeTensor *tensor) {
    const char *order = is_axis_order(descriptor->layout) ? descriptor->layout : descriptor->origin_format;
    GeTensor original;
    MATCH(is_axis_order(order) && ge_tensor_read_original(descriptor, &original) && original.rank == 4);
    *tensor = (GeTensor){};
    for (const char *letter = "NCHW"; *letter; letter++)
        append_axis(tensor, original.sizes[strchr(order, *letter) - order], AXIS_REPLICATED, 1);
    return true;
}
