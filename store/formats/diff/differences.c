#include "formats/diff/differences.h"

#include "formats/text/text.h"

typedef struct {
    JsonEncoder encoder;
    Differences differences;
} DiffBuilder;

// Returns a copy of the encoder's output, and clears the output.
static const char *take_output(DiffBuilder *builder) {
    const char *string = arena_strdup(builder->encoder.scratch, buffer_get_string(builder->encoder.out));
    builder->encoder.out->size = 0;
    return string;
}

static const char *format_port_field(DiffBuilder *builder, const char *field, size_t port,
                                     const char *suffix) {
    buffer_printf(builder->encoder.out, "%s %zu%s", field, port, suffix);
    return take_output(builder);
}

static void add_difference(DiffBuilder *builder, const char *field, const char *before, const char *after) {
    PUSH(builder->encoder.scratch, builder->differences,
         (Difference){.field = field, .before = before, .after = after, .kind = DIFFERENCE_SEMANTIC});
}

static void compare_strings(DiffBuilder *builder, const char *field, const char *before, const char *after) {
    if (!string_equal(before, after)) add_difference(builder, field, before, after);
}

static void compare_names(DiffBuilder *builder, const char *field, const char *before, const char *after) {
    if (string_equal(before, after)) return;
    add_difference(builder, field, before, after);
    if (before && after) LAST(builder->differences).kind = DIFFERENCE_NAME;
}

static const Literal *get_single_tensor(const Attr *attr) {
    return attr->kind == ATTR_TENSOR && attr->count == 1 ? attr->tensors[0] : nullptr;
}

static void compare_tensors(DiffBuilder *builder, const Literal *before, const Literal *after) {
    if (!before || !after) return;
    Difference *last = &LAST(builder->differences);
    if (!literal_equal(before, after)) {
        last->distance = diff_measure_weight_distance(builder->encoder.weights, before, after);
    } else if (!string_equal(before->name, after->name) &&
               bytes_equal(before->passthrough_fields, after->passthrough_fields)) {
        const char *field = arena_printf(builder->encoder.scratch, "%s name", last->field);
        *last = (Difference){
            .field = field, .before = before->name, .after = after->name, .kind = DIFFERENCE_NAME};
    }
}

static const char *format_attr(DiffBuilder *builder, const Attr *attr) {
    if (!attr) return nullptr;
    if (attr->kind == ATTR_TYPE && attr->count == 1 && !attr->is_list)
        type_print(builder->encoder.out, attr->types[0]);
    else
        text_print_attr_value(&builder->encoder, attr);
    return take_output(builder);
}

static void compare_attrs(DiffBuilder *builder, const char *kind, const Attrs *before, const Attrs *after) {
    for (size_t i = 0, j = 0; i < attrs_count(before) || j < attrs_count(after);) {
        const Attr *old = i < attrs_count(before) ? &before->items[i] : nullptr,
                   *new = j < attrs_count(after) ? &after->items[j] : nullptr;
        int order = old && new ? strcmp(old->name, new->name) : old ? -1 : 1;
        i += order <= 0;
        j += order >= 0;
        if (order == 0 && attr_equal(old, new)) continue;
        const char *field =
            arena_printf(builder->encoder.scratch, "%s %s", kind, order <= 0 ? old->name : new->name);
        const char *old_string = format_attr(builder, order <= 0 ? old : nullptr);
        add_difference(builder, field, old_string, format_attr(builder, order >= 0 ? new : nullptr));
        if (order == 0) compare_tensors(builder, get_single_tensor(old), get_single_tensor(new));
    }
}

static const char *format_passthrough_fields(DiffBuilder *builder, Bytes passthrough_fields,
                                             PassthroughLayout layout) {
    if (!passthrough_fields.size) return nullptr;
    passthrough_write_json(builder->encoder.out, passthrough_fields, layout, builder->encoder.scratch);
    return take_output(builder);
}

static const char *format_type(DiffBuilder *builder, const ValueInfo *info) {
    if (!info->type && !info->passthrough_fields.size) return nullptr;
    type_print(builder->encoder.out, info->type);
    if (info->in_value_info) buffer_append_string(builder->encoder.out, " listed");
    passthrough_write_json(builder->encoder.out, info->passthrough_fields, VALUE_PASSTHROUGH,
                           builder->encoder.scratch);
    return take_output(builder);
}

static void compare_value_infos(DiffBuilder *builder, const char *direction, size_t port,
                                const ValueInfo *before, const ValueInfo *after) {
    if (value_info_equal(before, after)) return;
    ValueInfo old = before ? *before : (ValueInfo){}, new = after ? *after : (ValueInfo){};
    const Attrs *old_attrs = old.attrs, *new_attrs = new.attrs;
    old.attrs = new.attrs = nullptr;
    if (!value_info_equal(&old, &new)) {
        const char *field = format_port_field(builder, direction, port, " type"),
                   *old_string = format_type(builder, &old);
        add_difference(builder, field, old_string, format_type(builder, &new));
        if (!old_string) LAST(builder->differences).kind = DIFFERENCE_TYPE_ADDED;
    }
    compare_attrs(builder, format_port_field(builder, direction, port, ""), old_attrs, new_attrs);
}

// Adds the producer's id and port if the labels are equal, as when a replacement inherits a tensor's name.
static const char *format_producer(DiffBuilder *builder, const InputRecord *input, const InputRecord *other) {
    if (!string_equal(input->label, other->label)) return input->label;
    return arena_printf(builder->encoder.scratch, "%s (#%u:%d)", input->label, input->source, input->port);
}

