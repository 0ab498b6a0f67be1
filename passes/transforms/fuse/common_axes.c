// First each kernel's axes are mapped to the common axes: by name if the fused graph lists its axes, else by
// size. Then the kernels are split into nests, so that the kernels of one nest agree on every axis.
#include "transforms/fuse/common_axes.h"

#include "ir/order.h"

// The per-node state, in `pass_data`. Its rank is 0 for a node that is not a kernel.
typedef struct {
    int rank;                  // the number of the kernel's axes
    const Bytes *names;        // of the kernel's axes
    const Expr **sizes;        // of the kernel's axes
    uint8_t *common_axes;      // the common axis for each of the kernel's axes
    uint64_t concat_axis_mask; // a bit for each of the kernel's axes that is the axis of a Concat
    uint32_t round;            // the call of split_into_nests() that set `nest_index`
    size_t nest_index;         // counts from the nest that runs last
} AxisMapping;

typedef VEC(LoopNest) LoopNests;

typedef struct {
    LoopContext *loops;  // owns the size expressions
    Arena *arena;        // holds the mappings and nests
    CommonAxes *common;  // the result
    HashMap known_sizes; // the set of (common axis, size) pairs of the mapped kernels
    uint32_t round;      // the number of calls of split_into_nests()
    Error *error;        // receives the reason for a failure
} AxisMapper;

static AxisMapping *get_mapping(const Node *node) {
    return node->pass_data;
}

const uint8_t *common_axes_get_mapping(const Node *kernel) {
    return get_mapping(kernel)->common_axes;
}

static void read_kernel_axes(AxisMapper *mapper, Node *node) {
    AxisMapping *mapping = node->pass_data = NEW(mapper->arena, AxisMapping);
    LoopAxes axes;
    if (node_get_opcode(node) != PB_Kernel ||
        !loops_read_axes(mapper->loops, node->bodies, &axes, mapper->error))
        return;
    *mapping = (AxisMapping){.rank = axes.sizes.rank,
                             .names = axes.names,
                             .sizes = CLONE(mapper->arena, axes.sizes.items, axes.sizes.rank),
                             .common_axes = NEW_ARRAY(mapper->arena, uint8_t, axes.sizes.rank)};
    Nodes members = scope_get_nodes(node->bodies);
    int axis;
    EACH (member, members)
        if (node_get_opcode(*member) == OP_Concat &&
            loops_read_concat_axis(*member, mapping->rank, &axis, mapper->error))
            mapping->concat_axis_mask |= UINT64_C(1) << axis;
}

static HashMapEntry *get_known_size_entry(AxisMapper *mapper, int common_axis, const Expr *size) {
    uint32_t key[] = {(uint32_t)common_axis, size->id};
    return hash_map_get_or_add(&mapper->known_sizes, HASH_KEY(key));
}

// Registers the sizes of `kernel` on their common axes, including the extents of each Concat operand.
static void register_sizes(AxisMapper *mapper, Node *kernel) {
    const AxisMapping *mapping = get_mapping(kernel);
    LoopAxes axes;
    LoopTensor operand;
    for (int i = 0; i < mapping->rank; i++)
        get_known_size_entry(mapper, mapping->common_axes[i], mapping->sizes[i])->value = kernel;
    ASSERT_SUCCEEDS(loops_read_axes(mapper->loops, kernel->bodies, &axes, mapper->error));
    EACH (node, kernel->bodies->members) {
        for (uint32_t i = 0; i < (*node)->operand_count && node_get_opcode(*node) == OP_Concat; i++) {
            ASSERT_SUCCEEDS(
                loops_read_tensor(mapper->loops, &axes, node_get_operand(*node, i), &operand, mapper->error));
            for (int j = 0; j < mapping->rank; j++)
                get_known_size_entry(mapper, mapping->common_axes[j], operand.extents.items[j])->value =
                    kernel;
        }
    }
}

// Maps each axis to the nearest common axis that has its size, forwards if `step` is 1 and backwards if -1.
static bool map_axes_greedily(AxisMapper *mapper, const AxisMapping *mapping, int step,
                              uint8_t *mapped_axes) {
    int rank = mapper->common->rank, common_axis = step > 0 ? 0 : rank - 1;
    for (int i = step > 0 ? 0 : mapping->rank - 1; i >= 0 && i < mapping->rank;
         i += step, common_axis += step) {
        while (common_axis >= 0 && common_axis < rank && mapping->rank < rank &&
               mapping->sizes[i] != mapper->loops->one &&
               !get_known_size_entry(mapper, common_axis, mapping->sizes[i])->value)
            common_axis += step;
        MATCH(common_axis >= 0 && common_axis < rank);
        mapped_axes[i] = (uint8_t)common_axis;
    }
    return true;
}

