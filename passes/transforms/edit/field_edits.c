// The edit steps that change attributes, annotations, weights, names and opset imports.
#include "base/suggest.h"
#include "codec/json/decode.h"
#include "ir/constant.h"
#include "ir/order.h"
#include "manager/selection.h"
#include "rewrite/constant_copies.h"
#include "rewrite/declared_types.h"
#include "rewrite/type_check.h"
#include "transforms/edit/editor.h"
#include "transforms/edit/type_preserving.h"

#include <inttypes.h>

static JsonDecoder make_json_decoder(const Editor *editor) {
    return (JsonDecoder){
        .graph = editor->graph, .scratch = editor->scratch, .from_store = false, .error = editor->error};
}

static bool require_attrs_or_marks(Editor *editor) {
    return json_get_field(editor->step, "attrs") || json_get_field(editor->step, "marks") ||
           fail(editor->error, ERROR_INVALID, "give \"attrs\" or \"marks\"");
}

static bool change_attrs(Editor *editor, Node *node, const Attrs *attrs, const Attrs *annotations) {
    for (const char *const *reserved = STRINGS("index", "default", "value");
         *reserved && !node_is_operation(node); reserved++) {
        const Attr *old = attrs_find(node->attrs, *reserved), *new = attrs_find(attrs, *reserved);
        if (old && new ? !attr_equal(old, new) : old != new)
            return fail_edit(editor, node,
                             "\"attrs\" cannot change the attribute \"%s\" of an input or constant; see "
                             "set_weight and add_input",
                             *reserved);
    }
    TRY(attrs_equal(attrs, node->attrs) || !node_is_operation(node) ||
        type_preserving_can_set_operator(&editor->type_updater, node, node_get_opcode(node)) ||
        editor_invalidate_types(editor, node));
    // A node that was submitted invalid may be repaired in several steps; the runner rejects new violations.
    bool was_valid = type_check_node(node, &(Error){});
    node_set_attrs(node, attrs);
    node_set_annotations(node, annotations);
    return !was_valid || type_check_node(node, editor->error);
}

bool edit_set_attrs(Editor *editor) {
    JsonDecoder decoder = make_json_decoder(editor);
    Arena *arena = editor->graph->arena;
    const Attrs *attrs, *annotations, *by_operator[OP_COUNT] = {nullptr};
    const json_t *given = json_get_field(editor->step, "attrs");
    TRY(require_attrs_or_marks(editor));
    TRY(json_decode_attrs(&decoder, given, OP_Unknown, &attrs) || fail_in_field(editor, "attrs"));
    TRY(json_decode_attrs(&decoder, json_get_field(editor->step, "marks"), OP_Unknown, &annotations) ||
        fail_in_field(editor, "marks"));
    if (attrs_count(attrs) != json_object_size(given))
        return fail(editor->error, ERROR_INVALID, "\"attrs\" holds null; use delete_attr");
    EACH (entry, editor->selected) {
        Node *node = *entry;
        // The operator's schema decides whether an integer in the JSON is a float attribute.
        const Attrs **decoded = &by_operator[node_get_opcode(node)];
        TRY(*decoded || json_decode_attrs(&decoder, given, node_get_opcode(node), decoded) ||
            fail_in_field(editor, "attrs"));
        TRY(change_attrs(editor, node, attrs_merge(arena, node->attrs, *decoded),
                         attrs_merge(arena, node->annotations, annotations)));
    }
    return true;
}

static bool delete_named_attr(Editor *editor, const char *name, bool is_annotation) {
    Suggestion suggestion = {.input = name};
    bool found = !editor->selected.count;
    EACH (entry, editor->selected) {
        Node *node = *entry;
        const Attrs *old = is_annotation ? node->annotations : node->attrs,
                    *remaining = attrs_remove(editor->graph->arena, old, name);
        found |= remaining != old;
        for (size_t i = 0; i < attrs_count(old) && !found; i++)
            suggestion_add_candidate(&suggestion, old->items[i].name);
        TRY(remaining == old || change_attrs(editor, node, is_annotation ? node->attrs : remaining,
                                             is_annotation ? remaining : node->annotations));
    }
    return found || fail_unknown(&suggestion, "attribute", editor->error);
}

bool edit_delete_attrs(Editor *editor) {
    TRY(require_attrs_or_marks(editor));
    for (const char *const *key = STRINGS("attrs", "marks"); *key; key++) {
        const json_t *names = json_get_field(editor->step, *key);
        for (size_t i = 0; i < json_count_items(names); i++) {
            const char *name = json_get_string(json_get_item(names, i));
            if (!name)
                return fail(editor->error, ERROR_INVALID,
                            "\"%s\" must hold names, but item %zu is not a string", *key, i);
            TRY(delete_named_attr(editor, name, string_equal(*key, "marks")) || fail_in_field(editor, *key));
        }
    }
    return true;
}

