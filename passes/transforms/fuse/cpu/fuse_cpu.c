// All groups of a scope are converted before the graph changes, since only then is it known which size
// computations remain, and so which tensors they need as outputs. The cost is linear.
#include "transforms/fuse/cpu/fuse_cpu.h"

#include "ir/order.h"
#include "rewrite/failing_nodes.h"
#include "transforms/fuse/cpu/convert.h"
#include "transforms/fuse/cpu/groups.h"
#include "transforms/fuse/cpu/prepare.h"
#include "transforms/fuse/kernels.h"

// Bounds the depth of an expression, and the time to compile a kernel.
constexpr size_t MAX_GROUP_SIZE = 160;

typedef struct {
    Nodes nodes;
    KernelConverter *converter;
    Node *kernel; // nullptr until it is emitted, and if nothing uses the group
} Group;

typedef struct {
    Rewriter *rewriter;
    Fuser fuser;           // supplies the loop context and the axis names
    Candidates candidates; // of the current scope
    VEC(Group) groups;     // of the current scope
    uint32_t first_created_id;
    int64_t kernel_count, fused_node_count;
} CpuFusion;

// Returns whether a kernel would make a computation of sizes unnecessary for `node`.
static bool derives_computed_sizes(const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) && candidates_get(node)->roles[i] == OPERAND_DERIVED &&
            candidates_get(node_get_operand(node, i)->node)->computes_sizes)
            return true;
    return false;
}

// A kernel costs about as much to launch as one operator, and views move no data in ONNX Runtime.
static bool is_profitable(Nodes nodes) {
    bool has_work = false;
    EACH (node, nodes) has_work |= !candidates_is_view(*node);
    return has_work && (nodes.count > 1 || derives_computed_sizes(nodes.items[0]));
}

// Adds `nodes` as one group and returns nullptr, or returns the draft that has failed.
static const KernelDraft *convert_group(CpuFusion *fusion, Nodes nodes) {
    KernelConverter *converter =
        converter_convert_group(&fusion->candidates, fusion->fuser.loops, nodes, fusion->rewriter->arena);
    if (converter->draft.failure_reason) {
        EACH (node, nodes) candidates_get(*node)->group = nullptr;
        return &converter->draft;
    }
    PUSH(fusion->rewriter->arena, fusion->groups, (Group){.nodes = nodes, .converter = converter});
    return nullptr;
}

// Converts the longest possible prefix of `nodes`, and returns the number of nodes that it has dealt with.
static size_t convert_prefix(CpuFusion *fusion, Nodes nodes) {
    nodes.count = MIN(nodes.count, MAX_GROUP_SIZE);
    for (const KernelDraft *failed; is_profitable(nodes) && (failed = convert_group(fusion, nodes));) {
        do nodes.count--;
        while (nodes.items[nodes.count] != failed->origin);
        if (!nodes.count)
            pass_emit_remark(fusion->rewriter->run, failed->origin, "the node is not fused: %s",
                             failed->failure_reason);
    }
    return MAX(nodes.count, 1);
}

// The components of one level are independent, so they share one launch if they fit in one kernel.
static void convert_level(CpuFusion *fusion, NodeGroups components) {
    Nodes nodes = {};
    EACH (component, components)
        EACH (node, *component) PUSH(fusion->rewriter->arena, nodes, *node);
    if (components.count > 1 && nodes.count <= MAX_GROUP_SIZE && !convert_group(fusion, nodes)) return;
    EACH (component, components)
        for (size_t start = 0; start < component->count;)
            start += convert_prefix(
                fusion, (Nodes){.items = component->items + start, .count = component->count - start});
}

static void convert_components(CpuFusion *fusion, NodeGroups components) {
    Arena *arena = fusion->rewriter->arena;
    VEC(NodeGroups) levels = {};
    EACH (component, components) {
        uint32_t level = candidates_get(component->items[0])->level;
        while (levels.count <= level) PUSH(arena, levels, (NodeGroups){});
        if (is_profitable(*component)) PUSH(arena, levels.items[level], *component);
    }
    EACH (level, levels) convert_level(fusion, *level);
}

// Returns whether `use` is still an edge after the fusion.
static bool is_remaining_use(const Input *use) {
    const Candidate *user = candidates_get(use->user);
    if (!user->group) return user->is_live || !user->computes_sizes;
    return user->roles[input_get_index(use)] != OPERAND_DERIVED &&
           user->group != candidates_get(use->value->node)->group;
}

static void find_remaining_uses(Nodes sorted) {
    for (size_t i = sorted.count; i--;) {
        Node *node = sorted.items[i];
        Candidate *candidate = candidates_get(node);
        for (Value *value = node->outputs; value && value < node->outputs + node->output_count; value++) {
            bool is_used = false;
            EACH_USE (use, value) is_used |= is_remaining_use(use);
            candidate->is_live |= is_used;
            if (is_used && candidate->group) converter_add_output((KernelConverter *)candidate->group, value);
        }
    }
}

