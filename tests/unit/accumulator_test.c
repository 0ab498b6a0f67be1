// Tests the statistics that a profile accumulates, and their encoding, against direct computations.
#include "compare/accumulator.h"
#include "compare/measurement_codec.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>

static constexpr int SAMPLE_COUNT = 6;
static constexpr int SAMPLE_SIZE = 2 * 3 * 4;

static void add_sample(Arena *arena, TensorAccumulator *accumulator, const float *values) {
    RuntimeTensor tensor = {.type = type_from_sizes(arena, DT_FLOAT32, 3, (int64_t[]){2, 3, 4}),
                            .data = {(const char *)values, SAMPLE_SIZE * sizeof *values}};
    accumulator_add_value(arena, accumulator, &(RuntimeValue){.tensors = {&tensor, 1, 1}});
}

// Each sample has its own scale and offset, so the bins merge and move. The first is all zero.
static float *make_values(Arena *arena, unsigned seed) {
    float *values = NEW_ARRAY(arena, float, SAMPLE_COUNT *SAMPLE_SIZE);
    for (int sample = 1; sample < SAMPLE_COUNT; sample++) {
        int exponent = rand_r(&seed) % 12 - 20, offset = rand_r(&seed) % 2000;
        for (int i = 0; i < SAMPLE_SIZE; i++)
            values[sample * SAMPLE_SIZE + i] = ldexpf((float)(rand_r(&seed) % 1000 - offset), exponent);
    }
    return values;
}

static void check_statistics(const TensorStatistics *statistics, const float *values) {
    float expected[HISTOGRAM_BIN_COUNT] = {};
    double second_axis_sum = 0, last_axis_square_sum = 0;
    for (int i = 0; i < SAMPLE_COUNT * SAMPLE_SIZE; i++) {
        expected[(int)((values[i] - statistics->histogram_start) / statistics->bin_width)] +=
            values[i] != 0 ? 1.0F : 0.0F;
        if (i / 4 % 3 == 1) second_axis_sum += values[i];
        if (i % 4 == 2) last_axis_square_sum += (double)values[i] * values[i];
    }
    assert_memory_equal(statistics->histogram, expected, sizeof expected);
    assert_true((statistics->max - statistics->min) / statistics->bin_width > 0.49 * HISTOGRAM_BIN_COUNT);
    assert_int_equal(statistics->second_axis.count, 3);
    assert_int_equal(statistics->last_axis.count, 4);
    assert_true(statistics->second_axis.means[1] == (float)(second_axis_sum / (SAMPLE_COUNT * 8)));
    assert_true(statistics->last_axis.mean_squares[2] == (float)(last_axis_square_sum / (SAMPLE_COUNT * 6)));
}

static void test_decoded_statistics_match_all_samples(void **state) {
    Arena *arena = *state;
    for (unsigned seed = 1; seed <= 50; seed++) {
        const float *values = make_values(arena, seed);
        TensorAccumulator accumulator = {};
        for (size_t sample = 0; sample < SAMPLE_COUNT; sample++)
            add_sample(arena, &accumulator, values + sample * SAMPLE_SIZE);
        TensorMeasurement tensor = accumulator_get_result(arena, &accumulator);
        tensor.is_used = true;
        Buffer *encoded = buffer_new(arena);
        measurement_codec_encode(&(Measurements){.tensors = {&tensor, 1, 1}}, encoded);
        Measurements decoded;
        Error error;
        assert_true(
            measurement_codec_decode(arena, buffer_get_bytes(encoded), MEASURE_EVERYTHING, &decoded, &error));
        check_statistics(&decoded.tensors.items->statistics, values);
        Bytes truncated = {encoded->data, encoded->size * seed / 51};
        assert_false(measurement_codec_decode(arena, truncated, MEASURE_EVERYTHING, &decoded, &error));
    }
}

int main() {
    const struct CMUnitTest tests[] = {TEST(test_decoded_statistics_match_all_samples)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
