// fuse: turns each elementwise, Expand or Concat operator that is adjacent to another into a kernel, and each
// connected component of them into a fused graph.
//
// The components lie within the groups that partition would form, so there is no cycle between them. A
// function's shapes differ between calls, so a call that contains fusible nodes is inlined first. The cost is
// linear.
#include "ir/order.h"
#include "ir/schema/schema.h"
#include "ops/op_table.h"
#include "rewrite/grouping.h"
#include "rewrite/inline.h"
#include "rewrite/outline.h"
#include "transforms/fuse/cpu/fuse_cpu.h"
#include "transforms/fuse/graphengine.h"
#include "transforms/fuse/kernels.h"

// A broadcast of symbolic sizes is exported with Where.
constexpr int MIN_WHERE_OPSET = 9;

typedef struct {
    PassRun *run;                            // receives remarks and statistics
    Rewriter rewriter;                       // inlines calls, and identifies protected nodes
    Fuser fuser;                             // builds the fused graphs
    int64_t fused_graph_count, kernel_count; // created so far
} Fusion;

static bool is_fusion_candidate(const Node *node) {
    MATCH(node->output_count == 1 && node->outputs->name->size && !node->bodies);
    MATCH(node->operand_count <= schema_get_widest_limits(node_get_opcode(node)).max_inputs);
    if (node_get_opcode(node) == OP_Expand)
        return op_get_info(node)->infer && scope_get_opset(node->scope, "") >= MIN_WHERE_OPSET;
    return loops_supports_operator(node_get_opcode(node)) &&
           (op_has_trait(node, TRAIT_ELEMENTWISE) || node_get_opcode(node) == OP_Concat) &&
           op_get_info(node)->infer;
}

static bool has_candidate_producer(const Node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) && is_fusion_candidate(node_get_operand(node, i)->node)) return true;
    return false;
}

static bool has_candidate_neighbour(const Node *node) {
    EACH_USE (use, node->outputs)
        if (is_fusion_candidate(use->user)) return true;
    return has_candidate_producer(node);
}

// Returns whether `function` or a callee has two adjacent candidates. `cache` has an entry for each visited
// function, whose value is the function itself if the result is true.
static bool has_fusible_pair(Scope *function, HashMap *cache, int depth) {
    HashMapEntry *entry = hash_map_get_or_add(cache, HASH_KEY(function));
    if (entry->value || depth > MAX_SCOPE_NESTING) return entry->value == function;
    entry->value = entry;
    cancellation_check();
    Scopes tree = scope_list_subtree(function, cache->arena);
    EACH (scope, tree)
        EACH (node, (*scope)->members)
            if (node_get_callee(*node)
                    ? has_fusible_pair(node_get_callee(*node), cache, depth + 1)
                    : !scope_is_fused(*scope) && is_fusion_candidate(*node) && has_candidate_producer(*node))
                entry->value = function;
    return entry->value == function;
}

static bool callee_has_fusible_pair(const Node *call, void *cache) {
    return has_fusible_pair(node_get_callee(call), cache, 0);
}

// Returns whether `node` can be fused, and emits a remark for a candidate that cannot.
static bool check_eligibility(Fusion *fusion, Node *node, int depth) {
    Error failure;
    MATCH(is_fusion_candidate(node) && has_candidate_neighbour(node));
    if (rewriter_is_protected(&fusion->rewriter, node))
        error_set(&failure, ERROR_UNPROCESSABLE,
                  "the node is not fused: parameter \"keep\" selects it, or it has the mark \"pinned\"");
    else if (depth + 2 > MAX_SCOPE_NESTING)
        error_set(&failure, ERROR_UNPROCESSABLE, "a kernel for the node would exceed the nesting limit of %d",
                  MAX_SCOPE_NESTING);
    else if (fuser_check_node(&fusion->fuser, node, &failure))
        return true;
    pass_emit_remark(fusion->run, node, "%s", failure.message);
    return false;
}

// Union-find over the positions in `level`. `group` is the parent link, and the root is a component's first
// node.
static uint32_t find_component_root(Nodes level, uint32_t position) {
    for (GroupMember *member; (member = grouping_get_member(level.items[position]))->group != position;
         position = member->group)
        member->group = grouping_get_member(level.items[member->group])->group;
    return position;
}

