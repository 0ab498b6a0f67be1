// The internal interface of the functions that write a Program as C.
#pragma once

#include "backend/codegen/program.h"

// A C variable that holds a symbolic size.
typedef struct SizeVariable {
    const Expr *size;       // its value
    const char *name;       // an identifier
    const char *definition; // the C expression that computes it, from the inputs and earlier variables
    size_t index;           // in Program.sizes, and in the array that a tile receives
    const Nest *last_user;  // the last nest whose function declares it
} SizeVariable;

// Returns the variable for `size`, which must not be a constant.
SizeVariable *program_get_size_variable(Program *program, const Expr *size);
// Returns a C expression for `size`: a literal or a variable.
const char *program_format_size(Program *program, const Expr *size);
// Returns a C expression for the saturating product of `coefficient` and `count` sizes.
const char *program_format_product(Program *program, int64_t coefficient, const Expr *const *sizes,
                                   int count);
// Returns a C expression for the bytes that a scratch `buffer` of `nest` needs for one row of a tile.
const char *nest_format_row_bytes(Program *program, const Nest *nest, const KernelBuffer *buffer);

// Appends the function that runs one tile of `nest`.
void nest_write_function(Program *program, const Nest *nest, Buffer *out);
