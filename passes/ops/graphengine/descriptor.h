// Reads GraphEngine's tensor descriptors. A descriptor gives the stored shape, which a layout such as NC1HWC0
// pads and tiles. A GeTensor is the logical tensor that an ONNX operator would see, with the stored axis of
// each logical axis.
#pragma once

#include "ops/sharding/sharding.h"

// The rank limit of a tensor that the rules understand.
constexpr int GE_MAX_RANK = 8;

typedef enum {
    GE_LAYOUT_PLAIN,      // ND, NCHW, NHWC and the other permutations
    GE_LAYOUT_NC1HWC0,    // also NC1HWC0_C04: the channels are tiled
    GE_LAYOUT_FRACTAL_NZ, // [..., M, N] is stored as [..., N1, M1, M0, N0]
    GE_LAYOUT_OTHER,      // such as FRACTAL_Z: no axis can be sharded
} GeLayoutKind;

// The descriptor of one port.
typedef struct {
    GeLayoutKind kind;          // the class of `layout`
    const char *layout;         // "ND" if absent
    const char *origin_format;  // the layout before layout assignment, or ""
    const Attr *origin_shape;   // the shape before layout assignment, or nullptr
    DType dtype;                // DT_UNDEFINED if unknown
    int rank;                   // of the stored shape; -1 if unknown or above GE_MAX_RANK
    int64_t sizes[GE_MAX_RANK]; // the stored shape; -1 for an unknown size
} GeDescriptor;

typedef struct {
    int rank;                     // of the logical shape
    int64_t sizes[GE_MAX_RANK];   // the logical shape; -1 for an unknown size
    int stored_axes[GE_MAX_RANK]; // AXIS_REPLICATED for an axis that cannot be sharded
    int64_t tiles[GE_MAX_RANK];   // the number of logical rows per index of the stored axis
} GeTensor;

// Returns the descriptor that `info` stores.
GeDescriptor ge_descriptor_read(const ValueInfo *info);
// Returns the descriptor of operand `index`, which is that of its producer if the edge has none.
GeDescriptor ge_descriptor_read_input(const Node *node, size_t index);
// Returns the descriptor of the first output, which `node` must have.
GeDescriptor ge_descriptor_read_output(const Node *node);
// Returns the number of stored elements, or -1 if it is unknown.
int64_t ge_descriptor_count_elements(const GeDescriptor *descriptor);
// Returns whether two descriptors have the same rank and sizes. Unknown sizes count as equal.
bool ge_descriptor_has_same_shape(const GeDescriptor *a, const GeDescriptor *b);

// Each of these returns false unless the descriptor has such a logical tensor.
// The stored shape itself.
[[nodiscard]] bool ge_tensor_read_stored(const GeDescriptor *descriptor, GeTensor *tensor);
// The axes in their original order. Only plain and FRACTAL_NZ tensors have shardable axes.
[[nodiscard]] bool ge_tensor_read_original(const GeDescriptor *descriptor, GeTensor *tensor);
// The batch, the channels, which cannot be sharded, and the spatial axes. `default_format` applies if the
// descriptor names no order of axes; if it names none either, only the batch can be sharded.
[[nodiscard]] bool ge_tensor_read_image(const GeDescriptor *descriptor, const char *default_format,
                                        GeTensor *tensor);
// A filter as output channels, input channels, height and width, none of which can be sharded.
[[nodiscard]] bool ge_tensor_read_filter(const GeDescriptor *descriptor, GeTensor *tensor);
// Makes the axes of `tensor` from `first_axis` on unshardable.
void ge_tensor_replicate_axes(GeTensor *tensor, int first_axis);