// Control edges also connect nodes; otherwise they could form a cycle between two components.
static void append_components(Nodes level, NodeGroups *components, Arena *arena) {
    for (uint32_t position = 0; position < level.count; position++) {
        cancellation_check();
        const Node *node = level.items[position];
        grouping_get_member(node)->position = grouping_get_member(node)->group = position;
        for (uint32_t i = 0; i < node->input_count; i++) {
            const GroupMember *producer =
                node->inputs[i].value ? grouping_get_member(node->inputs[i].value->node) : nullptr;
            if (!producer || !producer->is_eligible || producer->level != grouping_get_member(node)->level)
                continue;
            uint32_t a = find_component_root(level, producer->position),
                     b = find_component_root(level, position);
            grouping_get_member(level.items[MAX(a, b)])->group = MIN(a, b);
        }
    }
    Nodes *by_root = NEW_ARRAY(arena, Nodes, level.count);
    for (uint32_t position = 0; position < level.count; position++) {
        Nodes *component = &by_root[find_component_root(level, position)];
        PUSH(arena, *component, level.items[position]);
    }
    for (size_t position = 0; position < level.count; position++)
        if (by_root[position].count) PUSH(arena, *components, by_root[position]);
}

static bool has_eligible_neighbour(const Node *node) {
    EACH_USE (use, node->outputs)
        if (grouping_get_member(use->user)->is_eligible) return true;
    for (uint32_t i = 0; i < node->operand_count; i++)
        if (node_get_operand(node, i) && grouping_get_member(node_get_operand(node, i)->node)->is_eligible)
            return true;
    return false;
}

static NodeGroups find_components(Fusion *fusion, Nodes sorted, int depth) {
    Arena *arena = fusion->run->arena;
    GroupMember *members = NEW_ARRAY(arena, GroupMember, sorted.count);
    for (size_t i = 0; i < sorted.count; i++) {
        cancellation_check();
        sorted.items[i]->pass_data = &members[i];
        members[i].is_eligible = check_eligibility(fusion, sorted.items[i], depth);
    }
    NodeGroups levels = grouping_group_eligible_nodes(sorted, arena), components = {};
    EACH (level, levels) append_components(*level, &components, arena);
    EACH (component, components)
        if (component->count == 1 && has_eligible_neighbour(component->items[0]))
            pass_emit_remark(
                fusion->run, component->items[0],
                "the node is not fused: an unfused operator must run between it and each fusible neighbour");
    return components;
}

static void fuse_scope(Fusion *fusion, Scope *scope, int depth) {
    Nodes sorted = scope_get_sorted_nodes(scope, fusion->run->arena);
    NodeGroups components = find_components(fusion, sorted, depth);
    EACH (component, components) {
        cancellation_check();
        Error failure;
        if (component->count == 1) continue;
        if (fuser_fuse_group(&fusion->fuser, *component, &failure)) {
            fusion->fused_graph_count++;
            fusion->kernel_count += (int64_t)component->count;
        } else {
            pass_emit_remark(fusion->run, component->items[0],
                             "the group of %zu nodes that starts here is not fused: %s", component->count,
                             failure.message);
        }
    }
    EACH (node, sorted)
        if (!node_is_fused(*node) && !attrs_find((*node)->annotations, ANNOTATION_PINNED))
            for (Scope *body = (*node)->bodies; body; body = body->next_body)
                fuse_scope(fusion, body, depth + 1);
}

static bool run_fuse(PassRun *run) {
    Fusion fusion = {.run = run, .rewriter = rewriter_new(run)};
    HashMap cache = hash_map_new(run->arena);
    int64_t inlined_count;
    bool has_target = json_object_get(run->params, "target");
    edit_log_set_rule(run->graph, "inline", false);
    TRY(inline_functions(&fusion.rewriter, has_target ? nullptr : callee_has_fusible_pair, &cache,
                         &inlined_count));
    pass_set_stat(run, "calls_inlined", inlined_count);
    TRY(fuse_convert_graphengine_nodes(&fusion.rewriter));
    if (has_target) {
        fuse_cpu_run(run);
        return true;
    }
    edit_log_set_rule(run->graph, "fuse", false);
    fusion.fuser = fuser_new(pass_begin_analysis(run, run->arena), run->arena);
    analysis_infer_scope(fusion.fuser.analysis, run->graph->root);
    fuse_scope(&fusion, run->graph->root, 0);
    pass_set_stat(run, "fused_graphs", fusion.fused_graph_count);
    pass_set_stat(run, "kernels", fusion.kernel_count);
    return true;
}

const Pass fuse_pass = {
    .name = "fuse",
    .summary = "Converts connected elementwise, Expand and Concat operators to kernels in fused graphs.",
    .params =
        (const Param[]){KEEP_PARAM,
                        {.name = "target",
                         .kind = PARAM_STRING,
                         .summary = "With cpu, makes the kernels that are faster than ONNX Runtime's "
                                    "operators when compiled. They also hold reductions and data movement.",
                         .choices = STRINGS("cpu")},
                        {}},
    .run = run_fuse,
    .is_exact = true,
    .analyses = ANALYSIS_SHAPES};