static void compare_operands(DiffBuilder *builder, const NodeRecord *before, const NodeRecord *after) {
    static const InputRecord absent;
    for (uint32_t i = 0; i < MAX(before->operand_count, after->operand_count); i++) {
        const InputRecord *old = i < before->operand_count ? &before->inputs[i] : &absent;
        const InputRecord *new = i < after->operand_count ? &after->inputs[i] : &absent;
        if (old->source != new->source || old->port != new->port)
            add_difference(builder, format_port_field(builder, "input", i, ""),
                           format_producer(builder, old, new), format_producer(builder, new, old));
        compare_value_infos(builder, "input", i, old->info, new->info);
    }
}

static void add_missing_edges(DiffBuilder *builder, const NodeRecord *node, const NodeRecord *other,
                              bool is_removed) {
    for (uint32_t i = node->operand_count; i < node->input_count; i++) {
        const InputRecord *input = &node->inputs[i];
        if (record_has_edge(other, node, i)) continue;
        add_difference(builder, input->capture ? "capture" : "after", is_removed ? input->label : nullptr,
                       is_removed ? nullptr : input->label);
    }
}

static void compare_outputs(DiffBuilder *builder, const NodeRecord *before, const NodeRecord *after) {
    for (uint32_t i = 0; i < MAX(before->output_count, after->output_count); i++) {
        const char *old = i < before->output_count ? before->outputs[i].name->string : nullptr;
        const char *new = i < after->output_count ? after->outputs[i].name->string : nullptr;
        if (!string_equal(old, new))
            compare_names(builder, format_port_field(builder, "output", i, ""), old, new);
        if (old && new)
            compare_value_infos(builder, "output", i, &before->outputs[i].info, &after->outputs[i].info);
    }
}

static void compare_integers(DiffBuilder *builder, const char *field, int64_t before, int64_t after) {
    if (before == after) return;
    Arena *arena = builder->encoder.scratch;
    add_difference(builder, field, arena_printf(arena, "%lld", (long long)before),
                   arena_printf(arena, "%lld", (long long)after));
}

Differences diff_compare_nodes(Arena *arena, Weights *weights, const NodeRecord *before,
                               const NodeRecord *after) {
    DiffBuilder builder = {
        .encoder = {.out = buffer_new(arena), .weights = weights, .scratch = arena, .payloads = nullptr}};
    compare_names(&builder, "name", before->name->string, after->name->string);
    compare_strings(&builder, "op", before->op->name, after->op->name);
    compare_strings(&builder, "domain", before->op->domain, after->op->domain);
    compare_integers(&builder, "scope", before->scope, after->scope);
    compare_operands(&builder, before, after);
    add_missing_edges(&builder, before, after, true);
    add_missing_edges(&builder, after, before, false);
    compare_attrs(&builder, "attribute", before->attrs, after->attrs);
    compare_attrs(&builder, "mark", before->annotations, after->annotations);
    compare_outputs(&builder, before, after);
    const char *old_passthrough =
        format_passthrough_fields(&builder, before->passthrough_fields, NODE_PASSTHROUGH);
    compare_strings(&builder, "notes", old_passthrough,
                    format_passthrough_fields(&builder, after->passthrough_fields, NODE_PASSTHROUGH));
    if (builder.differences.count) return builder.differences;
    compare_integers(&builder, "position", before->order, after->order);
    EACH (difference, builder.differences) difference->kind = DIFFERENCE_POSITION;
    return builder.differences;
}

DifferenceKind diff_get_most_significant_kind(Differences differences) {
    DifferenceKind kind = DIFFERENCE_POSITION;
    EACH (difference, differences) kind = MAX(kind, difference->kind);
    return kind;
}

// Returns the fields of `scope`, except its attributes, as JSON, so that a new field is compared without a
// change here.
static json_t *encode_scope_fields(DiffBuilder *builder, const ScopeRecord *scope) {
    ScopeInfo info = *scope->info;
    info.attrs = nullptr;
    json_write_open(builder->encoder.out, '{');
    json_encode_scope_fields(&builder->encoder, &info, record_is_function(scope));
    if (scope->owner) json_write_integer_field(builder->encoder.out, "owner", scope->owner);
    json_write_close(builder->encoder.out, '}');
    return json_own(builder->encoder.scratch, json_loads(take_output(builder), JSON_ALLOW_NUL, nullptr));
}

static const char *format_json_tree(DiffBuilder *builder, const json_t *tree) {
    if (!tree) return nullptr;
    json_write_tree(builder->encoder.out, tree);
    return take_output(builder);
}

Differences diff_compare_scopes(Arena *arena, Weights *weights, const ScopeRecord *before,
                                const ScopeRecord *after) {
    DiffBuilder builder = {
        .encoder = {.out = buffer_new(arena), .weights = weights, .scratch = arena, .payloads = nullptr}};
    json_t *old = encode_scope_fields(&builder, before), *new = encode_scope_fields(&builder, after),
           *all = json_own(arena, json_copy(old));
    json_object_update(all, new);
    for (const char **key = json_get_sorted_keys(arena, all); *key; key++) {
        const char *old_string = format_json_tree(&builder, json_object_get(old, *key));
        compare_strings(&builder, *key, old_string, format_json_tree(&builder, json_object_get(new, *key)));
    }
    compare_attrs(&builder, "attribute", before->info->attrs, after->info->attrs);
    return builder.differences;
}