// Every order-preserving mapping lies between the earliest and the latest, so it is unique if those are
// equal.
static bool map_kernel_by_size(AxisMapper *mapper, const Node *kernel) {
    AxisMapping *mapping = get_mapping(kernel);
    uint8_t earliest[MAX_RANK];
    if (!map_axes_greedily(mapper, mapping, 1, earliest) ||
        !map_axes_greedily(mapper, mapping, -1, mapping->common_axes))
        return fail(mapper->error, ERROR_UNPROCESSABLE,
                    "the sizes of kernel \"%.200s\" are not provably those of common axes",
                    node_get_label(kernel));
    for (int i = 0; i < mapping->rank; i++)
        if (earliest[i] != mapping->common_axes[i] && mapping->sizes[i] != mapper->loops->one)
            return fail(
                mapper->error, ERROR_UNPROCESSABLE,
                "the mapping is ambiguous: the axis \"%.60s\" of \"%.200s\" could be \"%.60s\" or \"%.60s\"",
                mapping->names[i].data, node_get_label(kernel), mapper->common->names[earliest[i]].data,
                mapper->common->names[mapping->common_axes[i]].data);
    return true;
}

static bool map_kernels_by_size(AxisMapper *mapper, Nodes members) {
    enum { PHASE_MAX_RANK, PHASE_CONCAT, PHASE_OTHER };
    const AxisMapping *reference = nullptr;
    EACH (node, members) {
        const AxisMapping *mapping = get_mapping(*node);
        if (!reference || mapping->rank > reference->rank ||
            (mapping->rank == reference->rank && mapping->concat_axis_mask && !reference->concat_axis_mask))
            reference = mapping;
    }
    if (reference) *mapper->common = (CommonAxes){.names = reference->names, .rank = reference->rank};
    for (int phase = PHASE_MAX_RANK; phase <= PHASE_OTHER; phase++) {
        for (size_t i = members.count; i--;) {
            cancellation_check();
            const AxisMapping *mapping = get_mapping(members.items[i]);
            if (!mapping->rank || phase != (mapping->rank == mapper->common->rank ? PHASE_MAX_RANK
                                            : mapping->concat_axis_mask           ? PHASE_CONCAT
                                                                                  : PHASE_OTHER))
                continue;
            TRY(map_kernel_by_size(mapper, members.items[i]));
            if (phase != PHASE_OTHER) register_sizes(mapper, members.items[i]);
        }
    }
    return true;
}

static void map_kernels_by_name(AxisMapper *mapper, Nodes members, const Attr *names) {
    *mapper->common = (CommonAxes){.names = names->strings, .rank = (int)names->count};
    EACH (node, members) {
        cancellation_check();
        AxisMapping *mapping = get_mapping(*node);
        for (int i = 0, common_axis; i < mapping->rank; i++)
            if (loops_find_axis(names->strings, (int)names->count, mapping->names[i], &common_axis,
                                mapper->error))
                mapping->common_axes[i] = (uint8_t)common_axis;
    }
}

// Updates `nest` to include the kernel and returns true, or returns false and leaves `nest` unchanged.
typedef bool NestAddFunction(AxisMapper *mapper, LoopNest *nest, const AxisMapping *mapping);

static bool try_add_by_concat_axes(AxisMapper *, LoopNest *nest, const AxisMapping *mapping) {
    uint64_t concat_axis_mask = 0;
    for (int i = 0; i < mapping->rank; i++)
        concat_axis_mask |= (mapping->concat_axis_mask >> i & 1) << mapping->common_axes[i];
    MATCH(!concat_axis_mask || !nest->concat_axis_mask || concat_axis_mask == nest->concat_axis_mask);
    nest->concat_axis_mask |= concat_axis_mask;
    return true;
}

