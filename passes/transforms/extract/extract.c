// extract: reduces a graph to the subgraph between named tensors, or to the neighbourhood of selected nodes.
//
// It traverses backwards from the outputs, through enclosing scopes, and stops at the inputs. The visited
// nodes move to the root, with their constants and functions; the others are removed. The cost is linear.
// Partitions are inlined first, so that a cut can be inside one, as is each kernel that contains a cut.
#include "ir/loops/loops.h"
#include "ir/order.h"
#include "ir/verify.h"
#include "manager/selection.h"
#include "rewrite/constant_copies.h"
#include "rewrite/dead_code.h"
#include "rewrite/inline.h"
#include "transforms/extract/extract_names.h"
#include "transforms/extract/implied_dtype.h"

typedef struct {
    PassRun *run;              // the parameters and error
    Analysis *analysis;        // of the graph after inlining
    bool *is_kept;             // by node id
    bool *is_in_neighbourhood; // by node id; nullptr without parameter "around"
    size_t id_count;           // the length of both arrays
    HashMap cuts;              // from a tensor to the input that replaces it
    Values inputs, outputs;    // the tensors that become the graph's inputs and outputs
    Nodes kept;                // the required nodes; also the worklist of the traversal
} Extraction;

static void add_input_cut(Extraction *extraction, Value *value) {
    HashMapEntry *entry = hash_map_get_or_add(&extraction->cuts, HASH_KEY(value));
    if (!entry->value) PUSH(extraction->run->arena, extraction->inputs, value);
    entry->value = value;
}

static void require_value(Extraction *extraction, Value *value) {
    Node *node = (value = value_get_origin(value))->node;
    if (hash_map_get(&extraction->cuts, HASH_KEY(value)) || extraction->is_kept[node->id]) return;
    if (node_get_opcode(node) == OP_Data || (extraction->is_in_neighbourhood && node_is_operation(node) &&
                                             !extraction->is_in_neighbourhood[node->id])) {
        add_input_cut(extraction, value);
        return;
    }
    extraction->is_kept[node->id] = true;
    PUSH(extraction->run->arena, extraction->kept, node);
}

static bool collect_required_nodes(Extraction *extraction) {
    EACH (output, extraction->outputs) require_value(extraction, *output);
    for (size_t next = 0; next < extraction->kept.count; next++) {
        cancellation_check();
        const Node *node = extraction->kept.items[next];
        for (uint32_t i = 0; i < node->input_count; i++)
            if (node->inputs[i].value && !input_is_control(&node->inputs[i]))
                require_value(extraction, node->inputs[i].value);
    }
    EACH (node, extraction->kept)
        for (const Node *owner = (*node)->scope->owner; owner; owner = owner->scope->owner)
            if (extraction->is_kept[owner->id])
                return fail(extraction->run->error, ERROR_UNPROCESSABLE,
                            "node \"%.200s\" is in a body of node \"%.200s\", which the outputs also require",
                            node_get_label(*node), node_get_label(owner));
    return true;
}

static void add_neighbour(Extraction *extraction, Nodes *neighbours, Node *node) {
    if (!node->scope || !node_is_operation(node) || extraction->is_in_neighbourhood[node->id]) return;
    extraction->is_in_neighbourhood[node->id] = true;
    PUSH(extraction->run->arena, *neighbours, node);
}

static Nodes collect_neighbourhood(Extraction *extraction, Nodes seeds) {
    Nodes neighbours = {};
    EACH (seed, seeds) add_neighbour(extraction, &neighbours, *seed);
    size_t expanded_count = 0;
    for (int64_t step = pass_get_integer(extraction->run, "steps");
         step > 0 && expanded_count < neighbours.count; step--) {
        for (size_t end = neighbours.count; expanded_count < end; expanded_count++) {
            cancellation_check();
            const Node *node = neighbours.items[expanded_count];
            for (uint32_t i = 0; i < node->input_count; i++)
                if (node->inputs[i].value)
                    add_neighbour(extraction, &neighbours, node->inputs[i].value->node);
            for (uint32_t i = 0; i < node->output_count; i++)
                EACH_USE (use, &node->outputs[i]) add_neighbour(extraction, &neighbours, use->user);
        }
    }
    return neighbours;
}

// The outputs are the tensors with a user outside the neighbourhood, and the named outputs of unused nodes.
static bool select_neighbourhood(Extraction *extraction, Nodes seeds) {
    PassRun *run = extraction->run;
    extraction->is_in_neighbourhood = NEW_ARRAY(run->arena, bool, extraction->id_count);
    if (!collect_neighbourhood(extraction, seeds).count)
        return fail(run->error, ERROR_UNPROCESSABLE, "parameter \"around\" selects no operation node");
    EACH (node, run->graph->nodes) {
        cancellation_check();
        if (!*node || !extraction->is_in_neighbourhood[(*node)->id]) continue;
        if (scope_get_top_level((*node)->scope) != run->graph->root)
            return fail(run->error, ERROR_UNPROCESSABLE, "node \"%.200s\" is in a function; run inline first",
                        node_get_label(*node));
        bool has_uses = false;
        for (uint32_t i = 0; i < (*node)->output_count; i++) has_uses |= (*node)->outputs[i].use_count > 0;
        for (uint32_t i = 0; i < (*node)->output_count; i++) {
            Value *value = &(*node)->outputs[i];
            bool is_output = !has_uses && value->name->size;
            EACH_USE (use, value) is_output |= !extraction->is_in_neighbourhood[use->user->id];
            if (is_output) PUSH(run->arena, extraction->outputs, value);
        }
    }
    return true;
}

