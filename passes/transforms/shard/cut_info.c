// The sharding rule of an unknown operator, given by the `cut_info` attributes of its ports, and the search
// for the gradients that such operators produce.
#include "ir/verify.h"
#include "transforms/shard/sharder.h"

#include <ctype.h>

// An input or output of a node. Port indices count the operands first, then the outputs.
typedef struct {
    Value *tensor;         // nullptr if it is omitted
    const ValueInfo *info; // of the port; may be nullptr
    const Attr *cut_info;  // nullptr if absent
} Port;

static size_t count_ports(const Node *node) {
    return (size_t)node->operand_count + node->output_count;
}

static Port get_port(const Node *node, size_t index) {
    bool is_input = index < node->operand_count;
    Value *tensor = is_input ? node->inputs[index].value : &node->outputs[index - node->operand_count];
    if (!tensor || !tensor->name->size) return (Port){};
    const ValueInfo *info = is_input ? node->inputs[index].info : &tensor->info;
    return (Port){
        .tensor = tensor, .info = info, .cut_info = info ? attrs_find(info->attrs, "cut_info") : nullptr};
}

bool cut_info_is_present(const Node *node) {
    MATCH(node_get_opcode(node) == OP_Unknown && !node->bodies && node->output_count);
    for (size_t i = 0; i < count_ports(node); i++)
        MATCH(!get_port(node, i).tensor || get_port(node, i).cut_info);
    return true;
}

// Returns element `index` of `attr`, or -1 if that is not a number. Some JSON writers print 1 as 1.0.
static double get_number(const Attr *attr, size_t index) {
    if (!attr || index >= attr->count) return -1;
    return attr->kind == ATTR_INT     ? (double)attr->ints[index]
           : attr->kind == ATTR_FLOAT ? attr->floats[index]
                                      : -1;
}

static bool is_shardable_axis(Port port, int axis) {
    double entry = get_number(port.cut_info, (size_t)axis);
    return entry == 1 || entry == 3;
}

// Counts the shardable axes before `end_axis`.
static int count_shardable_axes(Port port, int end_axis) {
    int count = 0;
    for (int axis = 0; axis < end_axis; axis++) count += is_shardable_axis(port, axis);
    return count;
}

static bool check_port_cut_info(Port port, Error *error) {
    const Attr *list = port.cut_info;
    int rank = abstract_value_get(port.tensor)->rank;
    if (!list->is_list || (list->count && list->kind != ATTR_INT && list->kind != ATTR_FLOAT) ||
        list->count > MAX_RANK || list->reference)
        return fail(error, ERROR_INVALID, "the attribute must be a list with an integer for each axis");
    for (size_t i = 0; i < list->count; i++) {
        double entry = get_number(list, i);
        if (entry != 0 && entry != 2 && !is_shardable_axis(port, (int)i))
            return fail(error, ERROR_INVALID, "entry %zu is %g, but must be 0, 1, 2 or 3", i, entry);
    }
    return rank < 0 || (size_t)rank == list->count ||
           fail(error, ERROR_INVALID, "the list has %zu entries, but the tensor has %d axes", list->count,
                rank);
}

static bool check_node_cut_info(const Node *node, Error *error) {
    for (size_t i = 0; i < count_ports(node); i++) {
        bool is_input = i < node->operand_count;
        TRY(!get_port(node, i).cut_info || check_port_cut_info(get_port(node, i), error) ||
            fail_with_context(error, "cut_info of %s %zu", is_input ? "input" : "output",
                              is_input ? i : i - node->operand_count));
    }
    return true;
}

