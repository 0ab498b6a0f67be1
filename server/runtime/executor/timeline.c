#include "executor/timeline.h"

#include "base/clock.h"
#include "base/hash_map.h"
#include "base/json_write.h"
#include "base/vec.h"
#include "formats/json/json_stream.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

typedef struct Record {
    TimelineSlice slice;
    double end_ms;
    struct Record *next;
} Record;

struct Timeline {
    pthread_mutex_t mutex; // guards the list
    Record *first, **end;
    double origin_ms;
};

static void free_records(void *context) {
    for (Record *record = ((Timeline *)context)->first, *next; record; record = next) {
        next = record->next;
        free(record);
    }
}

Timeline *timeline_new(Arena *arena, double origin_ms) {
    Timeline *timeline = NEW(arena, Timeline);
    *timeline =
        (Timeline){.mutex = PTHREAD_MUTEX_INITIALIZER, .end = &timeline->first, .origin_ms = origin_ms};
    return arena_defer(arena, free_records, timeline);
}

void timeline_add_slice(Timeline *timeline, TimelineSlice slice) {
    if (!timeline) return;
    Record *record = arena_check_allocation(malloc(sizeof *record));
    *record = (Record){.slice = slice, .end_ms = clock_get_ms()};
    pthread_mutex_lock(&timeline->mutex);
    *timeline->end = record;
    timeline->end = &record->next;
    pthread_mutex_unlock(&timeline->mutex);
}

// A viewer sorts threads by id, so the host's is 0 and that of stream s is s + 1.
static void open_event(Buffer *out, const char *phase, const char *name, int64_t rank, int64_t track) {
    json_write_newline(out, 1);
    json_write_open(out, '{');
    json_write_string_field(out, "ph", phase);
    json_write_string_field(out, "name", name);
    json_write_integer_field(out, "pid", rank);
    json_write_integer_field(out, "tid", track + 1);
}

static void write_track_name(Buffer *out, const char *key, const TimelineSlice *slice, const char *name) {
    open_event(out, "M", key, slice->rank, slice->track);
    json_write_open_field(out, "args", '{');
    json_write_string_field(out, "name", name);
    json_write_close(out, '}');
    json_write_close(out, '}');
}

static void name_new_track(Buffer *out, HashMap *tracks, const TimelineSlice *slice) {
    const int64_t key[] = {slice->rank, slice->track};
    HashMapEntry *entry = hash_map_get_or_add(tracks, HASH_KEY(key));
    if (entry->value) return;
    entry->value = entry;
    bool is_host = slice->track == TIMELINE_HOST_TRACK;
    if (is_host)
        write_track_name(out, "process_name", slice,
                         arena_printf(tracks->arena, "rank %" PRId64, slice->rank));
    write_track_name(out, "thread_name", slice,
                     is_host ? "host" : arena_printf(tracks->arena, "stream %" PRId64, slice->track));
}

static void write_microseconds_field(Buffer *out, const char *key, double milliseconds) {
    json_write_double_field(out, key, round(milliseconds * 1e6) / 1e3, false);
}

static void write_slice(Buffer *out, const Record *record, double origin_ms) {
    const TimelineSlice *slice = &record->slice;
    open_event(out, "X", slice->name, slice->rank, slice->track);
    json_write_string_field(out, "cat", slice->category);
    write_microseconds_field(out, "ts", slice->start_ms - origin_ms);
    write_microseconds_field(out, "dur", record->end_ms - slice->start_ms);
    json_write_open_field(out, "args", '{');
    json_write_optional_field(out, "op", slice->op);
    json_write_integer_field(out, "sequence", slice->sequence);
    json_write_close(out, '}');
    json_write_close(out, '}');
}

// Unlike getrusage(), this excludes the memory that the parent had when it started the process.
static int64_t read_peak_memory() {
    static constexpr char KEY[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    int64_t kilobytes = 0;
    for (char line[256]; status && !kilobytes && fgets(line, sizeof line, status);)
        if (bytes_start_with(bytes_from_string(line), KEY))
            kilobytes = strtoll(line + strlen(KEY), nullptr, 10);
    if (status) fclose(status);
    return kilobytes * 1024;
}

static void write_peak_memory(Buffer *out, int64_t rank, double origin_ms) {
    open_event(out, "C", "peak resident memory", rank, TIMELINE_HOST_TRACK);
    write_microseconds_field(out, "ts", clock_get_ms() - origin_ms);
    json_write_open_field(out, "args", '{');
    json_write_integer_field(out, "bytes", read_peak_memory());
    json_write_close(out, '}');
    json_write_close(out, '}');
}

static Buffer *open_trace(Arena *arena) {
    Buffer *out = buffer_new(arena);
    json_write_open(out, '{');
    json_write_open_field(out, "traceEvents", '[');
    return out;
}

static Bytes close_trace(Buffer *out) {
    json_write_close(out, ']');
    json_write_close(out, '}');
    buffer_append_char(out, '\n');
    return buffer_get_bytes(out);
}

Bytes timeline_format(Arena *arena, const Timeline *timeline, int64_t process_rank) {
    Buffer *out = open_trace(arena);
    HashMap tracks = hash_map_new(arena);
    write_peak_memory(out, process_rank, timeline->origin_ms);
    for (const Record *record = timeline->first; record; record = record->next) {
        name_new_track(out, &tracks, &record->slice);
        write_slice(out, record, timeline->origin_ms);
    }
    return close_trace(out);
}

static bool copy_event(void *out, const json_t *event, size_t) {
    json_write_newline(out, 1);
    json_write_tree(out, event);
    return true;
}

bool timeline_merge(Arena *arena, const Bytes *parts, size_t count, Bytes *merged, Error *error) {
    *merged = *parts;
    if (count == 1) return true;
    Buffer *out = open_trace(arena);
    for (size_t i = 0; i < count; i++)
        TRY(json_stream_read_object(arena, parts[i], "traceEvents", copy_event, out, &(json_t *){}, error));
    *merged = close_trace(out);
    return true;
}
