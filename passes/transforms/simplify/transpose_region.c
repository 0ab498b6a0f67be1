// The part of transpose-chain that moves Transposes through other operators. From each Transpose it grows a
// region of nodes that can operate on the untransposed tensor, and rewrites the region if that removes
// Transposes or leaves them much less data. Regions have a bounded size, so the rule is linear.
#include "ir/order.h"
#include "transforms/simplify/permutation.h"
#include "transforms/simplify/rules.h"

#include <math.h>

static constexpr int MAX_REGION_VALUES = 64;
static constexpr int MAX_VALUE_USES = 32;
static constexpr int MAX_SEARCH_STEPS = 512;
static constexpr int MAX_SEARCH_DEPTH = 16;

// A tensor of the region. Before the rewrite it equals the Transpose by `permutation` of its later contents.
typedef struct {
    Value *value;
    Permutation permutation;
    uint64_t sources; // the set of the region's Transposes that it depends on, by index in `members`
    bool is_source;   // it is the result of a Transpose, which the region bypasses
    bool is_selected; // the rewrite includes its node
} Member;

typedef struct {
    Rewriter *rewriter;
    Member *members; // in topological order; the capacity is MAX_REGION_VALUES
    int count;
    int remaining_step_count;
} Region;

// The effect of a rewrite on the graph's Transposes and constants.
typedef struct {
    int transpose_count;                 // added minus removed
    double added_bytes, removed_bytes;   // the estimated data that Transposes copy
    int64_t constant_bytes, freed_bytes; // of the permuted constants and their originals
} RegionCost;

static Member *find_member(Region *region, const Value *value) {
    for (int i = 0; i < region->count; i++)
        if (region->members[i].value == value) return &region->members[i];
    return nullptr;
}

static bool is_node_selected(Region *region, const Node *node) {
    const Member *member = node->output_count ? find_member(region, node->outputs) : nullptr;
    return member && member->is_selected && !member->is_source;
}

static bool read_transpose(Region *region, Node *node, Permutation *permutation) {
    return node_get_opcode(node) == OP_Transpose && rewriter_get_producer(region->rewriter, node->outputs) &&
           permutation_read_transpose(region->rewriter, node, permutation);
}

// Returns whether `operand` broadcasts in the same way in every layout.
static bool is_layout_independent(const Value *operand) {
    return !operand || abstract_value_count_elements(abstract_value_get(operand)) == 1;
}

// Returns the member whose new layout a node of the region reads for `operand`, or nullptr.
static const Member *find_operand_member(Region *region, const Value *operand) {
    return is_layout_independent(operand) ? nullptr : find_member(region, operand);
}

static bool is_permutable_constant(const Value *operand, int rank) {
    const Literal *literal = abstract_value_get(operand)->literal;
    return literal && literal->rank <= rank && literal->count && dtype_is_numeric(literal->dtype);
}

static bool can_be_member(const Value *value) {
    return value->use_count <= MAX_VALUE_USES && !value->info.attrs && !abstract_value_get(value)->literal;
}

static bool add_producer(Region *region, Value *value, const Permutation *permutation, int depth);

static bool add_operands(Region *region, Node *node, const Permutation *permutation, int depth,
                         uint64_t *sources) {
    for (uint32_t i = 0; i < permutation_count_data_operands(node); i++) {
        Value *operand = node_get_operand(node, i);
        if (is_layout_independent(operand) || is_permutable_constant(operand, permutation->rank)) continue;
        MATCH(add_producer(region, operand, permutation, depth + 1));
        *sources |= find_member(region, operand)->sources;
    }
    return *sources;
}

// Adds `node`, whose operands have `permutation`, and the producers that it needs. Adds nothing on failure.
static bool add_node(Region *region, Node *node, const Permutation *permutation, int depth) {
    Permutation result;
    MATCH(--region->remaining_step_count > 0 && depth < MAX_SEARCH_DEPTH && node->output_count &&
          permutation_propagate(region->rewriter, node, permutation, &result));
    for (uint32_t i = 0; i < node->output_count; i++) MATCH(can_be_member(&node->outputs[i]));
    int initial_count = region->count;
    uint64_t sources = 0;
    if (!add_operands(region, node, permutation, depth, &sources) ||
        region->count + (int64_t)node->output_count > MAX_REGION_VALUES) {
        region->count = initial_count;
        return false;
    }
    for (uint32_t i = 0; i < node->output_count; i++)
        region->members[region->count++] =
            (Member){.value = &node->outputs[i], .permutation = result, .sources = sources};
    return true;
}