// The analysis takes an unknown operator's outputs from their declared types, so an output without a shape
// temporarily gets the rank of its cut_info.
static void analyse_with_cut_info_ranks(Sharder *sharder, Nodes unknown_nodes) {
    static const Dim unknown_dims[MAX_RANK];
    typedef struct {
        Value *tensor;
        const Type *type;
    } SavedType;
    VEC(SavedType) saved_types = {};
    EACH (node, unknown_nodes) {
        cancellation_check();
        for (size_t i = (*node)->operand_count; i < count_ports(*node); i++) {
            Port port = get_port(*node, i);
            const Type *declared = port.cut_info ? port.info->type : nullptr;
            if (!port.cut_info || (declared && (declared->rank >= 0 || declared->kind != TYPE_TENSOR)))
                continue;
            Type ranked = {.kind = TYPE_TENSOR,
                           .dtype = declared ? declared->dtype : DT_UNDEFINED,
                           .rank = (int)MIN(port.cut_info->count, MAX_RANK),
                           .dims = unknown_dims};
            PUSH(sharder->run->arena, saved_types, (SavedType){.tensor = port.tensor, .type = declared});
            value_set_type(port.tensor, CLONE(sharder->graph->arena, &ranked, 1));
        }
    }
    analysis_infer_scope(sharder->analysis, sharder->graph->root);
    EACH (saved, saved_types) value_set_type(saved->tensor, saved->type);
}

bool shard_is_optimiser(const Node *node) {
    static const char *const prefixes[] = {"Resource", "Sparse", "Apply"};
    static const char *const methods[] = {"Momentum", "KerasMomentum",
                                          "Adam",     "AdaMax",
                                          "Adagrad",  "Adadelta",
                                          "RMSProp",  "CenteredRMSProp",
                                          "Ftrl",     "GradientDescent",
                                          "Proximal", "SGD",
                                          "Lamb",     "Lars"};
    const char *name = node->op->name;
    MATCH(node_get_opcode(node) == OP_Unknown);
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (bytes_start_with(bytes_from_string(name), prefixes[i])) name += strlen(prefixes[i]);
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (bytes_start_with(bytes_from_string(name), methods[i]) &&
            !islower((unsigned char)name[strlen(methods[i])]))
            return true;
    return false;
}

// Returns whether the producer of `tensor` has a shardable input, while `tensor` has no shardable axis.
static bool is_batch_reduction(const Value *tensor) {
    const Node *node = tensor->node;
    MATCH(cut_info_is_present(node) &&
          !count_shardable_axes(get_port(node, node->operand_count + (size_t)tensor->port), MAX_RANK));
    for (size_t i = 0; i < node->operand_count; i++)
        if (count_shardable_axes(get_port(node, i), MAX_RANK)) return true;
    return false;
}

static bool has_gradient_attr(const Attrs *attrs) {
    return get_number(attrs_find(attrs, "gradient"), 0) > 0;
}

static Values collect_gradient_roots(Sharder *sharder) {
    Values roots = {};
    EACH (entry, sharder->graph->nodes) {
        cancellation_check();
        Node *node = *entry;
        if (!node) continue;
        bool is_optimiser = shard_is_optimiser(node), is_annotated = has_gradient_attr(node->annotations);
        for (uint32_t i = 0; i < node->operand_count && is_optimiser; i++)
            if (node_get_operand(node, i)) PUSH(sharder->run->arena, roots, node_get_operand(node, i));
        for (uint32_t i = 0; i < node->output_count; i++)
            if (is_annotated || has_gradient_attr(node->outputs[i].info.attrs))
                PUSH(sharder->run->arena, roots, &node->outputs[i]);
    }
    return roots;
}

// Searches backwards from the tensors marked as gradients, and from optimiser operands, for batch reductions.
static void find_gradients(Sharder *sharder) {
    Values pending = collect_gradient_roots(sharder);
    uint32_t visit_id = graph_allocate_visit_id(sharder->graph);
    while (pending.count) {
        cancellation_check();
        Value *tensor = value_get_origin(POP(pending));
        Node *node = tensor->node;
        if (is_batch_reduction(tensor)) {
            hash_map_get_or_add(&sharder->gradients, HASH_KEY(tensor))->value = tensor;
        } else if (node->visit_id != visit_id &&
                   (cut_info_is_present(node) || shard_is_all_reduce(node) ||
                    op_has_trait(node, TRAIT_ELEMENTWISE | TRAIT_COPIES_FIRST_INPUT))) {
            node->visit_id = visit_id;
            for (uint32_t i = 0; i < node->operand_count; i++)
                if (node_get_operand(node, i)) PUSH(sharder->run->arena, pending, node_get_operand(node, i));
        }
    }
}

