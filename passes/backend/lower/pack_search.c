// Backtracking search that fills the workspace from offset 0 upwards. Time is divided into sections, the
// maximal sets of buffers that are live at once. Each unplaced buffer has a lower bound on its offset. The
// search selects a section at a local minimum of those bounds, and either places one of its buffers at the
// bound, or decides that this buffer lies on top of another unplaced one.
//
// It backtracks if a section's unplaced buffers exceed the space above its bound, and solves buffers that no
// longer overlap in time independently. Both ideas are from Moffitt, "MiniMalloc" (ASPLOS 2023). Sections
// that caused failures are selected first, and the search restarts with other buffer orders.
#include "backend/lower/pack_search.h"

#include "ir/symbolic/sym.h"

#include <math.h>

// Bounds the recursion, and so the stack.
constexpr int MAX_DEPTH = 4000;
// The number of failures before a restart is this times the Luby sequence.
constexpr int64_t RESTART_FAILURES = 200;
// The maximum relative noise on a buffer's priority.
constexpr double PRIORITY_NOISE = 0.3;

// Restarts cycle through these rules for selecting a section, since each solves other problems quickly.
typedef enum { SELECT_FEWEST_ALTERNATIVES, SELECT_LOWEST, SELECT_TIGHTEST, SELECTION_COUNT } Selection;

typedef struct {
    int64_t offset;     // a lower bound until it is placed
    bool is_placed;     // `offset` is final
    bool needs_support; // it lies directly on top of a buffer that is still unplaced
} ItemState;

typedef struct {
    ItemState state;
    uint32_t begin, end; // its sections, half-open
    int64_t bytes;       // aligned
    int64_t max_offset;  // the highest offset at which it ends within the capacity
    double priority;     // higher priorities are tried first
} Item;

typedef struct {
    Item *begin, *end; // half-open, in ascending order of their first section
} ItemRange;

typedef struct {
    int64_t min_offset;       // the lowest bound of its unplaced buffers
    int64_t unplaced_bytes;   // their total size
    uint32_t candidate_count; // those that can be placed at `min_offset`
    bool is_deferred;         // one of them extends into a section with a lower `min_offset`
    double failure_count;     // the number of times that it overflowed since the restart
} Section;

typedef struct {
    Item *item;
    ItemState state;
} UndoEntry;

typedef struct {
    Arena *arena;
    Section *sections;
    VEC(UndoEntry) undo_log;
    int64_t capacity, min_capacity; // the highest and the lowest limit on the aligned end of a buffer
    int64_t step_budget;            // for the whole search
    int64_t failure_budget;         // until the next restart
    Selection selection;            // until the next restart
    uint64_t random_state;
} Search;

#define EACH_UNPLACED(item, range)                               \
    for (Item *item = (range).begin; item < (range).end; item++) \
        if (!item->state.is_placed)

static void set_state(Search *search, Item *item, ItemState state) {
    PUSH(search->arena, search->undo_log, (UndoEntry){.item = item, .state = item->state});
    item->state = state;
}

static void undo_changes(Search *search, size_t kept_count) {
    while (search->undo_log.count > kept_count) {
        UndoEntry entry = POP(search->undo_log);
        entry.item->state = entry.state;
    }
}

static bool items_overlap(const Item *a, const Item *b) {
    return a != b && a->begin < b->end && b->begin < a->end;
}

static void place_item(Search *search, ItemRange range, Item *placed) {
    int64_t end_offset = placed->state.offset + placed->bytes;
    set_state(search, placed, (ItemState){.offset = placed->state.offset, .is_placed = true});
    EACH_UNPLACED(item, range)
    if (items_overlap(item, placed) && item->state.offset <= end_offset)
        set_state(search, item, (ItemState){.offset = end_offset});
}

// Raises `raised` to the lowest end of an unplaced buffer below it. Returns false if it then cannot fit.
static bool raise_item(Search *search, ItemRange range, Item *raised) {
    int64_t offset = INT64_MAX;
    EACH_UNPLACED(item, range)
    if (items_overlap(item, raised)) offset = MIN(offset, item->state.offset + item->bytes);
    search->step_budget -= range.end - range.begin;
    set_state(search, raised, (ItemState){.offset = offset, .needs_support = true});
    return offset <= raised->max_offset;
}

