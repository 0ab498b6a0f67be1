// Tests static memory packing, and the occupancy map that orders the reuse of packed memory.
#include "support.h"

#include "backend/lower/pack.h"
#include "backend/occupancy.h"

#define LIFETIMES(...) \
    ((Lifetimes){.items = (Lifetime[]){__VA_ARGS__}, .count = COUNT_OF(((Lifetime[]){__VA_ARGS__}))})

// Returns a number below `bound` from a linear congruential generator, which is the same on every platform.
static uint32_t generate_random_index(uint64_t *seed, uint32_t bound) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 33) % bound;
}

// Packs `lifetimes` with the peak as the target, asserts that the offsets are aligned and that live buffers
// are disjoint, and returns the packed size.
static int64_t pack_and_verify(Lifetimes lifetimes, int64_t alignment, Arena *arena) {
    int64_t target_bytes = pack_find_peak(lifetimes, alignment, arena).bytes, step_budget = 10'000;
    int64_t packed_bytes = pack_lifetimes(lifetimes, alignment, target_bytes, &step_budget, arena),
            max_end = 0;
    EACH (a, lifetimes) {
        assert_true(a->offset >= 0);
        assert_int_equal(a->offset % alignment, 0);
        max_end = MAX(max_end, a->offset + a->bytes);
        for (const Lifetime *b = a + 1; b < lifetimes.items + lifetimes.count && b->first <= a->last; b++)
            assert_true(MAX(a->offset, b->offset) >= MIN(a->offset + a->bytes, b->offset + b->bytes));
    }
    assert_int_equal(packed_bytes, max_end);
    return packed_bytes;
}

static void test_empty_list_needs_no_memory(void **state) {
    assert_int_equal(pack_and_verify((Lifetimes){}, 64, *state), 0);
    assert_int_equal(pack_find_peak((Lifetimes){}, 1, *state).bytes, 0);
}

static void test_live_buffers_do_not_overlap(void **state) {
    Lifetimes lifetimes = LIFETIMES({1, 5, 10}, {2, 4, 30}, {3, 6, 20});
    assert_int_equal(pack_and_verify(lifetimes, 1, *state), 60);
}

static void test_lifetime_includes_last_position(void **state) {
    assert_int_equal(pack_and_verify(LIFETIMES({1, 2, 8}, {2, 3, 8}), 1, *state), 16);
    assert_int_equal(pack_and_verify(LIFETIMES({1, 2, 8}, {3, 4, 8}), 1, *state), 8);
}

static void test_offsets_are_aligned(void **state) {
    // The highest buffer is not padded.
    assert_int_equal(pack_and_verify(LIFETIMES({1, 1, 1}, {1, 1, 1}, {1, 1, 1}), 64, *state), 129);
    assert_int_equal(pack_and_verify(LIFETIMES({1, 1, 25}, {1, 1, 24}), 24, *state), 72);
    assert_int_equal(pack_align_up(0, 64), 0);
    assert_int_equal(pack_align_up(64, 64), 64);
    assert_int_equal(pack_align_up(65, 64), 128);
}

static void test_chain_alternates_between_two_buffers(void **state) {
    Lifetimes lifetimes = {};
    for (uint32_t i = 0; i < 100; i++)
        PUSH(*state, lifetimes, (Lifetime){.first = i, .last = i + 1, .bytes = 256});
    assert_int_equal(pack_and_verify(lifetimes, 64, *state), 512);
}

static void test_small_buffers_reuse_large_dead_buffer(void **state) {
    Lifetimes lifetimes = LIFETIMES({1, 2, 100}, {1, 9, 10}, {3, 5, 60}, {4, 6, 40});
    assert_int_equal(pack_and_verify(lifetimes, 1, *state), 110);
}

static void test_later_round_improves_on_largest_first(void **state) {
    // Largest first puts both ends of this chain at offset 0, and then needs 7 bytes.
    Lifetimes lifetimes = LIFETIMES({1, 2, 3}, {2, 3, 2}, {3, 4, 2}, {4, 5, 3});
    assert_int_equal(pack_and_verify(lifetimes, 1, *state), 5);
}

static void test_peak_counts_only_live_buffers(void **state) {
    Lifetimes lifetimes = LIFETIMES({1, UINT32_MAX, 1}, {2, 3, 10}, {3, 4, 100}, {4, 4, 1000}, {5, 6, 500});
    assert_int_equal(pack_find_peak(lifetimes, 1, *state).bytes, 1101);
    assert_int_equal(pack_find_peak(lifetimes, 1, *state).position, 4);
}

static void test_long_lived_buffers_are_reused_beyond_conflict_budget(void **state) {
    // A sliding window of 1000 live buffers has too many conflicts for first fit alone.
    constexpr uint32_t window_size = 1000;
    Lifetimes lifetimes = {};
    for (uint32_t i = 0; i < 4 * window_size; i++)
        PUSH(*state, lifetimes, (Lifetime){.first = i, .last = i + window_size - 1, .bytes = 64});
    assert_int_equal(pack_find_peak(lifetimes, 1, *state).bytes, 64 * window_size);
    assert_true(pack_and_verify(lifetimes, 64, *state) <= 2 * 64 * window_size);
}