static bool select_named_tensors(Extraction *extraction) {
    PassRun *run = extraction->run;
    Values inputs = {};
    TRY(extract_resolve_names(run, &inputs, &extraction->outputs));
    EACH (input, inputs) add_input_cut(extraction, *input);
    const Node *output = run->graph->root->output;
    for (uint32_t i = 0; i < output->operand_count && !json_get_field(run->params, "outputs"); i++)
        PUSH(run->arena, extraction->outputs, node_get_operand(output, i));
    return extraction->outputs.count || fail(run->error, ERROR_INVALID, "parameter \"outputs\" is empty");
}

// An output of a graph or a body may be declared on its port alone.
static const Type *get_declared_type(const Value *value) {
    const Input *first = nullptr;
    for (const Input *use = value->info.type ? nullptr : value->uses; use; use = use->next_use)
        if (node_get_opcode(use->user) == OP_NetOutput && use->info && use->info->type &&
            (!first || use < first))
            first = use;
    return first ? first->info->type : value->info.type;
}

static bool make_interface_info(Extraction *extraction, Value *value, ValueInfo *info) {
    AbstractValue abstract_value = *abstract_value_get(value);
    if (!get_declared_type(value) && !abstract_value.dtype &&
        (abstract_value.kind == TYPE_TENSOR || abstract_value.kind == TYPE_OTHER)) {
        abstract_value.kind = TYPE_TENSOR;
        abstract_value.dtype = extract_find_implied_dtype(value, extraction->run->arena);
    }
    *info = (ValueInfo){
        .type = abstract_value_to_type(extraction->analysis, &abstract_value, get_declared_type(value)),
        .attrs = value->info.attrs,
        .passthrough_fields = value->info.passthrough_fields};
    return info->type ||
           fail(extraction->run->error, ERROR_UNPROCESSABLE,
                "the type of tensor \"%.200s\" is not known, but a graph input or output needs a type",
                value->name->string);
}

static bool create_inputs(Extraction *extraction) {
    Graph *graph = extraction->run->graph;
    EACH (entry, extraction->inputs) {
        cancellation_check();
        Value *value = *entry;
        Node *input = value->node;
        int64_t index = entry - extraction->inputs.items;
        ValueInfo info;
        if (node_get_opcode(input) == OP_Data && input->scope == graph->root) {
            node_set_attr(input, attr_from_int(graph->arena, "index", index));
            extraction->is_kept[input->id] = true;
            continue;
        }
        TRY(make_interface_info(extraction, value, &info));
        input = scope_add_input(graph->root, value->name, (size_t)index);
        value_set_info(input->outputs, info);
        edit_log_add_origin(input, value->node);
        hash_map_get_or_add(&extraction->cuts, HASH_KEY(value))->value = input->outputs;
    }
    return true;
}

static Value *get_replacement(const Extraction *extraction, Value *value) {
    value = value_get_origin(value);
    Value *input = hash_map_get(&extraction->cuts, HASH_KEY(value));
    return input ? input : value;
}

static bool is_node_kept(const Extraction *extraction, const Node *node) {
    return node->id >= extraction->id_count || extraction->is_kept[node->id];
}

static void reconnect_inputs(const Extraction *extraction, Node *node) {
    cancellation_check();
    for (uint32_t i = node->input_count; i--;) {
        Input *input = &node->inputs[i];
        if (input_is_control(input) && !is_node_kept(extraction, input->value->node))
            input_remove(input);
        else if (input->value && !input_is_control(input))
            input_set_value(input, get_replacement(extraction, input->value));
    }
}

static bool create_outputs(Extraction *extraction) {
    Graph *graph = extraction->run->graph;
    Node *output = graph->root->output;
    HashMap seen = hash_map_new(extraction->run->arena);
    // The old ports may hold the only declarations, so they are read first.
    EACH (value, extraction->outputs) {
        cancellation_check();
        HashMapEntry *entry = hash_map_get_or_add(&seen, HASH_KEY(*value));
        if (entry->value) continue;
        entry->value = NEW(graph->arena, ValueInfo);
        TRY(make_interface_info(extraction, *value, entry->value));
    }
    node_set_operands(output, nullptr, 0);
    reconnect_inputs(extraction, output);
    EACH (value, extraction->outputs) {
        HashMapEntry *entry = hash_map_get_or_add(&seen, HASH_KEY(*value));
        const ValueInfo *info = entry->value;
        if (!info) continue;
        entry->value = nullptr;
        node_set_operand(output, output->operand_count, get_replacement(extraction, *value));
        input_set_info(&output->inputs[output->operand_count - 1], info);
    }
    return true;
}

