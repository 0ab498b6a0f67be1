// Looks up attributes and their defaults.
#include "ir/schema/schema.h"

#include <stdlib.h>

const AttrSchema *schema_find_attr(const OpSchema *schema, const char *name) {
    for (size_t i = 0; schema && i < schema->attr_count; i++)
        if (*schema->attrs[i].name == *name && string_equal(schema->attrs[i].name, name))
            return &schema->attrs[i];
    return nullptr;
}

AttrKind schema_get_attr_kind(OpCode opcode, const char *name) {
    OpVersions versions = schema_get_versions(opcode);
    for (size_t i = versions.count; i--;) {
        const AttrSchema *attr = schema_find_attr(&versions.items[i], name);
        if (attr) return attr->kind;
    }
    return ATTR_UNDEFINED;
}

const AttrSchema *schema_find_default(OpCode opcode, int64_t opset, const char *name) {
    const AttrSchema *attr = schema_find_attr(schema_find(opcode, opset), name);
    OpVersions versions = schema_get_versions(opcode);
    for (size_t i = 0; !attr && opset && i < versions.count; i++) {
        if (versions.items[i].since > opset) attr = schema_find_attr(&versions.items[i], name);
        if (attr && attr->is_incompatible) return nullptr;
    }
    return attr && attr->has_default ? attr : nullptr;
}

const AttrSchema *schema_find_node_default(const Node *node, const char *name) {
    return schema_find_default(node_get_opcode(node), schema_get_opset(node->scope, node_get_opcode(node)),
                               name);
}

// Returns the list of integers or strings that `attr->default_string` holds.
static Attr parse_default_list(Arena *arena, const AttrSchema *attr) {
    int64_t *ints = NEW_ARRAY(arena, int64_t, sizeof attr->default_string);
    Bytes *strings = NEW_ARRAY(arena, Bytes, sizeof attr->default_string);
    size_t count = 0;
    for (const char *item = attr->default_string; *item; item += *item == ' ', count++) {
        strings[count] = bytes_copy(arena, (Bytes){item, strcspn(item, " ")});
        ints[count] = strtoll(item, nullptr, 10);
        item += strings[count].size;
    }
    return (Attr){.name = attr->name,
                  .kind = attr->kind,
                  .is_list = true,
                  .count = count,
                  .items = attr->kind == ATTR_INT ? (void *)ints : (void *)strings};
}

Attr schema_get_default(Arena *arena, const Node *node, const char *name) {
    const AttrSchema *attr = schema_find_node_default(node, name);
    if (!attr || (attr->is_list && !*attr->default_string)) return (Attr){.name = name};
    if (attr->is_list) return parse_default_list(arena, attr);
    if (attr->kind == ATTR_STRING) return attr_from_string(arena, name, attr->default_string);
    return attr->kind == ATTR_FLOAT ? attr_from_float(arena, name, attr->default_number)
                                    : attr_from_int(arena, name, (int64_t)attr->default_number);
}

bool schema_is_default(Arena *scratch, const Node *node, const Attr *attr) {
    const AttrSchema *declared = schema_find_node_default(node, attr->name);
    MATCH(declared && attr->kind == declared->kind && attr->is_list == declared->is_list && !attr->reference);
    if (declared->is_list && !*declared->default_string) {
        for (size_t i = 0; i < attr->count; i++) MATCH(attr->ints[i] == (int64_t)declared->default_number);
        return true;
    }
    Attr default_value = schema_get_default(scratch, node, attr->name);
    default_value.passthrough_fields = attr->passthrough_fields;
    return attr_equal(&default_value, attr);
}

int64_t schema_get_int(OpCode opcode, int64_t opset, const Attrs *attrs, const char *name) {
    const AttrSchema *attr = schema_find_default(opcode, opset, name);
    return attrs_get_int(attrs, name, attr ? (int64_t)attr->default_number : 0);
}

double schema_get_float(OpCode opcode, int64_t opset, const Attrs *attrs, const char *name) {
    const AttrSchema *attr = schema_find_default(opcode, opset, name);
    return attrs_get_float(attrs, name, attr ? (float)attr->default_number : 0);
}

const char *schema_get_string(OpCode opcode, int64_t opset, const Attrs *attrs, const char *name) {
    const AttrSchema *attr = schema_find_default(opcode, opset, name);
    return attrs_get_string(attrs, name, attr ? attr->default_string : "");
}
