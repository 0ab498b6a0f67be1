#include "backend/vector_clock.h"

StreamClocks stream_clocks_new(Arena *arena, int stream_count) {
    StreamClocks clocks = {
        .arena = arena, .stream_count = stream_count, .current = NEW_ARRAY(arena, VectorClock, stream_count)};
    VectorClock zero = NEW_ARRAY(arena, uint32_t, stream_count);
    for (int i = 0; i < stream_count; i++) clocks.current[i] = zero;
    return clocks;
}

VectorClock stream_clocks_record_wait(StreamClocks *clocks, int stream, int sender, uint32_t position,
                                      VectorClock sender_clock) {
    uint32_t *merged = CLONE(clocks->arena, clocks->current[stream], clocks->stream_count);
    for (int i = 0; i < clocks->stream_count; i++) merged[i] = MAX(merged[i], sender_clock[i]);
    merged[sender] = MAX(merged[sender], position);
    return clocks->current[stream] = merged;
}
