// Conversions of 16-bit floats, unwinding of arenas, and normalization of paths.
#include "support.h"

#include <math.h>

static void test_half_float_round_trip(void **) {
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
        for (int i = 0; i < 2; i++) {
            DType dtype = i ? DT_BFLOAT16 : DT_FLOAT16;
            uint16_t before = (uint16_t)bits, after = 0;
            double value = element_get_double(dtype, &before, 0);
            element_set_double(dtype, &after, 0, value);
            if (isnan(value))
                assert_true(isnan(element_get_double(dtype, &after, 0)));
            else
                assert_int_equal(after, before);
        }
    }
}

static void test_half_float_rounding(void **) {
    const double cases[][2] = {{2049, 2048},      {2051, 2052}, {65519, 65504},
                               {65520, INFINITY}, {0x1p-25, 0}, {0x1.8p-25, 0x1p-24}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint16_t bits = 0;
        element_set_double(DT_FLOAT16, &bits, 0, cases[i][0]);
        assert_true(element_get_double(DT_FLOAT16, &bits, 0) == cases[i][1]);
    }
}

static void count_release(void *counter) {
    ++*(int *)counter;
}

static bool allocate_beyond_limit(void *arena, Error *) {
    arena_alloc(arena, SIZE_MAX, 8);
    return true;
}

static void test_arena_releases_resources_after_throw(void **state) {
    int release_count = 0;
    Error error;
    Arena *request = arena_new_child(*state);
    arena_defer(arena_new_child(request), count_release, &release_count);
    assert_false(error_try(allocate_beyond_limit, request, &error));
    assert_int_equal(error.kind, ERROR_TOO_LARGE);
    arena_clear(request);
    assert_int_equal(release_count, 1);
}

static void test_path_normalization_rejects_traversal(void **state) {
    assert_string_equal(path_normalize(*state, "./a//b\\c"), "a/b/c");
    const char *const invalid_paths[] = {"", ".", "/etc/passwd", "../x", "a/../../x", "a\\..\\x", "C:x"};
    for (size_t i = 0; i < COUNT_OF(invalid_paths); i++)
        assert_null(path_normalize(*state, invalid_paths[i]));
}

int main() {
    const struct CMUnitTest tests[] = {
        TEST(test_half_float_round_trip),
        TEST(test_half_float_rounding),
        TEST(test_arena_releases_resources_after_throw),
        TEST(test_path_normalization_rejects_traversal),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
