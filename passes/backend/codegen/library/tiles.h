// Runs a loop nest in tiles, on the session's threads if it is large. A row is one index on the nest's
// tiled axes, and a tile is a contiguous range of rows whose intermediate values fit the L1 cache.

// These two can be overridden with -D.
#ifndef TILE_ELEMENTS
#define TILE_ELEMENTS 1024
#endif
// The least work that is given to a thread, in the units of Nest.row_cost, which are about 0.1 ns.
#ifndef MIN_TASK_COST
#define MIN_TASK_COST 65536
#endif

enum { MAX_TASK_COUNT = 64 };

typedef struct Job Job;

typedef struct {
    void *const *buffers;     // as in Call
    const int64_t *sizes;     // as in Nest
    int64_t starts[MAX_RANK]; // the first index on each tiled axis
    int64_t counts[MAX_RANK]; // the number of indices on each
    int64_t row_count;        // the product of `counts`
    char *scratch;            // the memory that take_scratch has not yet assigned
    Job *job;
} Tile;

typedef struct {
    void (*run_tile)(Tile *tile);
    const int64_t *sizes;  // the values of the kernel's symbolic sizes
    int64_t row_elements;  // the number of iterations of the largest loop, for one row
    int64_t min_row_count; // of a tile; 0 means 1
    int64_t row_cost;      // the estimated work for one row; 0 if there is none
    int64_t row_bytes;     // the scratch memory for one row
    int64_t scratch_count; // the number of calls of take_scratch
} Nest;

typedef enum { FAILURE_NONE, FAILURE_MEMORY, FAILURE_DIVISION, FAILURE_INDEX } Failure;

// A tile has one index on each axis before `split_axis`, and all indices on each axis after it.
struct Job {
    const Call *call;
    const Nest *nest;
    const int64_t *extents; // of the tiled axes
    size_t rank, split_axis;
    int64_t chunk_size, chunk_count; // the indices of one tile on `split_axis`, and the tiles along that axis
    int64_t inner_row_count;         // the product of the extents after `split_axis`
    int64_t tile_count, task_count;
    int64_t scratch_bytes;     // of each task
    _Atomic Failure failure;   // the first failure of any task
    int64_t failure_values[2]; // for FAILURE_INDEX: the index and the size
};

[[gnu::cold]] HELPER int64_t fail_job(Job *job, Failure failure, int64_t index, int64_t size) {
    if (atomic_compare_exchange_strong(&job->failure, &(Failure){FAILURE_NONE}, failure)) {
        job->failure_values[0] = index;
        job->failure_values[1] = size;
    }
    return 0;
}

// Returns an index in [0, size), which is 0 after a failure.
INLINE int64_t resolve_index(Tile *tile, int64_t index, int64_t size) {
    if (index < -size || index >= size) return fail_job(tile->job, FAILURE_INDEX, index, size);
    return index < 0 ? index + size : index;
}

INLINE int64_t fail_division(Tile *tile) {
    return fail_job(tile->job, FAILURE_DIVISION, 0, 0);
}

INLINE void *take_scratch(Tile *tile, int64_t row_bytes) {
    void *start = tile->scratch;
    tile->scratch += round_to_cache_lines(tile->row_count * row_bytes);
    return start;
}

static void select_tile(const Job *job, int64_t index, Tile *tile) {
    size_t split_axis = job->split_axis;
    int64_t start = index % job->chunk_count * job->chunk_size;
    tile->starts[split_axis] = start;
    tile->counts[split_axis] = get_min_size(job->chunk_size, job->extents[split_axis] - start);
    tile->row_count = tile->counts[split_axis] * job->inner_row_count;
    index /= job->chunk_count;
    for (size_t axis = split_axis; axis--; index /= job->extents[axis])
        tile->starts[axis] = index % job->extents[axis];
}

static void run_tiles(const Job *job, int64_t task, Tile *tile, char *scratch) {
    int64_t end = job->tile_count * (task + 1) / job->task_count;
    for (int64_t index = job->tile_count * task / job->task_count; index < end; index++) {
        select_tile(job, index, tile);
        tile->scratch = scratch;
        job->nest->run_tile(tile);
    }
}

