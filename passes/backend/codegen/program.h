// The intermediate form of one kernel on its way to C, and the steps that build and write it.
//
// A kernel's tensors become Operations. Most are evaluated inside the loop of their consumer; the others
// have a View into a buffer. A Stage is one loop nest that writes such a view. Consecutive stages whose
// leading extents are equal form a Nest, which runs one tile of those axes at a time (see library/tiles.h),
// so that the values between its stages stay in the cache.
//
// Every size is an expression over the dimensions and elements of the kernel's inputs, and every identifier
// in the C source is generated. No string of the model is written.
#pragma once

#include "ir/loops/loops.h"

typedef struct Nest Nest;
typedef struct Operation Operation;
typedef VEC(Operation *) Operations;
// One size for each axis of the kernel.
typedef const Expr **Sizes;

typedef enum { BUFFER_INPUT, BUFFER_OUTPUT, BUFFER_TEMPORARY, BUFFER_SCRATCH, BUFFER_UNUSED } BufferKind;

typedef struct {
    BufferKind kind;    // scratch memory exists for one tile at a time
    size_t index;       // in Program.buffers
    DType dtype;        // of the elements in memory
    int rank;           // the length of `shape`
    const Expr **shape; // for a buffer that the generator adds, the extents of its value
    Nest *last_nest;    // the last nest to run among those that write it
} KernelBuffer;

// The element at the indices i is buffer[offset + i·strides].
typedef struct {
    KernelBuffer *buffer; // nullptr for an Iota, whose value is that address
    const Expr *offset;   // in elements
    Sizes strides;        // 0 on an axis of extent 1
} View;

typedef enum {
    OPERATION_CONSTANT,
    OPERATION_LOAD,         // also an Iota
    OPERATION_INDEXED_LOAD, // its operand is a resolved index
    OPERATION_ELEMENTWISE,
    OPERATION_CONCAT,
    OPERATION_REDUCE,
    OPERATION_STORE,
} OperationKind;

// An operand. A Broadcast is no Operation, and only changes `extents`.
typedef struct {
    Operation *source; // computes the elements
    Sizes extents;     // as the consumer sees them
} Operand;

// A C expression in which $0, $1 and so on are the operands, and $N is Operation.size.
typedef struct {
    const char *text; // nullptr if the operator or its dtype is not supported
    // If not nullptr, `text` is a library call in the middle of a unary operator. `argument` computes its
    // operand from the operator's, $0, and `result` combines $0 with the value of the call, $1.
    const char *argument, *result;
    DType dtype;          // of the result
    bool is_library_call; // it calls the math library
    bool is_conversion;   // loading its operand and storing it as `dtype` has the same effect
} Formula;

struct Operation {
    OperationKind kind;          // selects the fields that apply
    DType dtype;                 // float16 and bfloat16 are computed as float32
    Sizes extents;               // of the result
    VEC(Operand) operands;       // without omitted ones
    Formula formula;             // of a constant or an elementwise operator; of one step of a reduction
    const Expr *size;            // the stride of an indexed load's index, or the bound of that index
    View access;                 // of a load or a store
    int concat_axis;             // of a Concat
    LoopReduction reduction;     // of a Reduce
    bool sums_squares;           // a Reduce squares the elements of its operand
    bool has_short_rows;         // a symbolic inner extent is expected to be small at times, as in a Softmax
    size_t use_count;            // by operations that a Store depends on
    bool needs_view;             // it cannot be evaluated inside the loop of a consumer
    View view;                   // where the result is written; `buffer` is nullptr if it is not
    const Operand *placed_use;   // the operand of a Store or Concat that writing `view` completes
    Operation *root;             // the operation with a view in whose loop it is evaluated
    Operations inlined;          // of such a root: those operations, and itself, producers first
    const char *variable;        // its name in the stage that is being written
    const struct Stage *visitor; // the last stage that has listed it among its inputs
};

typedef enum {
    STAGE_EVALUATE,      // target = the root's expression
    STAGE_COPY,          // target = source
    STAGE_REDUCE_ROWS,   // target = the reduction of `length` consecutive elements of source
    STAGE_INITIALIZE,    // target = the identity of the reduction
    STAGE_ACCUMULATE,    // target = target combined with source
    STAGE_DIVIDE_LENGTH, // target = target / `length`
} StageKind;