// Makes `value` a member with `permutation`. On failure, the caller discards the members that were added.
static bool add_producer(Region *region, Value *value, const Permutation *permutation, int depth) {
    Permutation actual;
    if (!find_member(region, value) && read_transpose(region, value->node, &actual)) {
        MATCH(region->count < MAX_REGION_VALUES && can_be_member(value));
        region->members[region->count] = (Member){.value = value,
                                                  .permutation = actual,
                                                  .sources = UINT64_C(1) << region->count,
                                                  .is_source = true};
        region->count++;
    }
    MATCH(find_member(region, value) || add_node(region, value->node, permutation, depth));
    return permutation_equal(&find_member(region, value)->permutation, permutation);
}

static void grow_region(Region *region) {
    for (int i = 0; i < region->count; i++) {
        const Member *member = &region->members[i];
        if (permutation_is_identity(&member->permutation)) continue;
        // The order of a use list is unspecified, and the bounds make the region depend on the order.
        Nodes users = {};
        EACH_USE (use, member->value)
            if (input_get_index(use) < permutation_count_data_operands(use->user))
                PUSH(region->rewriter->scratch, users, use->user);
        if (users.count > 1) nodes_sort_by_id(&users);
        EACH (user, users)
            if (!find_member(region, (*user)->outputs)) add_node(region, *user, &member->permutation, 0);
    }
}

// Returns whether `user` is a Transpose that can absorb one by `permutation`, and sets whether both cancel. A
// Transpose of the last two axes is otherwise left alone, since runtimes fuse it into a MatMul.
static bool can_absorb_transpose(Region *region, Node *user, const Permutation *permutation, bool *cancels) {
    Permutation outer;
    MATCH(read_transpose(region, user, &outer) && outer.rank == permutation->rank);
    bool keeps_batch_axes = true;
    *cancels = true;
    for (int i = 0; i < outer.rank; i++) {
        *cancels &= permutation->axes[outer.axes[i]] == i;
        keeps_batch_axes &= i >= outer.rank - 2 || outer.axes[i] == i;
    }
    return *cancels || !keeps_batch_axes;
}

// Returns whether moving a Transpose past the node of `member` can pay off, given the later selections.
static bool is_profitable(Region *region, const Member *member) {
    const Node *node = member->value->node;
    EACH_USE (use, member->value)
        if (is_node_selected(region, use->user) ||
            can_absorb_transpose(region, use->user, &member->permutation, &(bool){}))
            return true;
    if (permutation_is_identity(&member->permutation) || simplify_is_reduction(node_get_opcode(node)))
        return true;
    // It is profitable if it joins the results of several Transposes.
    for (uint32_t i = 0; i < permutation_count_data_operands(node); i++) {
        const Member *operand = find_operand_member(region, node_get_operand(node, i));
        MATCH(!operand || operand->sources != member->sources);
    }
    return true;
}

static void select_members(Region *region) {
    for (int i = region->count - 1; i >= 0; i--) {
        Member *member = &region->members[i];
        if (member->is_source || !is_profitable(region, member)) continue;
        for (int j = 0; j < region->count; j++)
            region->members[j].is_selected |= region->members[j].value->node == member->value->node;
    }
}

// Returns whether the user of `use` reads the member in its new layout.
static bool is_internal_use(Region *region, const Input *use) {
    return is_node_selected(region, use->user) && !is_layout_independent(use->value) &&
           input_get_index(use) < permutation_count_data_operands(use->user);
}

// Adds the Transposes after `member` to `cost`. Returns false if a new one would separate an operator from
// its DequantizeLinear or QuantizeLinear, which runtimes fuse.
static bool count_output_cost(Region *region, const Member *member, RegionCost *cost) {
    double bytes = fabs(abstract_value_estimate_bytes(abstract_value_get(member->value)));
    bool needs_transpose = false, cancels;
    EACH_USE (use, member->value) {
        if (is_internal_use(region, use)) continue;
        if (member->is_source) return true;
        if (permutation_is_identity(&member->permutation)) continue;
        if (can_absorb_transpose(region, use->user, &member->permutation, &cancels)) {
            cost->transpose_count -= cancels;
            cost->removed_bytes += cancels ? bytes : 0;
            continue;
        }
        MATCH(node_get_opcode(member->value->node) != OP_DequantizeLinear &&
              node_get_opcode(use->user) != OP_QuantizeLinear);
        needs_transpose = true;
    }
    cost->transpose_count += needs_transpose - member->is_source;
    cost->added_bytes += needs_transpose ? bytes : 0;
    cost->removed_bytes += member->is_source ? bytes : 0;
    return true;
}

