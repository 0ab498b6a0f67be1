// Plans tensor parallelism: which factor of each node is sharded. The graph is not changed.
//
// A region is a connected set of nodes that shard corresponding axes, such as a layer's attention from its
// projections to its output projection. One grows from each factor of each product with a weight, in both
// directions. Regions are ranked by the weight bytes that they shard for each byte that they exchange, and
// chosen greedily so that no node is in two.
//
// Call tensor_plan_analyse_nodes() and tensor_plan_grow_regions() once, then tensor_plan_choose_regions() for
// a device count.
#pragma once

#include "ops/sharding/factor.h"
#include "transforms/shard/sharder.h"

// A range of a dimension that is divided among the devices as a whole, such as the keys of a packed weight.
typedef struct {
    int64_t start, stop; // its indices
    bool is_shared;      // it belongs to key or value heads, which several query heads read
} Segment;

// The axes of a region that are sharded identically, as a set in a disjoint-set forest.
typedef struct Dimension {
    struct Dimension *parent; // nullptr for the representative, which holds the segments
    int64_t size;             // the number of indices
    VEC(Segment) segments;    // cover the indices, in order
} Dimension;

typedef struct Region Region;

// A node in a region.
typedef struct {
    Node *node;            // runs on shards
    const Factor *factor;  // how it does so
    Dimension *dimensions; // one for each of the factor's sizes
    Region *region;        // contains it
} Member;

// How far a region grows. The later modes are alternatives to regions that cannot be divided.
typedef enum {
    GROWTH_FULL,           // through every factor
    GROWTH_NO_CONTRACTION, // ends with a gather instead of a partial sum
    GROWTH_WEIGHTS_ONLY,   // one product and the nodes that compute its weights
    GROWTH_MODE_COUNT
} GrowthMode;

struct Region {
    size_t index;             // in the order of creation
    GrowthMode mode;          // how it grew
    VEC(Member *) members;    // starting with the seed
    int64_t unit_count;       // every segment consists of this many equal, indivisible units
    int64_t subunit_count;    // the parts of a unit that is not shared: query heads for each KV head
    double weight_bytes;      // of the weights that it shards
    double exchanged_bytes;   // that each device receives, approximately
    int64_t product_count;    // of the members that multiply by a sharded weight or look it up
    int64_t collective_count; // at its boundary
    bool has_attention;       // then the graph outputs that it shards are caches, and stay on their devices
    bool is_requested;        // it shards a weight on the axis that parameter "axes" names
    const char *rejection;    // why it cannot be used with any device count; nullptr if it can
    bool is_chosen;           // by the last tensor_plan_choose_regions()
};

// What an axis derives from. A region does not grow backwards along an axis without a source.
typedef enum { SOURCE_NONE, SOURCE_INPUT, SOURCE_WEIGHT } AxisSource;

typedef struct {
    AxisSource source; // see above
    uint32_t reach;    // the number of nodes through which the axis can stay sharded before it is gathered
    unsigned followed_modes; // of a weight or input: the set of GrowthModes that have visited all its users
    int64_t
        outer; // the static factor that precedes the part from `source`, such as a batch size before heads
} AxisInfo;

typedef struct {
    Factors factors;         // those that the pass may use
    unsigned *used_modes;    // for each factor: the set of GrowthModes in which a region has it
    AxisInfo **axes;         // by output, then by axis
    bool is_constant;        // it is computed from weights alone
    bool is_named;           // parameter "axes" names the weight or input
    int named_axis;          // then its sharded axis, or AXIS_REPLICATED
    Member *member;          // in the region that is growing, and later in a chosen region; else nullptr
    const Region *last_user; // of a weight or input: the last region that shards it
    const char *reason;      // of a weight: why a region did not shard it
    bool feeds_attention;    // its output reaches a chosen attention without a product in between
    bool projects_kv_head;   // it computes the only key or value head of a chosen attention
} NodePlan;

typedef struct {
    Sharder *sharder;       // the graph, the analysis and the device count
    Arena *arena;           // owns the plan
    Nodes nodes;            // of the root, in topological order
    NodePlan *node_plans;   // by node id
    VEC(Region *) regions;  // the best first
    int64_t total_bytes;    // of all weights
    int64_t embedded_bytes; // the part of `total_bytes` in attributes and bodies, which is never sharded
} TensorPlan;

// The units of each segment that one device has. All devices store equally many, so that they run the same
// operators on the same shapes. Where the units do not divide, stored ranges overlap, and owned ones do not.
typedef struct {
    int64_t total;  // in the segment
    int64_t start;  // the first stored unit
    int64_t stored; // the number of stored units
    int64_t owned;  // the number of leading stored units that the device contributes to a collective
} UnitRange;

