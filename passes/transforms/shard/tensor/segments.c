// Divides the dimensions of a region into segments, and the segments among the devices.
//
// Boundaries are propagated along the links until each link maps whole segments to whole segments. A device
// then takes the same fraction of every segment, so corresponding indices are on the same device.
#include "transforms/shard/tensor/plan.h"

// These limits keep the time linear. A packed projection has 3 segments, and needs a few iterations.
constexpr size_t MAX_SEGMENTS = 256;
constexpr int MAX_ITERATIONS = 32;

typedef struct {
    Arena *arena;     // owns the segments
    bool has_changed; // in this iteration
    bool has_failed;  // a boundary lies inside an indivisible unit, or there are too many
} Segmenter;

typedef void LinkVisitor(Segmenter *segmenter, const FactorLink *link, Dimension *major, Dimension *minor);

Dimension *member_get_dimension(const Member *member, int index) {
    Dimension *dimension = &member->dimensions[index];
    for (; dimension->parent; dimension = dimension->parent)
        if (dimension->parent->parent) dimension->parent = dimension->parent->parent;
    return dimension;
}

// Returns the segment that contains `position`, which must be an index of `dimension`.
static Segment *find_segment(const Dimension *dimension, int64_t position) {
    Segment *segment = dimension->segments.items;
    while (segment->stop <= position) segment++;
    return segment;
}

static void add_boundary(Segmenter *segmenter, Dimension *dimension, int64_t position) {
    if (position >= dimension->size || find_segment(dimension, position)->start == position) return;
    segmenter->has_failed |= dimension->segments.count == MAX_SEGMENTS;
    if (segmenter->has_failed) return;
    PUSH(segmenter->arena, dimension->segments, (Segment){});
    Segment *segment = find_segment(dimension, position);
    memmove(segment + 1, segment, (size_t)(&LAST(dimension->segments) - segment) * sizeof *segment);
    segment[0].stop = segment[1].start = position;
    segmenter->has_changed = true;
}

static void propagate_boundaries(Segmenter *segmenter, const FactorLink *link, Dimension *major,
                                 Dimension *minor) {
    int64_t length = minor->size * link->inner;
    for (int64_t repeat = 0; repeat < link->outer && !segmenter->has_failed; repeat++) {
        int64_t base = link->offset + repeat * length;
        add_boundary(segmenter, major, base + length);
        for (size_t i = 0; i < minor->segments.count; i++)
            add_boundary(segmenter, major, base + minor->segments.items[i].start * link->inner);
        for (size_t i = 0; i < major->segments.count; i++) {
            int64_t position = major->segments.items[i].start - base;
            if (position <= 0 || position >= length) continue;
            segmenter->has_failed |= position % link->inner != 0;
            add_boundary(segmenter, minor, position / link->inner);
        }
    }
}

// Marks the key and value heads of a repeat, and all that corresponds to them, as shared. Fails if that
// includes the query heads.
static void propagate_sharing(Segmenter *segmenter, const FactorLink *link, Dimension *major,
                              Dimension *minor) {
    for (int64_t repeat = 0; repeat < link->outer; repeat++) {
        EACH (part, minor->segments) {
            Segment *whole =
                find_segment(major, link->offset + (repeat * minor->size + part->start) * link->inner);
            if (link->is_repeat) {
                segmenter->has_failed |= whole->is_shared;
                segmenter->has_changed |= !part->is_shared;
                part->is_shared = true;
            } else if (whole->is_shared != part->is_shared) {
                whole->is_shared = part->is_shared = segmenter->has_changed = true;
            }
        }
    }
}

static bool iterate_to_fixed_point(const Region *region, Arena *arena, LinkVisitor *visit) {
    Segmenter segmenter = {.arena = arena, .has_changed = true};
    for (int iteration = 0; iteration < MAX_ITERATIONS && segmenter.has_changed; iteration++) {
        cancellation_check();
        segmenter.has_changed = false;
        EACH (member, region->members) {
            EACH (link, (*member)->factor->links) {
                visit(&segmenter, link, member_get_dimension(*member, link->major),
                      member_get_dimension(*member, link->minor));
                MATCH(!segmenter.has_failed);
            }
        }
    }
    return !segmenter.has_changed;
}