// Recomputes the sections of `range`, which end at `end`. Returns false if one overflows.
static bool update_sections(Search *search, ItemRange range, Section *end) {
    Section *sections = search->sections, *begin = sections + range.begin->begin;
    bool fits = true;
    for (Section *section = begin; section < end; section++)
        *section = (Section){.min_offset = INT64_MAX, .failure_count = section->failure_count};
    search->step_budget -= 4 * (range.end - range.begin) + (end - begin);
    EACH_UNPLACED(item, range) {
        int64_t offset = item->state.offset, bytes = item->bytes;
        fits &= offset <= item->max_offset;
        search->step_budget -= item->end - item->begin;
        for (Section *section = sections + item->begin, *last = sections + item->end; section < last;
             section++) {
            section->min_offset = MIN(section->min_offset, offset);
            section->unplaced_bytes += bytes;
        }
    }
    for (Section *section = begin; section < end; section++) {
        if (section->min_offset + section->unplaced_bytes <= search->capacity) continue;
        section->failure_count++;
        fits = false;
    }
    return fits;
}

static void count_candidates(Search *search, ItemRange range) {
    EACH_UNPLACED(item, range) {
        Section *begin = search->sections + item->begin, *end = search->sections + item->end;
        int64_t offset = item->state.offset;
        uint32_t match_count = 0;
        for (Section *section = begin; section < end; section++) match_count += section->min_offset == offset;
        search->step_budget -= end - begin;
        for (Section *section = begin; match_count && section < end; section++) {
            if (section->min_offset != offset) continue;
            section->candidate_count += !item->state.needs_support;
            section->is_deferred |= match_count < end - begin;
        }
    }
}

static double score_section(const Search *search, const Section *section) {
    double slack =
        (double)(search->capacity - section->min_offset - section->unplaced_bytes) / (double)search->capacity;
    if (search->selection == SELECT_LOWEST) return (double)section->min_offset + slack;
    double alternatives_per_failure = (section->candidate_count + (slack > 0)) / (1 + section->failure_count);
    return alternatives_per_failure * (search->selection == SELECT_TIGHTEST ? slack + 0.01 : 1);
}

// Returns the section with the lowest score. The lowest section is never deferred.
static const Section *select_section(const Search *search, const Section *begin, const Section *end) {
    const Section *best = nullptr;
    double best_score = INFINITY;
    for (const Section *section = begin; section < end; section++) {
        if (section->is_deferred) continue;
        double score = score_section(search, section);
        if (score >= best_score) continue;
        best = section;
        best_score = score;
    }
    return best;
}

// Returns the buffer to decide on. Sets `*is_forced` if placing it loses no solution.
static Item *select_item(Search *search, ItemRange range, uint32_t section_end, bool *is_forced) {
    count_candidates(search, range);
    const Section *section =
        select_section(search, search->sections + range.begin->begin, search->sections + section_end);
    uint32_t index = (uint32_t)(section - search->sections);
    Item *best = nullptr;
    EACH_UNPLACED(item, range) {
        if (item->begin > index || item->end <= index || item->state.offset != section->min_offset) continue;
        // A buffer that is live throughout can be moved below all others.
        *is_forced = !item->state.needs_support && item->begin == range.begin->begin &&
                     item->end == section_end && item->max_offset + item->bytes == search->min_capacity;
        if (*is_forced || item->state.needs_support) return item;
        if (!best || item->priority > best->priority) best = item;
    }
    return best;
}

static bool solve_range(Search *search, ItemRange range, int depth);

// Places a set of buffers that overlap transitively. After a failure, the caller must undo the changes.
static bool solve_component(Search *search, ItemRange range, uint32_t section_end, int depth) {
    if (depth > MAX_DEPTH) search->failure_budget = 0;
    while (search->step_budget > 0 && search->failure_budget > 0) {
        cancellation_check();
        if (!update_sections(search, range, search->sections + section_end)) break;
        bool is_forced = false;
        Item *item = select_item(search, range, section_end, &is_forced);
        if (!item->state.needs_support) {
            size_t undo_count = search->undo_log.count;
            place_item(search, range, item);
            if (solve_range(search, range, depth + 1)) return true;
            undo_changes(search, undo_count);
        }
        if (is_forced || !raise_item(search, range, item)) break;
    }
    search->failure_budget--;
    return false;
}

// Places the unplaced buffers of `range`, one independent component at a time.
static bool solve_range(Search *search, ItemRange range, int depth) {
    ItemRange component = {};
    uint32_t section_end = 0;
    EACH_UNPLACED(item, range) {
        if (component.begin && item->begin >= section_end) {
            TRY(solve_component(search, component, section_end, depth));
            component.begin = nullptr;
        }
        component = (ItemRange){.begin = component.begin ? component.begin : item, .end = item + 1};
        section_end = MAX(section_end, item->end);
    }
    return !component.begin || solve_component(search, component, section_end, depth);
}