static void run_task(void *context, size_t task) {
    Job *job = context;
    alignas(CACHE_LINE_BYTES) char stack_scratch[STACK_SCRATCH_BYTES];
    char *scratch = job->scratch_bytes <= STACK_SCRATCH_BYTES
                        ? stack_scratch
                        : allocate_memory(job->call, job->scratch_bytes);
    if (!scratch) {
        fail_job(job, FAILURE_MEMORY, 0, job->scratch_bytes);
        return;
    }
    Tile tile;
    tile.buffers = job->call->buffers;
    tile.sizes = job->nest->sizes;
    tile.job = job;
    for (size_t axis = 0; axis < job->rank; axis++) {
        tile.starts[axis] = 0;
        tile.counts[axis] = axis < job->split_axis ? 1 : job->extents[axis];
    }
    if (job->tile_count == 1) {
        tile.row_count = job->chunk_size * job->inner_row_count;
        tile.scratch = scratch;
        job->nest->run_tile(&tile);
    } else {
        run_tiles(job, (int64_t)task, &tile, scratch);
    }
    if (scratch != stack_scratch) job->call->allocator->Free(job->call->allocator, scratch);
}

static void divide_job(Job *job) {
    int64_t max_row_count = get_max_size(TILE_ELEMENTS / get_max_size(job->nest->row_elements, 1),
                                         get_max_size(job->nest->min_row_count, 1));
    size_t axis = job->rank - 1;
    for (job->inner_row_count = 1; axis && job->inner_row_count * job->extents[axis] <= max_row_count; axis--)
        job->inner_row_count *= job->extents[axis];
    job->split_axis = axis;
    job->chunk_size = get_min_size(max_row_count / job->inner_row_count, job->extents[axis]);
    job->chunk_count = (job->extents[axis] + job->chunk_size - 1) / job->chunk_size;
    job->tile_count = job->chunk_count * count_elements(job->extents, axis);
}

static void report_failure(Call *call, const Job *job) {
    int64_t index = job->failure_values[0], size = job->failure_values[1];
    switch (job->failure) {
    case FAILURE_NONE: break;
    case FAILURE_MEMORY: fail_call(call, "cannot allocate %" PRId64 " bytes of scratch memory", size); break;
    case FAILURE_DIVISION: fail_call(call, "integer division by zero"); break;
    case FAILURE_INDEX:
        fail_call(call, "the index %" PRId64 " is out of bounds for an axis of size %" PRId64, index, size);
    }
}

// `extents` are those of the tiled axes, of which there is at least one.
HELPER void run_nest(Call *call, const Nest *nest, const int64_t *extents, size_t rank) {
    int64_t row_count = count_elements(extents, rank), cost = multiply_sizes(row_count, nest->row_cost);
    if (call->status || !cost) return;
    Job job = {.call = call,
               .nest = nest,
               .extents = extents,
               .rank = rank,
               .chunk_size = row_count,
               .inner_row_count = 1,
               .tile_count = 1};
    if (multiply_sizes(row_count, get_max_size(nest->row_elements, 1)) > TILE_ELEMENTS) divide_job(&job);
    job.scratch_bytes = multiply_sizes(nest->row_bytes, job.chunk_size * job.inner_row_count) +
                        nest->scratch_count * CACHE_LINE_BYTES;
    if (job.scratch_bytes > STACK_SCRATCH_BYTES && !open_allocator(call)) return;
    job.task_count = get_min_size(get_min_size(job.tile_count, MAX_TASK_COUNT), cost / MIN_TASK_COST);
    if (job.task_count > 1) {
        call->status =
            api->KernelContext_ParallelFor(call->context, run_task, (size_t)job.task_count, 0, &job);
    } else {
        job.task_count = 1;
        run_task(&job, 0);
    }
    if (job.failure) report_failure(call, &job);
}

// The description of a kernel, from which its custom operator is created.
typedef struct {
    const char *name;
    void (*run)(Call *call);
    size_t input_count, output_count, buffer_count;
    const ONNXTensorElementDataType *types; // of the inputs, then of the outputs
} Kernel;

// The operator that checks the library does so when a session is created. Its result is unused.
static void run_library_check(Call *call) {
    allocate_output(call, 0, SIZES(0));
}

static const ONNXTensorElementDataType library_check_types[] = {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT};
