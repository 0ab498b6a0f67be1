#include "formats/text/text_loops.h"

#include "formats/text/text.h"
#include "ir/loops/loops.h"

static bool is_size_list(const Attr *attr, size_t count) {
    return attr && attr->count == count && (attr->kind == ATTR_INT || attr->kind == ATTR_STRING);
}

// Returns the attribute "axes" if the attribute `sizes_name` has one size per axis, else nullptr.
static const Attr *find_axes_with_sizes(const Attrs *attrs, const char *sizes_name) {
    const Attr *axes = attrs_find(attrs, "axes");
    bool has_names = axes && axes->is_list && (!axes->count || axes->kind == ATTR_STRING);
    return has_names && is_size_list(attrs_find(attrs, sizes_name), axes->count) ? axes : nullptr;
}

static const char *format_size(Arena *scratch, const Attr *sizes, size_t index) {
    return sizes->kind == ATTR_STRING ? sizes->strings[index].data
                                      : arena_printf(scratch, "%lld", (long long)sizes->ints[index]);
}

static void print_ranges(Buffer *out, Arena *scratch, const Attr *axes, const Attr *sizes) {
    for (size_t i = 0; i < axes->count; i++) {
        if (i) buffer_append_string(out, ", ");
        text_print_name(out, axes->strings[i].data);
        buffer_append_char(out, '<');
        buffer_append_escaped(out, bytes_from_string(format_size(scratch, sizes, i)));
    }
}

static void print_address(Buffer *out, Arena *scratch, const char *offset, const Attrs *attrs) {
    const Attr *axes = attrs_find(attrs, "axes");
    size_t start = out->size;
    if (!string_equal(offset, "0")) buffer_append_escaped(out, bytes_from_string(offset));
    for (size_t i = 0; i < axes->count; i++) {
        const char *stride = format_size(scratch, attrs_find(attrs, "strides"), i);
        if (string_equal(stride, "0")) continue;
        if (out->size > start) buffer_append_string(out, " + ");
        bool needs_parentheses = strpbrk(stride, "+-/");
        if (!string_equal(stride, "1"))
            buffer_append_escaped(
                out, bytes_from_string(arena_printf(scratch, needs_parentheses ? "(%s)*" : "%s*", stride)));
        text_print_name(out, axes->strings[i].data);
    }
    if (out->size == start) buffer_append_char(out, '0');
}

const Attrs *text_print_loop_axes(Buffer *out, Arena *scratch, const Attrs *attrs) {
    const Attr *axes = find_axes_with_sizes(attrs, "sizes");
    if (!axes) return attrs;
    buffer_append_string(out, axes->count ? " for " : " once");
    print_ranges(out, scratch, axes, attrs_find(attrs, "sizes"));
    return attrs_remove(scratch, attrs_remove(scratch, attrs, "axes"), "sizes");
}

bool text_is_loop_tensor(const ValueInfo *info) {
    return find_axes_with_sizes(info->attrs, "extents") && find_axes_with_sizes(info->attrs, "strides");
}

bool text_is_printable_load(const NodeRecord *node) {
    MATCH(node->op->opcode == PB_Load && node->operand_count == 1 && node->output_count == 1);
    const Attr *offset = attrs_find(node->attrs, "offset");
    return text_is_loop_tensor(&node->outputs->info) && (!offset || is_size_list(offset, 1));
}

const Attrs *text_print_loop_tensor(Buffer *out, Arena *scratch, const ValueInfo *info,
                                    bool includes_strides) {
    const Attrs *attrs = info->attrs;
    const Type *type = info->type;
    if (type && (type->rank >= 0 || type->kind != TYPE_TENSOR))
        type_print(out, type);
    else if (type && type->dtype)
        buffer_append_string(out, dtype_get_name(type->dtype));
    buffer_append_char(out, '[');
    print_ranges(out, scratch, attrs_find(attrs, "axes"), attrs_find(attrs, "extents"));
    buffer_append_string(out, includes_strides ? "] at " : "]");
    if (includes_strides) print_address(out, scratch, "0", attrs);
    return loops_remove_loop_attrs(scratch, attrs);
}

const Attrs *text_print_load(Buffer *out, Arena *scratch, const NodeRecord *load) {
    const Attr *offset = attrs_find(load->attrs, "offset");
    buffer_append_char(out, ' ');
    text_print_name(out, load->inputs->label);
    buffer_append_char(out, '[');
    print_address(out, scratch, offset ? format_size(scratch, offset, 0) : "0", load->outputs->info.attrs);
    buffer_append_char(out, ']');
    return attrs_remove(scratch, load->attrs, "offset");
}