static int64_t compute_peak_by_brute_force(Lifetimes lifetimes) {
    int64_t peak_bytes = 0;
    EACH (starting, lifetimes) {
        int64_t live_bytes = 0;
        EACH (other, lifetimes)
            if (other->first <= starting->first && starting->first <= other->last) live_bytes += other->bytes;
        peak_bytes = MAX(peak_bytes, live_bytes);
    }
    return peak_bytes;
}

static void test_random_lifetimes_pack_without_overlap(void **state) {
    const int64_t alignments[] = {1, 3, 64, 4096};
    Arena *arena = arena_new_child(*state);
    uint64_t seed = 1;
    for (size_t trial = 0; trial < 200; trial++, arena_clear(arena)) {
        // The large trials exceed the conflict budget.
        uint32_t buffer_count = trial % 51 ? 1 + generate_random_index(&seed, 60) : 2000, position = 0;
        int64_t alignment = alignments[trial % COUNT_OF(alignments)], total_bytes = 0;
        Lifetimes lifetimes = {};
        for (uint32_t i = 0; i < buffer_count; i++) {
            position += generate_random_index(&seed, 3);
            uint32_t last = generate_random_index(&seed, 20)
                                ? position + generate_random_index(&seed, buffer_count)
                                : UINT32_MAX;
            int64_t bytes = 50 * (int64_t)generate_random_index(&seed, 100);
            PUSH(arena, lifetimes, (Lifetime){.first = position, .last = last, .bytes = bytes});
            total_bytes += pack_align_up(bytes, alignment);
        }
        int64_t peak_bytes = compute_peak_by_brute_force(lifetimes);
        int64_t packed_bytes = pack_and_verify(lifetimes, alignment, arena);
        assert_int_equal(pack_find_peak(lifetimes, 1, arena).bytes, peak_bytes);
        assert_true(peak_bytes <= packed_bytes && packed_bytes <= total_bytes);
    }
}

// Assigns a range to the owner whose bit is in `*owner`, and returns the union of the evicted owners' bits.
static uint64_t assign_range(Occupancy *occupancy, int64_t start, int64_t end, uint64_t *owner) {
    uint64_t evicted_bits = 0;
    occupancy_assign_range(occupancy, start, end, owner);
    EACH (evicted, occupancy->evicted) evicted_bits |= *(uint64_t *)*evicted;
    return evicted_bits;
}

static void test_adjacent_and_empty_ranges_evict_nothing(void **state) {
    Occupancy *occupancy = occupancy_new(*state);
    uint64_t a = 1, b = 2, c = 4;
    assert_int_equal(assign_range(occupancy, 0, 10, &a), 0);
    assert_int_equal(assign_range(occupancy, 10, 20, &b), 0);
    assert_int_equal(assign_range(occupancy, 5, 5, &c), 0);
    assert_int_equal(assign_range(occupancy, 0, 20, &c), a | b);
}

static void test_partial_overlap_keeps_remainders(void **state) {
    Occupancy *occupancy = occupancy_new(*state);
    uint64_t a = 1, b = 2, c = 4;
    assert_int_equal(assign_range(occupancy, 0, 30, &a), 0);
    assert_int_equal(assign_range(occupancy, 10, 20, &b), a);
    assert_int_equal(assign_range(occupancy, 10, 20, &c), b);
    assert_int_equal(assign_range(occupancy, 9, 10, &b), a);
    assert_int_equal(assign_range(occupancy, 20, 21, &b), a);
}

static void test_random_ranges_match_per_byte_model(void **state) {
    constexpr uint32_t byte_count = 200;
    Occupancy *occupancy = occupancy_new(*state);
    uint64_t owners[64], owner_by_byte[byte_count] = {}, seed = 2;
    for (size_t i = 0; i < COUNT_OF(owners); i++) owners[i] = UINT64_C(1) << i;
    for (size_t step = 0; step < 5000; step++) {
        uint32_t start = generate_random_index(&seed, byte_count), length = generate_random_index(&seed, 40);
        uint32_t end = MIN(start + length, byte_count);
        uint64_t *owner = &owners[step % COUNT_OF(owners)], expected_bits = 0;
        for (uint32_t offset = start; offset < end; offset++) {
            expected_bits |= owner_by_byte[offset];
            owner_by_byte[offset] = *owner;
        }
        assert_int_equal(assign_range(occupancy, start, end, owner), expected_bits);
    }
}

int main() {
    const struct CMUnitTest tests[] = {
        TEST(test_empty_list_needs_no_memory),
        TEST(test_live_buffers_do_not_overlap),
        TEST(test_lifetime_includes_last_position),
        TEST(test_offsets_are_aligned),
        TEST(test_chain_alternates_between_two_buffers),
        TEST(test_small_buffers_reuse_large_dead_buffer),
        TEST(test_later_round_improves_on_largest_first),
        TEST(test_peak_counts_only_live_buffers),
        TEST(test_long_lived_buffers_are_reused_beyond_conflict_budget),
        TEST(test_random_lifetimes_pack_without_overlap),
        TEST(test_adjacent_and_empty_ranges_evict_nothing),
        TEST(test_partial_overlap_keeps_remainders),
        TEST(test_random_ranges_match_per_byte_model),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