// Returns a number in [0, 1) from a linear congruential generator with a fixed seed.
static double draw_random(Search *search) {
    search->random_state = search->random_state * 6364136223846793005U + 1442695040888963407U;
    return (double)(search->random_state >> 11) / 0x1p53;
}

// Alternates between orders by area, by lifetime and by size, each with random noise.
static void assign_priorities(Search *search, ItemRange range, uint64_t round) {
    EACH_UNPLACED(item, range) {
        double length = item->end - item->begin, bytes = (double)item->bytes;
        double priorities[] = {length * bytes, length, bytes};
        item->priority =
            priorities[round % COUNT_OF(priorities)] * (1 + PRIORITY_NOISE * draw_random(search));
    }
}

// Returns term `index`, from 1, of the Luby sequence 1, 1, 2, 1, 1, 2, 4, ...
static int64_t compute_luby_term(uint64_t index) {
    uint64_t power = 1;
    while (2 * power <= index) power *= 2;
    return index == 2 * power - 1 ? (int64_t)power : compute_luby_term(index - power + 1);
}

// Sets the sections of each item, and returns their count. A section starts with the first buffer that
// starts after another one has ended.
static uint32_t assign_sections(Item *items, Lifetimes lifetimes, Arena *scratch) {
    Lifetime **by_end = pack_sort_by_end(lifetimes, scratch);
    size_t ended_count = 0;
    uint32_t section = 0;
    for (size_t i = 0; i < lifetimes.count; i++) {
        bool has_ended = false;
        for (; by_end[ended_count]->last < lifetimes.items[i].first; ended_count++, has_ended = true)
            items[by_end[ended_count] - lifetimes.items].end = section + 1;
        items[i].begin = section += has_ended;
    }
    for (; ended_count < lifetimes.count; ended_count++)
        items[by_end[ended_count] - lifetimes.items].end = section + 1;
    return section + 1;
}

static bool solve_with_restarts(Search *search, ItemRange range, uint32_t section_count) {
    // An attempt that fails within its failure budget has tried every alternative.
    for (uint64_t restart = 0; search->step_budget > 0 && search->failure_budget <= 0; restart++) {
        uint64_t round = restart / SELECTION_COUNT;
        undo_changes(search, 0);
        assign_priorities(search, range, round);
        for (uint32_t i = 0; i < section_count; i++) search->sections[i].failure_count = 0;
        search->selection = (Selection)(restart % SELECTION_COUNT);
        search->failure_budget = RESTART_FAILURES * compute_luby_term(round + 1);
        if (solve_range(search, range, 0)) return true;
    }
    return false;
}

bool pack_search_offsets(Lifetimes lifetimes, int64_t alignment, int64_t capacity, int64_t *step_budget,
                         Arena *scratch) {
    // Each offset is a sum of aligned sizes, and so a multiple of their greatest common divisor.
    int64_t unit = 0;
    EACH (lifetime, lifetimes) {
        MATCH(lifetime->bytes <= capacity);
        unit = sym_compute_gcd(unit, pack_align_up(lifetime->bytes, alignment));
    }
    MATCH(unit);
    Search search = {.arena = scratch, .min_capacity = INT64_MAX, .step_budget = *step_budget};
    Item *items = NEW_ARRAY(scratch, Item, lifetimes.count);
    for (size_t i = 0; i < lifetimes.count; i++) {
        int64_t bytes = lifetimes.items[i].bytes;
        items[i] = (Item){.state.is_placed = !bytes,
                          .bytes = pack_align_up(bytes, alignment),
                          .max_offset = (capacity - bytes) / unit * unit};
        if (!bytes) continue;
        search.capacity = MAX(search.capacity, items[i].max_offset + items[i].bytes);
        search.min_capacity = MIN(search.min_capacity, items[i].max_offset + items[i].bytes);
    }
    uint32_t section_count = assign_sections(items, lifetimes, scratch);
    search.sections = NEW_ARRAY(scratch, Section, section_count);
    bool is_solved = solve_with_restarts(&search, (ItemRange){.begin = items, .end = items + lifetimes.count},
                                         section_count);
    *step_budget = search.step_budget;
    MATCH(is_solved);
    for (size_t i = 0; i < lifetimes.count; i++) lifetimes.items[i].offset = items[i].state.offset;
    return true;
}