static bool set_weight_value(Editor *editor, Node *node, const Literal *literal) {
    Arena *arena = editor->graph->arena;
    const Type *type = type_from_sizes(arena, literal->dtype, literal->rank, literal->dims);
    if (node_get_opcode(node) == OP_Data && node->scope == editor->graph->root) {
        node_set_attr(node, attr_from_tensor(arena, "default", literal));
        return declared_types_check_default(node, editor->error);
    }
    if (node_get_opcode(node) != OP_Const)
        return fail_edit(editor, node, "the node is neither a constant nor an input of the model");
    bool keeps_type = type_equal(type, constant_get_type(editor->scratch, node));
    TRY((keeps_type && type_preserving_can_set_weight(&editor->type_updater, node->outputs)) ||
        editor_invalidate_types(editor, node));
    node_set_attr(node, attr_from_tensor(arena, "value", literal));
    if (!keeps_type) value_set_type(node->outputs, type);
    return true;
}

static bool can_have_copies(const Editor *editor, const Node *node) {
    return node_get_opcode(node) == OP_Const && editor->graph->scopes.count > ROOT_SCOPE_ID + 1;
}

static HashMap *get_copy_index(Editor *editor) {
    if (!editor->copies.arena) editor->copies = constant_copies_index(editor->graph, editor->run->arena);
    return &editor->copies;
}

bool edit_set_weight(Editor *editor) {
    JsonDecoder decoder = make_json_decoder(editor);
    const Literal *literal;
    TRY(json_decode_literal(&decoder, json_get_field(editor->step, "value"), &literal) ||
        fail_in_field(editor, "value"));
    EACH (node, editor->selected) {
        Nodes copies =
            can_have_copies(editor, *node) ? constant_copies_find(get_copy_index(editor), *node) : (Nodes){};
        const Attrs *old = (*node)->attrs;
        TRY(set_weight_value(editor, *node, literal));
        EACH (copy, copies)
            if ((*copy)->scope && attrs_find((*copy)->annotations, ANNOTATION_COPY_OF) &&
                attrs_equal((*copy)->attrs, old))
                TRY(set_weight_value(editor, *copy, literal));
    }
    return true;
}

static bool rename_tensor(Editor *editor, Name *name) {
    Value *tensor;
    TRY(editor_read_tensor(editor, "tensor", nullptr, &tensor) &&
        editor_check_not_pinned(editor, tensor->node));
    if (tensor->name == name) return true;
    TRY(editor_check_name_unused(editor, name->string, true) || fail_in_field(editor, "to"));
    if (can_have_copies(editor, tensor->node))
        constant_copies_rename_original(get_copy_index(editor), tensor->node, name);
    // A file has one name for an input or initializer and for its tensor.
    if (node_is_input_or_initializer(tensor->node) && tensor->node->name == tensor->name)
        node_set_name(tensor->node, name);
    value_set_name(tensor, name);
    return true;
}

bool edit_rename_node_or_tensor(Editor *editor) {
    const char *new_name = "";
    TRY(json_read_string_field(editor->step, "to", &new_name, editor->error));
    if (!*new_name) return fail(editor->error, ERROR_INVALID, "\"to\" must not be empty");
    if (!json_get_field(editor->step, "select") == !json_get_field(editor->step, "tensor"))
        return fail(editor->error, ERROR_INVALID, "give either \"select\" or \"tensor\"");
    Name *name = graph_intern_name(editor->graph, bytes_from_string(new_name));
    if (json_get_field(editor->step, "tensor")) return rename_tensor(editor, name);
    if (editor->selected.count != 1)
        return fail(editor->error, ERROR_UNPROCESSABLE, "\"select\" must select one node, not %zu",
                    editor->selected.count);
    Node *node = editor->selected.items[0];
    TRY(node->name == name || editor_check_name_unused(editor, new_name, false) ||
        fail_in_field(editor, "to"));
    node_set_name(node, name);
    return true;
}

bool edit_import_domain(Editor *editor) {
    JsonDecoder decoder = make_json_decoder(editor);
    const char *domain;
    int64_t version = 0;
    TRY(json_decode_name(&decoder, editor->step, "domain", &domain) &&
        json_read_integer_field(editor->step, "version", &version, editor->error));
    if (!domain || !*domain_normalize(domain))
        return fail(
            editor->error, ERROR_INVALID,
            "\"domain\" cannot be ONNX's own, since a different opset would change the meaning of operators");
    if (version < 1)
        return fail(editor->error, ERROR_INVALID, "\"version\" must be positive, not %" PRId64, version);
    scope_set_opset(editor->graph->root, domain, version);
    return true;
}
