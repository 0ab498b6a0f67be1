// Prints loop-level attributes in the text format, so that a kernel reads like a loop nest. Each print
// function returns the attributes that it did not print.
#pragma once

#include "ir/record.h"

// Prints the axes of a kernel, as in " for z0<n, z1<4".
const Attrs *text_print_loop_axes(Buffer *out, Arena *scratch, const Attrs *attrs);
// Prints a loop tensor, as in "float32[z0<n, z1<4] at 4*z0 + z1". The address is omitted unless
// `includes_strides`.
const Attrs *text_print_loop_tensor(Buffer *out, Arena *scratch, const ValueInfo *info,
                                    bool includes_strides);
// Prints the operand and address of `load`, as in " x[8 + 4*z0 + z1]".
const Attrs *text_print_load(Buffer *out, Arena *scratch, const NodeRecord *load);

// Returns whether `info` has the axes, extents and strides that text_print_loop_tensor() requires.
bool text_is_loop_tensor(const ValueInfo *info);
// Returns whether `node` is a well-formed Load, as text_print_load() requires.
bool text_is_printable_load(const NodeRecord *node);
