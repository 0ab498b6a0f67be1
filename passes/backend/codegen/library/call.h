// One call of a kernel: its buffers and the checks of its sizes. After the first failure, Call.status is set
// and the functions here have no effect, so a kernel does not test their results.
#include <inttypes.h>
#include <onnxruntime_c_api.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>

#define HELPER [[gnu::noinline, maybe_unused]] static
// Two arguments: an array of sizes and its length.
#define SIZES(...) (const int64_t[]){__VA_ARGS__ __VA_OPT__(, ) 0}, COUNT_SIZES(__VA_ARGS__)
#define COUNT_SIZES(...) (sizeof(const int64_t[]){__VA_ARGS__ __VA_OPT__(, ) 0} / sizeof(int64_t) - 1)

// The stack memory for the temporaries of a call, and again for the scratch memory of a task. Can be
// overridden with -D.
#ifndef STACK_SCRATCH_BYTES
#define STACK_SCRATCH_BYTES 32768
#endif

enum { MAX_RANK = 64, CACHE_LINE_BYTES = 64 };
// Products of sizes saturate at this magnitude, which no buffer has, so that their sums cannot overflow.
static constexpr int64_t SIZE_LIMIT = INT64_C(1) << 48;

static const OrtApi *api;

typedef struct {
    const int64_t *dims;
    size_t rank;
    int64_t element_count;
} Shape;

typedef struct {
    OrtKernelContext *context;
    OrtStatus *status;  // the first failure, or nullptr
    void **buffers;     // the inputs, then the outputs, then the temporaries
    Shape *shapes;      // of the buffers; a temporary has only an element count
    size_t input_count; // the index of the first output in `buffers`
    char *stack_memory; // STACK_SCRATCH_BYTES for temporaries
    int64_t used_stack_bytes;
    OrtAllocator *allocator; // the session's, once it is needed
} Call;