// Returns whichever of `a` and `b` the other equals or broadcasts to, or nullptr if neither.
static const Expr *find_common_size(LoopContext *loops, const Expr *a, const Expr *b) {
    if (a == b || a == loops->one || b == loops->one) return a == loops->one ? b : a;
    const Expr *broadcast = sym_broadcast(loops->symbols, a, b);
    return sym_get_atom(broadcast) && sym_get_atom(broadcast)->kind == ATOM_BROADCAST &&
                   (broadcast == a || broadcast == b)
               ? broadcast
               : nullptr;
}

static bool try_add_by_sizes(AxisMapper *mapper, LoopNest *nest, const AxisMapping *mapping) {
    const Expr *sizes[MAX_RANK];
    if (!nest->sizes) nest->sizes = NEW_ARRAY(mapper->arena, const Expr *, mapper->common->rank);
    for (int i = 0; i < mapping->rank; i++) {
        const Expr *known = nest->sizes[mapping->common_axes[i]], *size = mapping->sizes[i];
        sizes[i] = known ? find_common_size(mapper->loops, known, size) : size;
        if (!sizes[i] && nest->concat_axis_mask >> mapping->common_axes[i] & 1)
            sizes[i] = sym_make_max(mapper->loops->symbols, known, size);
        MATCH(sizes[i]);
    }
    for (int i = 0; i < mapping->rank; i++) nest->sizes[mapping->common_axes[i]] = sizes[i];
    return true;
}

static size_t find_min_nest_index(const AxisMapper *mapper, const Node *node) {
    size_t nest = 0;
    for (uint32_t i = 0; i <= node->output_count; i++) {
        const Value *value = i < node->output_count ? &node->outputs[i] : node->control;
        for (const Input *use = value ? value->uses : nullptr; use; use = use->next_use)
            if (get_mapping(use->user)->round == mapper->round)
                nest = MAX(nest, get_mapping(use->user)->nest_index);
    }
    return nest;
}

// Visits the kernels in reverse order, and numbers the nests from the one that runs last. A kernel never
// joins a nest that runs after the nest of one of its users, so no cycle arises.
static LoopNests split_into_nests(AxisMapper *mapper, const LoopNest *unsplit, NestAddFunction *try_add) {
    LoopNests nests = {};
    mapper->round++;
    PUSH(mapper->arena, nests, (LoopNest){.concat_axis_mask = unsplit->concat_axis_mask});
    for (size_t i = unsplit->members.count; i--;) {
        cancellation_check();
        AxisMapping *mapping = get_mapping(unsplit->members.items[i]);
        mapping->nest_index = find_min_nest_index(mapper, unsplit->members.items[i]);
        mapping->round = mapper->round;
        while (!try_add(mapper, &nests.items[mapping->nest_index], mapping)) {
            if (mapping->nest_index == nests.count - 1)
                PUSH(mapper->arena, nests, (LoopNest){.concat_axis_mask = unsplit->concat_axis_mask});
            mapping->nest_index = nests.count - 1;
        }
    }
    EACH (node, unsplit->members) {
        LoopNest *nest = &nests.items[get_mapping(*node)->nest_index];
        PUSH(mapper->arena, nest->members, *node);
        nest->kernel_count += node_get_opcode(*node) == PB_Kernel;
    }
    return nests;
}

bool common_axes_choose_nests(LoopContext *loops, Scope *fused_body, Arena *arena, CommonAxes *common,
                              Error *error) {
    AxisMapper mapper = {
        .loops = loops, .arena = arena, .common = common, .known_sizes = hash_map_new(arena), .error = error};
    Nodes sorted = scope_get_sorted_nodes(fused_body, arena);
    LoopNest unsplit = {};
    EACH (node, sorted) {
        cancellation_check();
        read_kernel_axes(&mapper, *node);
        if (node_is_operation(*node)) PUSH(arena, unsplit.members, *node);
    }
    const Attr *names = attrs_find(fused_body->info->attrs, "axes");
    if (names) map_kernels_by_name(&mapper, unsplit.members, names);
    TRY(names || map_kernels_by_size(&mapper, unsplit.members));
    LoopNests parts = split_into_nests(&mapper, &unsplit, try_add_by_concat_axes);
    EACH (part, parts) {
        LoopNests nests = split_into_nests(&mapper, part, try_add_by_sizes);
        EACH (nest, nests) PUSH(arena, common->nests, *nest);
    }
    common->split_reason = parts.count > 1 ? "the Concats have different axes"
                                           : "the kernels have sizes on one axis that are not provably equal";
    return true;
}