static Value *add_transpose(Value *output, Node *anchor, int rank) {
    Arena *arena = anchor->scope->graph->arena;
    int64_t perm[MAX_RANK];
    for (int i = 0; i < rank; i++) perm[i] = converter_swap_last_axes(i, rank);
    const Attrs *attrs = attrs_set(arena, nullptr, attr_from_ints(arena, "perm", perm, (size_t)rank));
    return node_add(anchor, OP_Transpose, attrs, &output, 1, 1)->outputs;
}

static void redirect_results(const CpuFusion *fusion, const Group *group) {
    Analysis *analysis = fusion->rewriter->analysis;
    EACH (result, group->converter->results) {
        Value *old = result->value;
        Value *replacement =
            &group->kernel->outputs[attrs_get_int(result->output->emitted->node->attrs, "index", 0)];
        if (result->is_transposed)
            replacement = add_transpose(replacement, old->node, abstract_value_get(old)->rank);
        value_replace_uses(old, replacement);
        if (!result->is_transposed && result->output->result != old) continue;
        ValueInfo info = old->info;
        info.type = abstract_value_to_type(analysis, abstract_value_get(old), info.type);
        value_set_name(replacement, old->name);
        value_set_info(replacement, info);
        replacement->pass_data = old->pass_data;
    }
}

// Also erases the constants and other producers that only the removed nodes used.
static void remove_replaced_nodes(Rewriter *rewriter, Nodes sorted) {
    Nodes producers = {};
    for (size_t i = sorted.count; i--;) {
        cancellation_check();
        Node *node = sorted.items[i];
        const Candidate *candidate = candidates_get(node);
        if (!candidate->group && (!candidate->computes_sizes || candidate->is_live)) continue;
        for (uint32_t j = 0; j < node->operand_count; j++)
            if (node_get_operand(node, j)) PUSH(rewriter->arena, producers, node_get_operand(node, j)->node);
        node_remove(node);
    }
    EACH (producer, producers)
        if ((*producer)->scope) rewriter_erase_if_dead(rewriter, *producer);
}

static void fuse_scope(CpuFusion *fusion, Scope *scope) {
    Rewriter *rewriter = fusion->rewriter;
    Nodes sorted = scope_get_sorted_nodes(scope, rewriter->arena);
    fusion->candidates = candidates_new(rewriter, scope);
    fusion->candidates.first_created_id = fusion->first_created_id;
    fusion->groups.count = 0;
    EACH (node, sorted) candidates_classify_node(&fusion->candidates, *node);
    EACH (node, sorted) candidates_explain_node(&fusion->candidates, *node);
    convert_components(fusion, groups_find_components(sorted, rewriter->arena));
    if (!fusion->groups.count) return;
    find_remaining_uses(sorted);
    EACH (group, fusion->groups) {
        cancellation_check();
        if (!group->converter->draft.outputs.count) continue;
        group->kernel = draft_emit_kernel(&group->converter->draft, group->nodes, fusion->fuser.axis_names);
        fusion->kernel_count++;
        fusion->fused_node_count += (int64_t)group->nodes.count;
    }
    EACH (group, fusion->groups)
        if (group->kernel) redirect_results(fusion, group);
    remove_replaced_nodes(rewriter, sorted);
}

// Lists `scope` and the bodies in which a kernel may be created, each after its own bodies.
static void append_scopes(Scope *scope, int depth, Scopes *scopes, Arena *arena) {
    Nodes members = scope_get_nodes(scope);
    EACH (node, members)
        if (!node_is_fused(*node) && !attrs_find((*node)->annotations, ANNOTATION_PINNED))
            for (Scope *body = (*node)->bodies; body; body = body->next_body)
                append_scopes(body, depth + 1, scopes, arena);
    if (depth < MAX_SCOPE_NESTING) PUSH(arena, *scopes, scope);
}

static Scopes analyse_graph(Rewriter *rewriter, Arena *arena) {
    Scopes scopes = {};
    arena_clear(arena);
    rewriter->analysis = pass_begin_analysis(rewriter->run, arena);
    analysis_infer_scope(rewriter->analysis, rewriter->graph->root);
    append_scopes(rewriter->graph->root, 0, &scopes, arena);
    return scopes;
}

void fuse_cpu_run(PassRun *run) {
    Rewriter state = rewriter_new(run), *rewriter = &state;
    // Kernels declare the types of their outputs, which makes a runtime's inference more precise.
    failing_nodes_protect(rewriter, false);
    Arena *analysis_arena = arena_new_child(run->arena);
    uint32_t first_created_id = (uint32_t)run->graph->nodes.count;
    Scopes scopes = analyse_graph(rewriter, analysis_arena);
    EACH (scope, scopes)
        if (!(*scope)->is_removed) prepare_rewrite_scope(rewriter, *scope);
    scopes = analyse_graph(rewriter, analysis_arena);
    CpuFusion fusion = {.rewriter = rewriter,
                        .first_created_id = first_created_id,
                        .fuser = fuser_new(rewriter->analysis, run->arena)};
    edit_log_set_rule(run->graph, "fuse", false);
    EACH (scope, scopes)
        if (!(*scope)->is_removed) fuse_scope(&fusion, *scope);
    pass_set_stat(run, "fused_graphs", 0);
    pass_set_stat(run, "kernels", fusion.kernel_count);
    pass_set_stat(run, "fused_nodes", fusion.fused_node_count);
}