[[gnu::cold, gnu::format(printf, 2, 3)]] HELPER void fail_call(Call *call, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (!call->status) call->status = api->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

INLINE int64_t get_min_size(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE int64_t get_max_size(int64_t a, int64_t b) {
    return a > b ? a : b;
}

INLINE int64_t broadcast_sizes(int64_t a, int64_t b) {
    return a == 1 ? b : a;
}

[[gnu::const]] HELPER int64_t multiply_sizes(int64_t a, int64_t b) {
    int64_t product;
    if (ckd_mul(&product, a, b) || product >= SIZE_LIMIT || product <= -SIZE_LIMIT)
        return (a < 0) == (b < 0) ? SIZE_LIMIT : -SIZE_LIMIT;
    return product;
}

// Rounds down. The only dividend with a divisor of 0 is the element count of an empty tensor.
HELPER int64_t divide_sizes(int64_t a, int64_t b) {
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

HELPER int64_t count_elements(const int64_t *sizes, size_t count) {
    int64_t product = 1;
    for (size_t i = 0; i < count; i++) product = multiply_sizes(product, sizes[i]);
    return product;
}

static int64_t check_symbol(Call *call, size_t input, int64_t size) {
    if (size >= 0 && size <= INT32_MAX) return size;
    fail_call(call, "input %zu gives the size %" PRId64 "; expected 0 to %d", input, size, INT32_MAX);
    return 0;
}

// Returns 0 for an axis that the input lacks, which check_shape then reports.
HELPER int64_t read_dimension(Call *call, size_t input, size_t axis) {
    return axis < call->shapes[input].rank ? check_symbol(call, input, call->shapes[input].dims[axis]) : 0;
}

// As read_dimension, for an element of a vector of sizes.
HELPER int64_t read_size_element(Call *call, size_t input, int64_t index) {
    const int64_t *elements = call->buffers[input];
    return index < call->shapes[input].element_count ? check_symbol(call, input, elements[index]) : 0;
}

static const char *format_shape(char text[static 256], const int64_t *dims, size_t rank) {
    int length = 0;
    text[0] = 0;
    for (size_t i = 0; i < rank && length < 256; i++)
        length += snprintf(text + length, (size_t)(256 - length), "%s%" PRId64, i ? "," : "", dims[i]);
    return text;
}

HELPER void check_shape(Call *call, size_t input, const int64_t *dims, size_t rank) {
    const Shape *shape = &call->shapes[input];
    bool is_equal = shape->rank == rank;
    for (size_t i = 0; i < rank && is_equal; i++) is_equal = shape->dims[i] == dims[i];
    char actual[256], expected[256];
    if (!is_equal)
        fail_call(call, "input %zu has the shape [%s]; expected [%s]", input,
                  format_shape(actual, shape->dims, shape->rank), format_shape(expected, dims, rank));
}

HELPER void check_equal(Call *call, int64_t a, int64_t b) {
    if (a != b) fail_call(call, "the sizes %" PRId64 " and %" PRId64 " must be equal", a, b);
}

HELPER void check_broadcast(Call *call, int64_t extent, int64_t target) {
    if (extent != 1 && extent != target)
        fail_call(call, "the size %" PRId64 " cannot be broadcast to %" PRId64, extent, target);
}

HELPER void check_extent(Call *call, int64_t extent) {
    if (extent < 0 || extent >= SIZE_LIMIT)
        fail_call(call, "the inputs give a loop the extent %" PRId64 "; expected 0 to 2^48 - 1", extent);
}

// `axes` holds an extent and a stride for each axis.
HELPER void check_load(Call *call, size_t buffer, int64_t offset, const int64_t *axes, size_t length) {
    int64_t first = offset, last = offset, count = call->shapes[buffer].element_count;
    for (size_t i = 0; i < length; i += 2) {
        if (axes[i] <= 0) return;
        *(axes[i + 1] < 0 ? &first : &last) += multiply_sizes(axes[i] - 1, axes[i + 1]);
    }
    if (first < 0 || last >= count)
        fail_call(call, "a Load reads the elements %" PRId64 " to %" PRId64 " of %s %zu, which has %" PRId64,
                  first, last, buffer < call->input_count ? "input" : "buffer", buffer, count);
}

static bool set_element_count(Call *call, size_t buffer, const int64_t *dims, size_t rank) {
    for (size_t i = 0; i < rank; i++) check_extent(call, dims[i]);
    char shape[256];
    if ((call->shapes[buffer].element_count = count_elements(dims, rank)) >= SIZE_LIMIT)
        fail_call(call, "a tensor of shape [%s] is too large", format_shape(shape, dims, rank));
    return !call->status;
}

HELPER void allocate_output(Call *call, size_t buffer, const int64_t *dims, size_t rank) {
    OrtValue *value;
    if (!set_element_count(call, buffer, dims, rank)) return;
    call->status =
        api->KernelContext_GetOutput(call->context, buffer - call->input_count, dims, rank, &value);
    if (!call->status) call->status = api->GetTensorMutableData(value, &call->buffers[buffer]);
}

// The session's arena keeps its pages between calls, which malloc does not do for large blocks.
static bool open_allocator(Call *call) {
    OrtMemoryInfo *info;
    if (call->allocator) return true;
    if ((call->status = api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &info))) return false;
    call->status = api->KernelContext_GetAllocator(call->context, info, &call->allocator);
    api->ReleaseMemoryInfo(info);
    return !call->status;
}

// Returns nullptr on failure. Any thread may call it.
static void *allocate_memory(const Call *call, int64_t size) {
    void *memory = nullptr;
    if (size < SIZE_LIMIT) api->ReleaseStatus(api->AllocatorAlloc(call->allocator, (size_t)size, &memory));
    return memory;
}

INLINE int64_t round_to_cache_lines(int64_t size) {
    return (size + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES;
}

HELPER void allocate_temporary(Call *call, size_t buffer, int64_t element_size, const int64_t *dims,
                               size_t rank) {
    if (!set_element_count(call, buffer, dims, rank)) return;
    int64_t size = call->shapes[buffer].element_count * element_size;
    if (!size || call->used_stack_bytes + round_to_cache_lines(size) <= STACK_SCRATCH_BYTES) {
        call->buffers[buffer] = call->stack_memory + call->used_stack_bytes;
        call->used_stack_bytes += round_to_cache_lines(size);
    } else if (open_allocator(call) && !(call->buffers[buffer] = allocate_memory(call, size))) {
        fail_call(call, "cannot allocate a temporary of %" PRId64 " bytes", size);
    }
}

static void free_temporary(const Call *call, void *memory) {
    if (memory && (uintptr_t)memory - (uintptr_t)call->stack_memory > STACK_SCRATCH_BYTES)
        call->allocator->Free(call->allocator, memory);
}