static inline NodePlan *tensor_plan_get_node(const TensorPlan *plan, const Node *node) {
    return &plan->node_plans[node->id];
}

// Returns whether `node` is a constant or a graph input.
static inline bool tensor_plan_is_leaf(const Node *node) {
    return node_get_opcode(node) == OP_Const || node_get_opcode(node) == OP_Data;
}

// Returns whether `dtype` is a 4-bit integer. Slice accepts none, so such a weight is cast to int8 and back.
static inline bool tensor_plan_is_4bit(DType dtype) {
    return dtype == DT_INT4 || dtype == DT_UINT4;
}

// size_guard.c
// Returns whether the cut should take input sizes with one symbol as equal, and check that in each run.
// Discards the current analysis.
bool tensor_guard_is_needed(PassRun *run);
// Makes the sharded graph fail if two input sizes with one symbol differ.
void tensor_guard_emit(Sharder *sharder);

// embedding.c
// Moves the word lookup of each EmbedLayerNormalization into a Gather.
void tensor_plan_separate_lookups(Graph *graph, Arena *arena);

// axes.c
// Returns whether the dtype of `tensor` allows taking a shard of it.
bool tensor_plan_is_sliceable(const TensorPlan *plan, const Value *tensor);
// Reads parameter "axes", and computes the factors and AxisInfos. Fails if "axes" is invalid.
[[nodiscard]] bool tensor_plan_analyse_nodes(TensorPlan *plan);
// Returns the AxisInfo of `axis` of `tensor`.
AxisInfo tensor_plan_get_axis_info(const TensorPlan *plan, const Value *tensor, int axis);
// Returns the AxisInfo that `factor` derives for its outputs from `operand`, without a reach.
AxisInfo tensor_plan_derive_axis_info(const TensorPlan *plan, const Node *node, const Factor *factor,
                                      uint32_t operand);
// Returns how many nodes follow the outputs of `factor` before one of them is gathered.
uint32_t tensor_plan_compute_reach(const TensorPlan *plan, const Node *node, const Factor *factor);
// Returns whether `use` reads only the shape or dtype of its tensor, which a shard can supply.
bool tensor_plan_is_metadata_use(const Input *use);

// regions.c
// Grows and ranks all regions.
void tensor_plan_grow_regions(TensorPlan *plan);
// Returns the port of `use` if its node is a member that shards it, else nullptr.
const FactorPort *tensor_plan_get_input_port(const TensorPlan *plan, const Input *use);
// Returns the port of `tensor` if its producer is a member that shards it, else nullptr.
const FactorPort *tensor_plan_get_output_port(const TensorPlan *plan, const Value *tensor);
// Returns whether the producer and the user of `use` shard it identically.
bool tensor_plan_is_local_edge(const TensorPlan *plan, const Input *use);
// Returns whether the graph output `tensor`, which is sharded, stays on its devices in an export by rank.
bool tensor_plan_is_local_output(const TensorPlan *plan, const Value *tensor);

// segments.c
// Returns the representative of dimension `index` of `member`.
Dimension *member_get_dimension(const Member *member, int index);
// Sets the segments of all dimensions of `region`, and its unit counts or its rejection.
void region_find_segments(Region *region, Arena *arena);
// Returns the units of `segment` on `device`.
UnitRange region_get_units(const Region *region, const Segment *segment, int64_t device,
                           int64_t device_count);
// Returns how many indices below `position` of dimension `index` each device stores.
int64_t member_count_local_indices(const Member *member, int index, int64_t position, int64_t device_count);
// Returns the number of indices of dimension `index` that each device stores.
int64_t member_get_local_size(const Member *member, int index, int64_t device_count);
// Returns whether some index of dimension `index` is stored on several devices.
bool member_has_overlap(const Member *member, int index, int64_t device_count);

// choose.c
// Chooses the regions for `sharder->device_count` devices. Unless `is_exhaustive`, the smallest weights stay
// replicated if each would need a collective of its own. Returns the number of chosen regions.
size_t tensor_plan_choose_regions(TensorPlan *plan, bool is_exhaustive);
// Returns the bytes of the weight `node` that each device holds under the chosen regions.
int64_t tensor_plan_count_local_bytes(const TensorPlan *plan, const Node *node);
// Returns the bytes of all weights that each device holds.
int64_t tensor_plan_count_device_bytes(const TensorPlan *plan);
// Returns the index of the operand of a contraction that is not a weight.
uint32_t tensor_plan_find_activation_operand(const TensorPlan *plan, const Member *member);