// Returns the nodes that parameter "around" selects, and the members of each selected partition.
static Nodes inline_partitions(PassRun *run) {
    Rewriter rewriter = rewriter_new(run);
    Nodes selected = pass_get_nodes(run, "around");
    for (size_t i = 0; i < selected.count; i++)
        if (node_get_opcode(selected.items[i]) == OP_PartitionedCall)
            scope_append_nodes(run->arena, &selected, selected.items[i]->bodies);
    Scopes scopes = scope_list_subtree(run->graph->root, run->arena);
    EACH (scope, scopes)
        if ((*scope)->owner && node_get_opcode((*scope)->owner) == OP_PartitionedCall)
            inline_body(&rewriter, *scope);
    constant_copies_merge(&rewriter);
    return selected;
}

static bool inline_cut_kernels(PassRun *run, Nodes seeds) {
    Rewriter rewriter = rewriter_new(run);
    LoopContext *loops = loops_new_context(run->arena);
    Values cuts = {};
    TRY(extract_resolve_names(run, &cuts, &cuts));
    EACH (cut, cuts) PUSH(run->arena, seeds, (*cut)->node);
    EACH (node, seeds)
        TRY(!(*node)->scope || !scope_is_fused((*node)->scope) ||
            inline_decomposed_kernel(&rewriter, loops, loops_get_outermost_fused_node(*node)));
    return true;
}

static bool remove_unselected_nodes(const Extraction *extraction) {
    Scope *root = extraction->run->graph->root;
    Nodes members = scope_get_nodes(root);
    EACH (node, members) {
        cancellation_check();
        if (is_node_kept(extraction, *node) || *node == root->output) continue;
        if (attrs_find((*node)->annotations, ANNOTATION_PINNED)) {
            error_set(
                extraction->run->error, ERROR_UNPROCESSABLE,
                "the node cannot be removed, since the file's training or quantisation records refer to it");
            return fail_at_node(*node, extraction->run->error);
        }
        node_remove(*node);
    }
    return true;
}

static bool run_extract(PassRun *run) {
    Graph *graph = run->graph;
    bool is_around = json_get_field(run->params, "around"),
         is_between = json_get_field(run->params, "inputs") || json_get_field(run->params, "outputs");
    if (is_around == is_between)
        return fail(run->error, ERROR_INVALID,
                    "give either parameter \"around\", or parameters \"inputs\" and \"outputs\"");
    edit_log_set_rule(graph, "extract", false);
    Nodes seeds = inline_partitions(run);
    TRY(inline_cut_kernels(run, seeds));
    Extraction extraction = {.run = run,
                             .analysis = pass_begin_analysis(run, run->arena),
                             .is_kept = NEW_ARRAY(run->arena, bool, graph->nodes.count),
                             .id_count = graph->nodes.count,
                             .cuts = hash_map_new(run->arena)};
    analysis_infer_scope(extraction.analysis, graph->root);
    TRY(is_around ? select_neighbourhood(&extraction, seeds) : select_named_tensors(&extraction));
    TRY(collect_required_nodes(&extraction) && create_inputs(&extraction) && create_outputs(&extraction));
    EACH (node, extraction.kept) reconnect_inputs(&extraction, *node);
    EACH (node, extraction.kept)
        if ((*node)->scope != graph->root) splice_hoist_node(*node, graph->root, (*node)->order);
    TRY(remove_unselected_nodes(&extraction));
    dce_remove_uncalled_functions(graph, run->arena);
    pass_set_stat(run, "inputs", (int64_t)extraction.inputs.count);
    pass_set_stat(run, "outputs", graph->root->output->operand_count);
    return true;
}

const Pass extract_pass = {
    .name = "extract",
    .summary = "Keeps only the subgraph between named tensors, or around selected nodes.",
    .params =
        (const Param[]){
            {.name = "inputs",
             .kind = PARAM_LIST,
             .summary = "Tensors that become inputs. Other dependencies of the outputs are kept."},
            {.name = "outputs",
             .kind = PARAM_LIST,
             .summary = "Tensors that become the outputs; by default the graph's."},
            {.name = "body",
             .kind = PARAM_STRING,
             .summary = "For names that several bodies use: the body, as NODE:ATTRIBUTE."},
            {.name = "around",
             .kind = PARAM_NODES,
             .summary = "Nodes to keep with their neighbours, instead of `inputs` and `outputs`."},
            {.name = "steps",
             .kind = PARAM_INTEGER,
             .summary = "The maximum distance of a neighbour from `around`, in edges.",
             .default_value = "1",
             .max = MAX_NODES},
            {}},
    .run = run_extract,
    .analyses = ANALYSIS_SHAPES};
