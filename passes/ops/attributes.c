// Reads a node's attributes, with the defaults that the schema declares.
#include "ir/schema/schema.h"
#include "ops/context.h"

// Returns the index of the version that applies at the imported opset, or 0 if all versions are newer.
static size_t find_version_index(const OpContext *context, OpVersions versions) {
    if (versions.count < 2) return 0;
    const char *domain = schema_get_signature(context->code)->domain;
    int64_t opset = *domain ? scope_get_opset(context->node->scope, domain) : context->opset;
    size_t index = versions.count - 1;
    while (index && versions.items[index].since > opset) index--;
    return index;
}

// Returns the description of the attribute `name` in the nearest version that has it. Without a default
// there, the default fields of the result are 0 and "".
static const AttrSchema *find_attr_schema(const OpContext *context, const char *name) {
    static const AttrSchema undeclared = {};
    OpVersions versions = schema_get_versions(context->code);
    size_t current = find_version_index(context, versions);
    const AttrSchema *attr = nullptr;
    for (size_t i = current; !attr && i < versions.count; i++)
        attr = schema_find_attr(&versions.items[i], name);
    for (size_t i = current; !attr && i > 0; i--) attr = schema_find_attr(&versions.items[i - 1], name);
    return attr && attr->has_default ? attr : &undeclared;
}

int64_t op_get_int_attr(const OpContext *context, const char *name) {
    return attrs_get_int(context->attrs, name, (int64_t)find_attr_schema(context, name)->default_number);
}

double op_get_float_attr(const OpContext *context, const char *name) {
    // Float attributes have single precision.
    return attrs_get_float(context->attrs, name, (float)find_attr_schema(context, name)->default_number);
}

const char *op_get_string_attr(const OpContext *context, const char *name) {
    return attrs_get_string(context->attrs, name, find_attr_schema(context, name)->default_string);
}

DType op_get_dtype_attr(const OpContext *context, const char *name) {
    return dtype_from_number(op_get_int_attr(context, name));
}

int64_t op_get_list_length(const OpContext *context, const char *name) {
    const Attr *attr = attrs_find(context->attrs, name);
    return attr && attr->is_list ? (int64_t)attr->count : 0;
}

bool op_read_axis(const OpContext *context, int rank, int *axis) {
    return op_normalize_axis(op_get_int_attr(context, "axis"), rank, axis);
}

bool op_read_axis_or_default(const OpContext *context, int64_t default_value, int rank, int *axis) {
    return op_normalize_axis(attrs_get_int(context->attrs, "axis", default_value), rank, axis);
}
