// Groups stages into nests. Two stages can run one tile at a time if their extents on the tiled axes are
// equal, because an operation is read at the indices at which it is written. A Load may read any element, so
// it must be in a later nest than the stages that write its buffer.
#include "backend/codegen/program.h"

// As TILE_ELEMENTS in library/tiles.h.
constexpr double TILE_ELEMENT_COUNT = 1024;
// A larger stage does not join a nest that has only one tile, since that runs on one thread.
constexpr double MAX_UNTILED_ELEMENT_COUNT = 65536;

// Adds `stage` to `nest`, unless that leaves fewer axes to tile than either has without the other. The last
// axis is rarely tiled, and does not count.
static bool join_nest(Program *program, Nest *nest, Stage *stage) {
    int max_rank = MIN(nest->tiled_rank, stage->max_tiled_rank), rank = 0;
    bool has_tiles = false;
    for (; rank < max_rank && stage->extents[rank] == nest->stages.items[0]->extents[rank]; rank++)
        has_tiles |= stage->extents[rank] != program->one;
    MATCH(rank >= MIN(max_rank, program->rank - 1));
    MATCH(has_tiles || program_estimate_count(program, stage->extents, 0) <= MAX_UNTILED_ELEMENT_COUNT);
    nest->tiled_rank = rank;
    PUSH(program->arena, nest->stages, stage);
    return true;
}

static Nest *get_later_nest(Nest *a, Nest *b) {
    return !a || (b && b->index > a->index) ? b : a;
}

static Nest *choose_nest(Program *program, Stage *stage) {
    bool reads_target = stage->kind == STAGE_ACCUMULATE || stage->kind == STAGE_DIVIDE_LENGTH;
    Nest *producer = reads_target ? stage->target.buffer->last_nest : nullptr;
    size_t min_index = 0;
    EACH (input, stage->inputs) {
        Nest *writer = input->view.buffer ? input->view.buffer->last_nest : nullptr;
        bool is_load = !input->source->view.buffer || input->source == stage->root;
        if (writer && is_load) min_index = MAX(min_index, writer->index + 1);
        producer = get_later_nest(producer, writer);
    }
    if (producer && producer->index >= min_index && join_nest(program, producer, stage)) return producer;
    if (program->nests.count > min_index && join_nest(program, LAST(program->nests), stage))
        return LAST(program->nests);
    Nest *nest = NEW(program->arena, Nest);
    *nest = (Nest){.index = program->nests.count, .tiled_rank = stage->max_tiled_rank};
    PUSH(program->arena, nest->stages, stage);
    PUSH(program->arena, program->nests, nest);
    return nest;
}

static void record_access(KernelBuffer *buffer, const Nest *nest) {
    if (buffer && buffer->kind == BUFFER_SCRATCH && buffer->last_nest && buffer->last_nest != nest)
        buffer->kind = BUFFER_TEMPORARY;
}

const Stage *nest_find_largest_stage(const Program *program, const Nest *nest) {
    const Stage *largest = nest->stages.items[0];
    EACH (stage, nest->stages)
        if (program_estimate_count(program, (*stage)->extents, 0) >
            program_estimate_count(program, largest->extents, 0))
            largest = *stage;
    return largest;
}

// The C compiler unrolls a loop with a constant trip count, so short inner axes are not tiled.
static void keep_constant_axes(const Program *program, Nest *nest) {
    Sizes extents = nest_find_largest_stage(program, nest)->extents;
    while (nest->tiled_rank && sym_is_constant(extents[nest->tiled_rank - 1]) &&
           program_estimate_count(program, extents, nest->tiled_rank - 1) <= TILE_ELEMENT_COUNT)
        nest->tiled_rank--;
}

void program_create_nests(Program *program) {
    EACH (entry, program->stages) {
        Stage *stage = *entry;
        Nest *nest = choose_nest(program, stage);
        KernelBuffer *target = stage->target.buffer;
        EACH (input, stage->inputs) record_access(input->view.buffer, nest);
        record_access(target, nest);
        target->last_nest = get_later_nest(target->last_nest, nest);
    }
    EACH (nest, program->nests) keep_constant_axes(program, *nest);
}