static bool is_rewrite_profitable(Region *region) {
    RegionCost cost = {};
    for (int i = 0; i < region->count; i++) {
        const Member *member = &region->members[i];
        const Node *node = member->value->node;
        if (member->is_source ? !member->value->uses : !member->is_selected) continue;
        // Bypassing a Transpose needs its operand in the old layout.
        MATCH(!(member->is_source && is_node_selected(region, node_get_operand(node, 0)->node)) &&
              count_output_cost(region, member, &cost));
        if (member->is_source || member->value->port) continue;
        for (uint32_t j = 0; j < permutation_count_data_operands(node); j++) {
            const Value *operand = node_get_operand(node, j);
            if (find_member(region, operand) || is_layout_independent(operand)) continue;
            cost.constant_bytes += (int64_t)abstract_value_get(operand)->literal->blob->size;
            cost.freed_bytes += rewrite_count_freed_bytes(operand);
        }
    }
    return rewriter_is_within_size_budget(region->rewriter, cost.constant_bytes, cost.freed_bytes) &&
           (cost.transpose_count < 0 ? cost.added_bytes <= cost.removed_bytes
                                     : !cost.transpose_count && 2 * cost.added_bytes < cost.removed_bytes);
}

// Gives the external users of `member` a Transpose of it, which takes over its name and declared type.
static void restore_layout(Region *region, const Member *member, Nodes *absorbing_transposes) {
    Rewriter *rewriter = region->rewriter;
    Value *value = member->value, *restored = nullptr;
    Name *name = value->name;
    ValueInfo info = value->info;
    if (permutation_is_identity(&member->permutation) || !name->size) return;
    value_set_name(value, graph_make_unique_name(rewriter->graph, name->string, value->node->id));
    value_set_info(value, (ValueInfo){});
    for (Input *use = value->uses, *next; use; use = next) {
        next = use->next_use;
        if (is_internal_use(region, use) || (restored && use->user == restored->node)) continue;
        if (!restored) {
            restored = rewriter_emit_node(rewriter, value->node, OP_Transpose,
                                          permutation_make_attrs(rewriter, &member->permutation), &value, 1);
            value_set_name(restored, name);
            value_set_info(restored, info);
        }
        input_set_value(use, restored);
        if (can_absorb_transpose(region, use->user, &member->permutation, &(bool){}))
            PUSH(rewriter->scratch, *absorbing_transposes, use->user);
    }
}

static void rewrite_node(Region *region, Node *node) {
    Rewriter *rewriter = region->rewriter;
    const Member *input = nullptr;
    uint32_t operand_count = permutation_count_data_operands(node);
    for (uint32_t i = 0; !input; i++) input = find_operand_member(region, node_get_operand(node, i));
    permutation_rewrite_axes(rewriter, node, &input->permutation);
    for (uint32_t i = 0; i < operand_count; i++) {
        Value *operand = node_get_operand(node, i);
        const Member *member = find_operand_member(region, operand);
        if (member && member->is_source)
            node_set_operand(node, i, node_get_operand(operand->node, 0));
        else if (!member && !is_layout_independent(operand))
            rewriter_replace_operand(rewriter, node, i,
                                     permutation_emit_constant(rewriter, node, operand, &input->permutation));
    }
}

static void rewrite_region(Region *region) {
    Rewriter *rewriter = region->rewriter;
    Nodes absorbing_transposes = {};
    // Users come first, since rewriting a node reads the old shapes and operands of its producers.
    for (int i = region->count - 1; i >= 0; i--)
        if (region->members[i].is_selected && !region->members[i].value->port)
            rewrite_node(region, region->members[i].value->node);
    for (int i = 0; i < region->count; i++) {
        const Member *member = &region->members[i];
        if (!member->is_selected) continue;
        if (!member->value->port) analysis_infer_node(rewriter->analysis, member->value->node);
        restore_layout(region, member, &absorbing_transposes);
    }
    for (int i = 0; i < region->count; i++)
        if (region->members[i].is_source) rewriter_erase_if_dead(rewriter, region->members[i].value->node);
    nodes_sort_by_id(&absorbing_transposes);
    EACH (transpose, absorbing_transposes)
        if ((*transpose)->scope) transpose_chain_rule.apply(rewriter, *transpose);
}

static bool move_transpose(Region *region, Node *transpose) {
    Permutation permutation;
    region->count = 0;
    region->remaining_step_count = MAX_SEARCH_STEPS;
    MATCH(read_transpose(region, transpose, &permutation) && simplify_is_rewritable_scope(transpose->scope) &&
          add_producer(region, transpose->outputs, &permutation, 0));
    grow_region(region);
    select_members(region);
    MATCH(is_rewrite_profitable(region));
    rewrite_region(region);
    return true;
}

bool simplify_move_transposes(Rewriter *rewriter) {
    Region region = {.rewriter = rewriter, .members = NEW_ARRAY(rewriter->arena, Member, MAX_REGION_VALUES)};
    int64_t applied_count = 0;
    for (size_t id = 1, end = rewriter->graph->nodes.count; id < end; id++) {
        Node *node = rewriter->graph->nodes.items[id];
        if (!node || node_get_opcode(node) != OP_Transpose) continue;
        cancellation_check();
        applied_count += move_transpose(&region, node);
        arena_clear(rewriter->scratch);
    }
    return simplify_count_rule(rewriter->run, transpose_chain_rule.name, applied_count);
}