// An operation that a stage reads from memory, or an Iota or a constant.
typedef struct {
    Operation *source; // whose elements are read
    View view;         // with the strides of the stage, which may repeat elements; unset for a constant
} StageInput;

typedef struct Stage {
    StageKind kind;         // what is assigned to the target
    Operation *root;        // the operation whose view is written
    Sizes extents;          // of its loops
    View target;            // the root's view, or a part of it
    VEC(StageInput) inputs; // unless the kind is STAGE_EVALUATE, at most the source
    const Expr *length;     // the number of elements in each reduction
    int max_tiled_rank;     // the first reduced axis, or else the kernel's rank
    bool is_transposition;  // a copy of float32 whose source and target are contiguous on different axes
} Stage;

struct Nest {
    size_t index;        // in Program.nests
    VEC(Stage *) stages; // in the order of execution
    int tiled_rank;      // the number of leading axes that are divided into tiles
};

typedef enum { CHECK_EXTENT, CHECK_EQUAL, CHECK_BROADCAST } CheckKind;

// A condition on sizes that is tested at run time.
typedef struct {
    const Expr *left, *right; // `right` is nullptr for CHECK_EXTENT
    const Expr *guard;        // if not nullptr, the check applies only when this is not 0
    int64_t kind;             // a CheckKind, widened so that the struct has no padding
} SizeCheck;

// The run-time source of a symbol.
typedef struct {
    size_t input;    // the index of the buffer
    int index;       // of the dimension or element
    bool is_element; // false for a dimension
} SymbolSource;

typedef struct {
    Arena *arena;                     // owns everything here
    Symbols *symbols;                 // interns the sizes
    const Expr *zero, *one;           // the constants 0 and 1
    const char *failure_reason;       // why the kernel cannot be compiled, or nullptr
    int rank;                         // the number of axes
    size_t input_count, output_count; // the first of `buffers`
    VEC(KernelBuffer *) buffers;      // the inputs, the outputs, then the others
    Operations operations;            // producers first
    HashMap symbol_sources;           // from a symbol to its SymbolSource
    VEC(SizeCheck) size_checks;       // without duplicates
    Operations checked_loads;         // the loads whose range is tested at run time
    VEC(Stage *) stages;              // in an order of execution
    VEC(Nest *) nests;                // in the order of execution
    HashMap size_variables;           // from a size to its SizeVariable
    VEC(struct SizeVariable *) sizes; // each after those that it is computed from
} Program;

// Returns an empty program in `arena`.
Program program_create(Arena *arena);
// Appends a buffer to `program->buffers`, and returns it.
KernelBuffer *program_add_buffer(Program *program, BufferKind kind, DType dtype, Sizes shape, int rank);
// Returns `size`. If that is nullptr, which means too complex, sets `failure_reason` and returns 0.
const Expr *program_require_size(Program *program, const Expr *size);
// Returns the estimated product of `extents` from `first_axis` on.
double program_estimate_count(const Program *program, Sizes extents, int first_axis);
// Returns the axis along which a float32 `view` is contiguous, if that is not `inner_axis` and the two axes
// are long enough for transpose_matrix in library/copies.h. Else returns -1.
int program_find_transposed_axis(const Program *program, const View *view, Sizes extents, int inner_axis);
// Returns the last axis whose extent is not 1, or -1.
int program_find_inner_axis(const Program *program, Sizes extents);

// The steps, in order. Each may set `failure_reason`, and the next must then not be called.

// Fills the buffers, the operations and the checks from the body of `kernel`. `loops` parses its sizes.
void program_read_kernel(Program *program, LoopContext *loops, const Node *kernel);
// Chooses the operations that are written to memory, and fills `stages`.
void program_create_stages(Program *program);
// Groups the stages into `nests`, and turns the buffers that only one nest uses into scratch memory.
void program_create_nests(Program *program);
// Stores temporaries in the outputs that replace them.
void program_reuse_outputs(Program *program);
// Appends the kernel's functions to `out`. Their names start with KERNEL_NAME_PLACEHOLDER.
void program_write_functions(Program *program, Buffer *out);

// Stands for the name of the kernel in the text of its functions, so that equal kernels have equal texts.
#define KERNEL_NAME_PLACEHOLDER "@"

// Returns the stage of `nest` that is estimated to have the most iterations.
const Stage *nest_find_largest_stage(const Program *program, const Nest *nest);