// Returns the greatest common divisor of the segment lengths, or 1 if there is no segment.
static int64_t compute_unit_count(const Region *region, bool includes_shared) {
    int64_t unit_count = 0;
    EACH (member, region->members)
        for (size_t i = 0; i < (*member)->factor->sizes.count; i++)
            EACH (segment, (*member)->dimensions[i].segments)
                if (includes_shared || !segment->is_shared)
                    unit_count = sym_compute_gcd(unit_count, segment->stop - segment->start);
    return MAX(unit_count, 1);
}

// Query heads can be divided further only if a unit has a single KV head.
static bool has_single_head_units(const Region *region) {
    EACH (member, region->members) {
        EACH (link, (*member)->factor->links) {
            if (!link->is_repeat) continue;
            const Dimension *kv_heads = member_get_dimension(*member, link->minor);
            MATCH(kv_heads->size == region->unit_count);
        }
    }
    return true;
}

void region_find_segments(Region *region, Arena *arena) {
    EACH (member, region->members) {
        for (size_t i = 0; i < (*member)->factor->sizes.count; i++) {
            Dimension *dimension = &(*member)->dimensions[i];
            if (!dimension->parent) PUSH(arena, dimension->segments, (Segment){.stop = dimension->size});
        }
    }
    region->unit_count = region->subunit_count = 1;
    if (!iterate_to_fixed_point(region, arena, propagate_boundaries)) {
        region->rejection = "its axis is split into parts that do not align, or into too many";
        return;
    }
    region->unit_count = compute_unit_count(region, true);
    if (has_single_head_units(region) && iterate_to_fixed_point(region, arena, propagate_sharing))
        region->subunit_count = MAX(compute_unit_count(region, false) / region->unit_count, 1);
    if (region->unit_count * region->subunit_count < 2)
        region->rejection = "its axis has only one head or quantisation block";
}

static UnitRange divide_units(int64_t unit_count, int64_t device, int64_t device_count) {
    int64_t start = device * unit_count / device_count;
    return (UnitRange){.total = unit_count,
                       .start = start,
                       .stored = (unit_count + device_count - 1) / device_count,
                       .owned = (device + 1) * unit_count / device_count - start};
}

UnitRange region_get_units(const Region *region, const Segment *segment, int64_t device,
                           int64_t device_count) {
    UnitRange units = divide_units(region->unit_count, device, device_count);
    int64_t replica_count = device_count / region->unit_count;
    if (segment->is_shared || replica_count < 2) return units;
    // The devices that store the same KV head divide its query heads. A surplus device owns none.
    int64_t first_replica = (units.start * device_count + units.total - 1) / units.total,
            replica = device - first_replica;
    UnitRange subunits = divide_units(region->subunit_count, MIN(replica, replica_count - 1), replica_count);
    subunits.start += units.start * subunits.total;
    subunits.total *= units.total;
    if (replica >= replica_count) subunits.owned = 0;
    return subunits;
}

int64_t member_count_local_indices(const Member *member, int index, int64_t position, int64_t device_count) {
    int64_t count = 0;
    const Dimension *dimension = member_get_dimension(member, index);
    EACH (segment, dimension->segments) {
        if (segment->stop > position) break;
        UnitRange units = region_get_units(member->region, segment, 0, device_count);
        count += (segment->stop - segment->start) / units.total * units.stored;
    }
    return count;
}

int64_t member_get_local_size(const Member *member, int index, int64_t device_count) {
    return member_count_local_indices(member, index, INT64_MAX, device_count);
}

bool member_has_overlap(const Member *member, int index, int64_t device_count) {
    return member_get_local_size(member, index, device_count) * device_count !=
           member->dimensions[index].size;
}