bool cut_info_analyse_graph(Sharder *sharder) {
    Nodes unknown_nodes = {};
    EACH (node, sharder->graph->nodes)
        if (*node && node_get_opcode(*node) == OP_Unknown) PUSH(sharder->run->arena, unknown_nodes, *node);
    analyse_with_cut_info_ranks(sharder, unknown_nodes);
    EACH (node, unknown_nodes)
        TRY(check_node_cut_info(*node, sharder->run->error) || fail_at_node(*node, sharder->run->error));
    if (unknown_nodes.count) find_gradients(sharder);
    return true;
}

static bool find_port_layout_axis(Port port, char letter, int *axis) {
    int rank = (int)port.cut_info->count;
    return shard_find_layout_axis(port.info, rank, letter, axis) ||
           shard_find_layout_axis(&port.tensor->info, rank, letter, axis);
}

// Returns the axis of `port` that corresponds to `source_axis` of `source`. Axes are matched by layout, then
// by ordinal among the shardable axes, then by axis index.
static int find_matching_axis(Port source, int source_axis, Port port) {
    for (const char *letter = "NH"; *letter; letter++) {
        int layout_axis, axis;
        if (find_port_layout_axis(source, *letter, &layout_axis) && layout_axis == source_axis &&
            find_port_layout_axis(port, *letter, &axis))
            return axis;
    }
    if (count_shardable_axes(port, MAX_RANK) != count_shardable_axes(source, MAX_RANK)) return source_axis;
    int axis = 0;
    while (count_shardable_axes(port, axis + 1) <= count_shardable_axes(source, source_axis)) axis++;
    return axis;
}

// cut_info has no way to describe halos, so sizes must not be known to differ.
static bool can_sizes_match(Port source, int source_axis, Port port, int axis) {
    const Expr *a = abstract_value_get_dim(abstract_value_get(source.tensor), source_axis),
               *b = abstract_value_get_dim(abstract_value_get(port.tensor), axis);
    if (sym_is_constant(a) && sym_is_constant(b)) return a == b;
    const Type *source_type = source.tensor->info.type, *port_type = port.tensor->info.type;
    if (!source_type || !port_type || source_axis >= source_type->rank || axis >= port_type->rank) return b;
    return !source_type->dims[source_axis].symbol || !port_type->dims[axis].symbol ||
           string_equal(source_type->dims[source_axis].symbol, port_type->dims[axis].symbol);
}

bool cut_info_propagate_sharding(const Sharder *sharder, ShardingQuery *query) {
    const Node *node = query->context->node;
    Port source = get_port(node, query->source_operand);
    int source_axis = query->spec.axis;
    MATCH(cut_info_is_present(node) && is_shardable_axis(source, source_axis));
    for (size_t i = 0; i < count_ports(node); i++) {
        Port port = get_port(node, i);
        bool is_input = i < node->operand_count;
        if (!port.tensor) continue;
        if (!count_shardable_axes(port, MAX_RANK)) {
            DType dtype = abstract_value_get(port.tensor)->dtype;
            // A gradient is known to be a mean only over the batch.
            MATCH(is_input ||
                  (!sharder->is_height_sharded && hash_map_get(&sharder->gradients, HASH_KEY(port.tensor)) &&
                   (dtype_is_float(dtype) || dtype_is_integer(dtype))));
            continue;
        }
        int axis = find_matching_axis(source, source_axis, port);
        bool is_broadcast =
            is_input && sym_equals_constant(abstract_value_get_dim(abstract_value_get(port.tensor), axis), 1);
        MATCH(is_shardable_axis(port, axis) &&
              (is_broadcast || can_sizes_match(source, source_axis, port, axis)));
        *(is_input ? &query->input_axes[i] : &query->output_axes[i - node->operand_count]) = axis;
    }
    query->reduction = REDUCTION_MEAN;
    return true;
}
