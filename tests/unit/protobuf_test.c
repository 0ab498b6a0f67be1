// Tests the protobuf wire reader and writer. The expected bytes follow the protobuf encoding specification.
#include "codec/protobuf/wire_read.h"
#include "codec/protobuf/wire_write.h"
#include "support.h"

#define BYTES(literal) ((Bytes){.data = (literal), .size = sizeof(literal) - 1})

constexpr size_t WINDOW_SIZE = 32 << 10;
constexpr uint32_t MAX_FIELD_NUMBER = (1 << 29) - 1;
// The arguments of open_reader() with which inputs are tested. 0 reads from memory.
static const size_t max_read_sizes[] = {0, 1, 7, SIZE_MAX};

// A stream that returns short reads, and optionally fails at its end.
typedef struct {
    InputStream stream;
    Bytes remaining;
    size_t max_read_size;
    const char *final_failure_reason;
} MockStream;

static size_t read_mock_stream(InputStream *stream, void *destination, size_t size) {
    MockStream *mock = (MockStream *)stream;
    size = MIN(size, mock->max_read_size);
    size = MIN(size, mock->remaining.size);
    if (!size) stream->failure_reason = mock->final_failure_reason;
    memcpy(destination, mock->remaining.data, size);
    mock->remaining = (Bytes){.data = mock->remaining.data + size, .size = mock->remaining.size - size};
    return size;
}

static MockStream *open_mock_stream(Arena *arena, Bytes input, size_t max_read_size) {
    MockStream *mock = NEW(arena, MockStream);
    *mock = (MockStream){
        .stream = {.read = read_mock_stream, .size = -1}, .remaining = input, .max_read_size = max_read_size};
    return mock;
}

// Reads `input` from memory if `max_read_size` is 0, else from a stream with reads of at most that size.
static WireReader open_reader(Arena *arena, Bytes input, size_t max_read_size) {
    Error *error = NEW(arena, Error);
    if (!max_read_size) return wire_open_bytes(input, error);
    return wire_open_stream(arena, &open_mock_stream(arena, input, max_read_size)->stream, INT32_MAX, error);
}

static void assert_bytes_equal(Bytes actual, Bytes expected) {
    assert_int_equal(actual.size, expected.size);
    assert_memory_equal(actual.data, expected.data, expected.size);
}

static WireField expect_field(WireReader *wire, int64_t end, uint32_t tag, uint64_t value) {
    WireField field;
    assert_true(wire_read_field(wire, end, &field));
    assert_int_equal(field.tag, tag);
    assert_int_equal(field.value, value);
    return field;
}

static void expect_end(WireReader *wire, int64_t end) {
    assert_false(wire_read_field(wire, end, &(WireField){}));
    assert_string_equal(wire->error->message, "");
    assert_false(wire->failed);
}

static void assert_failed(const WireReader *wire, ErrorKind kind, const char *message) {
    assert_true(wire->failed);
    assert_string_equal(wire->error->message, message);
    assert_int_equal(wire->error->kind, kind);
}

static void skip_message(WireReader *wire, int64_t end) {
    for (WireField field; wire_read_field(wire, end, &field);) wire_skip_field(wire, &field);
}

static void assert_invalid(Arena *arena, Bytes input, const char *message) {
    for (size_t i = 0; i < COUNT_OF(max_read_sizes); i++) {
        WireReader wire = open_reader(arena, input, max_read_sizes[i]);
        skip_message(&wire, WIRE_TO_END);
        assert_failed(&wire, ERROR_INVALID, message);
    }
}

static Bytes read_rope(Arena *arena, const Rope *rope) {
    Bytes bytes;
    assert_true(stream_read_all(arena, rope_open_stream(rope), INT32_MAX, "the rope", &bytes, &(Error){}));
    assert_int_equal(bytes.size, rope_get_size(rope));
    return bytes;
}

// Advances the nonzero state of a xorshift64 generator.
static uint64_t generate_integer(uint64_t *random_state) {
    *random_state ^= *random_state << 13;
    *random_state ^= *random_state >> 7;
    return *random_state ^= *random_state << 17;
}

static Bytes generate_bytes(Arena *arena, size_t size, uint64_t seed) {
    char *data = arena_alloc_raw(arena, size + 1);
    for (size_t i = 0; i < size; i++) data[i] = (char)generate_integer(&seed);
    return (Bytes){.data = data, .size = size};
}

static void test_varint_encoding(void **state) {
    const struct {
        int64_t value;
        Bytes encoded;
    } cases[] = {
        {0, BYTES("\x08\x00")},
        {127, BYTES("\x08\x7f")},
        {128, BYTES("\x08\x80\x01")},
        {150, BYTES("\x08\x96\x01")},
        {16383, BYTES("\x08\xff\x7f")},
        {16384, BYTES("\x08\x80\x80\x01")},
        {INT64_C(1) << 32, BYTES("\x08\x80\x80\x80\x80\x10")},
        {INT64_MAX, BYTES("\x08\xff\xff\xff\xff\xff\xff\xff\xff\x7f")},
        {INT64_MIN, BYTES("\x08\x80\x80\x80\x80\x80\x80\x80\x80\x80\x01")},
        {-1, BYTES("\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01")},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Buffer *out = buffer_new(*state);
        wire_write_integer(out, 1, cases[i].value);
        assert_bytes_equal(buffer_get_bytes(out), cases[i].encoded);
        WireReader wire = open_reader(*state, cases[i].encoded, 1);
        expect_field(&wire, WIRE_TO_END, VARINT_FIELD(1), (uint64_t)cases[i].value);
        expect_end(&wire, WIRE_TO_END);
    }
}

static void test_padded_and_overlong_varints(void **state) {
    WireReader wire = open_reader(*state, BYTES("\x08\x81\x80\x00"), 0);
    expect_field(&wire, WIRE_TO_END, VARINT_FIELD(1), 1);
    expect_end(&wire, WIRE_TO_END);
    assert_invalid(*state, BYTES("\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x08\x01"),
                   "byte 0 does not start a protobuf field");
}

static void test_field_writers(void **state) {
    Buffer *out = buffer_new(*state);
    wire_write_float(out, 1, &(float){1.0F});
    wire_write_string(out, 2, "hi");
    wire_write_string(out, 3, "");
    wire_write_string(out, 3, nullptr);
    wire_write_bytes(out, 4, BYTES(""));
    wire_write_integer(out, 16, 1);
    wire_write_integer(out, MAX_FIELD_NUMBER, 2);
    assert_bytes_equal(buffer_get_bytes(out),
                       BYTES("\x0d\x00\x00\x80\x3f\x12\x02hi\x22\x00\x80\x01\x01\xf8\xff\xff\xff\x0f\x02"));
}

// A varint, a fixed64, a length-delimited field and a fixed32, which end at offsets 3, 12, 17 and 26.
#define ALL_WIRE_TYPES                                                                                   \
    BYTES("\x08\x96\x01\x11\x01\x02\x03\x04\x05\x06\x07\x08\x1a\x03x\0z\xfd\xff\xff\xff\x0f\x00\x00\x80" \
          "\xbf")

static void test_all_wire_types(void **state) {
    for (size_t i = 0; i < COUNT_OF(max_read_sizes); i++) {
        WireReader wire = open_reader(*state, ALL_WIRE_TYPES, max_read_sizes[i]);
        assert_int_equal(expect_field(&wire, WIRE_TO_END, VARINT_FIELD(1), 150).end, 3);
        assert_int_equal(expect_field(&wire, WIRE_TO_END, FIXED64_FIELD(2), 0x0807060504030201).end, 12);
        WireField field = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(3), 3);
        assert_int_equal(field.end, 17);
        assert_bytes_equal(wire_read_bytes(&wire, &field), BYTES("x\0z"));
        expect_field(&wire, WIRE_TO_END, FIXED32_FIELD(MAX_FIELD_NUMBER), 0xbf800000);
        expect_end(&wire, WIRE_TO_END);
    }
}

static void test_copy_preserves_all_wire_types(void **state) {
    WireReader wire = open_reader(*state, ALL_WIRE_TYPES, 1);
    Buffer *copy = buffer_new(*state);
    for (WireField field; wire_read_field(&wire, WIRE_TO_END, &field);) wire_copy_field(&wire, &field, copy);
    assert_false(wire.failed);
    assert_bytes_equal(buffer_get_bytes(copy), ALL_WIRE_TYPES);
}

static void test_packed_varints(void **state) {
    static const uint64_t expected[] = {3, 270, 86942};
    WireReader wire = open_reader(*state, BYTES("\x22\x06\x03\x8e\x02\x9e\xa7\x05\x22\x00\x08\x01"), 1);
    int64_t end = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(4), 6).end;
    uint64_t value;
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        assert_true(wire_read_packed_varint(&wire, end, &value));
        assert_int_equal(value, expected[i]);
    }
    assert_false(wire_read_packed_varint(&wire, end, &value));
    end = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(4), 0).end;
    assert_false(wire_read_packed_varint(&wire, end, &value));
    expect_field(&wire, WIRE_TO_END, VARINT_FIELD(1), 1);
    expect_end(&wire, WIRE_TO_END);
}

static void test_packed_varint_past_field_end(void **state) {
    WireReader wire = open_reader(*state, BYTES("\x22\x01\x8e\x02"), 0);
    int64_t end = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(4), 1).end;
    assert_false(wire_read_packed_varint(&wire, end, &(uint64_t){}));
    assert_failed(&wire, ERROR_INVALID, "byte 2 does not start a protobuf field");
}

static void test_nested_messages(void **state) {
    Buffer *out = buffer_new(*state);
    Rope rope = {.buffer = out};
    WireMessage outer = wire_begin_message(&rope, 1), inner = wire_begin_message(&rope, 2);
    wire_write_integer(out, 3, 150);
    wire_end_message(&rope, inner);
    wire_end_message(&rope, wire_begin_message(&rope, 4));
    wire_end_message(&rope, outer);
    wire_write_integer(out, 5, 1);
    assert_bytes_equal(buffer_get_bytes(out), BYTES("\x0a\x07\x12\x03\x18\x96\x01\x22\x00\x28\x01"));

    WireReader wire = open_reader(*state, buffer_get_bytes(out), 1);
    int64_t outer_end = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(1), 7).end;
    int64_t inner_end = expect_field(&wire, outer_end, BYTES_FIELD(2), 3).end;
    expect_field(&wire, inner_end, VARINT_FIELD(3), 150);
    expect_end(&wire, inner_end);
    expect_end(&wire, expect_field(&wire, outer_end, BYTES_FIELD(4), 0).end);
    expect_end(&wire, outer_end);
    expect_field(&wire, WIRE_TO_END, VARINT_FIELD(5), 1);
    expect_end(&wire, WIRE_TO_END);
}

// Inserting a length prefix must shift the blobs inside the message, and no earlier ones.
static void test_blobs_in_nested_messages(void **state) {
    Weights weights = {.arena = *state};
    Bytes payload = generate_bytes(*state, 20000, 1);
    Blob *blob = blob_from_bytes(&weights, payload);
    Rope *rope = rope_new(*state, &weights);
    wire_write_blob(rope, 1, blob);
    WireMessage message = wire_begin_message(rope, 2);
    wire_write_blob(rope, 3, blob);
    wire_end_message(rope, message);

    Buffer *expected = buffer_new(*state);
    buffer_append_string(expected, "\x0a\xa0\x9c\x01");
    buffer_append(expected, payload.data, payload.size);
    buffer_append_string(expected, "\x12\xa4\x9c\x01\x1a\xa0\x9c\x01");
    buffer_append(expected, payload.data, payload.size);
    assert_bytes_equal(read_rope(*state, rope), buffer_get_bytes(expected));
}

// Reads, skips and streams `payload`, each from a field of its own.
static void assert_payload_is_readable(Arena *arena, Bytes payload, size_t max_read_size) {
    Buffer *input = buffer_new(arena);
    for (uint32_t number = 1; number <= 3; number++) wire_write_bytes(input, number, payload);
    wire_write_integer(input, 4, 42);
    WireReader wire = open_reader(arena, buffer_get_bytes(input), max_read_size);
    WireField field = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(1), payload.size);
    assert_bytes_equal(wire_read_bytes(&wire, &field), payload);
    field = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(2), payload.size);
    wire_skip_field(&wire, &field);
    expect_field(&wire, WIRE_TO_END, BYTES_FIELD(3), payload.size);
    char *streamed = arena_alloc_raw(arena, payload.size);
    assert_int_equal(stream_read_fully(wire_get_contents_stream(&wire), streamed, payload.size),
                     payload.size);
    assert_memory_equal(streamed, payload.data, payload.size);
    assert_int_equal(expect_field(&wire, WIRE_TO_END, VARINT_FIELD(4), 42).end, input->size);
    expect_end(&wire, WIRE_TO_END);
}

static void test_contents_around_window_size(void **state) {
    // With WINDOW_SIZE - 5, the second header straddles the end of the first window.
    static const size_t sizes[] = {WINDOW_SIZE - 5, WINDOW_SIZE, WINDOW_SIZE + 1, 3 * WINDOW_SIZE + 17};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (size_t j = 0; j < COUNT_OF(max_read_sizes); j++)
            assert_payload_is_readable(*state, generate_bytes(*state, sizes[i], 1), max_read_sizes[j]);
}

static const char *format_truncation_message(Arena *arena, size_t size) {
    return arena_printf(arena, "the file is truncated at byte %zu: the last protobuf field is incomplete",
                        size);
}

static void test_truncation_at_every_offset(void **state) {
    for (Bytes prefix = ALL_WIRE_TYPES; prefix.size--;) {
        if (prefix.size == 0 || prefix.size == 3 || prefix.size == 12 || prefix.size == 17) {
            WireReader wire = open_reader(*state, prefix, 1);
            skip_message(&wire, WIRE_TO_END);
            expect_end(&wire, WIRE_TO_END);
            continue;
        }
        // A partial fixed-width value leaves bytes unread, so it is reported as a malformed field.
        const char *message = format_truncation_message(*state, prefix.size);
        if (prefix.size > 4 && prefix.size < 12) message = "byte 3 does not start a protobuf field";
        if (prefix.size > 22) message = "byte 17 does not start a protobuf field";
        assert_invalid(*state, prefix, message);
    }
}

static void test_truncated_large_contents(void **state) {
    Buffer *input = buffer_new(*state);
    wire_write_bytes(input, 1, generate_bytes(*state, 2 * WINDOW_SIZE, 1));
    const char *message = format_truncation_message(*state, --input->size);
    assert_invalid(*state, buffer_get_bytes(input), message);

    WireReader wire = open_reader(*state, buffer_get_bytes(input), SIZE_MAX);
    expect_field(&wire, WIRE_TO_END, BYTES_FIELD(1), 2 * WINDOW_SIZE);
    char *streamed = arena_alloc_raw(*state, 2 * WINDOW_SIZE);
    assert_int_equal(stream_read_fully(wire_get_contents_stream(&wire), streamed, 2 * WINDOW_SIZE),
                     2 * WINDOW_SIZE - 1);
    assert_failed(&wire, ERROR_INVALID, message);
}

static void test_stream_failure_at_field_boundary(void **state) {
    MockStream *mock = open_mock_stream(*state, BYTES("\x08\x01"), 1);
    mock->final_failure_reason = "connection reset";
    WireReader wire = wire_open_stream(*state, &mock->stream, INT32_MAX, &(Error){});
    skip_message(&wire, WIRE_TO_END);
    assert_failed(&wire, ERROR_INVALID, "the file is truncated at byte 2: connection reset");
}

static void test_field_longer_than_message(void **state) {
    const struct {
        Bytes input;
        const char *message;
    } cases[] = {
        {BYTES("\x0a\x03\x12\x02xy"), "the field before byte 4 has length 2, but its message ends at byte 5"},
        {BYTES("\x0a\x0b\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"),
         "the field before byte 13 has length 18446744073709551615, but its message ends at byte 13"},
        {BYTES("\x0a\x02\x08\x96\x01"), "byte 2 does not start a protobuf field"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        WireReader wire = open_reader(*state, cases[i].input, 0);
        WireField outer;
        assert_true(wire_read_field(&wire, WIRE_TO_END, &outer));
        skip_message(&wire, outer.end);
        assert_failed(&wire, ERROR_INVALID, cases[i].message);
    }
}

static void test_field_zero_and_unsupported_wire_types(void **state) {
    // Field 0 as a varint and as bytes; then field 1 as start group, end group and wire types 6 and 7.
    static const char tags[] = {0x00, 0x02, 0x0b, 0x0c, 0x0e, 0x0f};
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        const char input[] = {0x08, 0x01, tags[i], 0x00, 0x08, 0x01};
        assert_invalid(*state, (Bytes){.data = input, .size = sizeof input},
                       "byte 2 does not start a protobuf field");
    }
}

static ErrorKind parse_with_limit(Arena *arena, Bytes input, int64_t limit) {
    Error error = {};
    WireReader wire = wire_open_stream(arena, stream_from_bytes(arena, input), limit, &error);
    skip_message(&wire, WIRE_TO_END);
    return error.kind;
}

static void test_size_limit(void **state) {
    assert_int_equal(parse_with_limit(*state, BYTES("\x0a\x03xyz"), 5), ERROR_NONE);
    assert_int_equal(parse_with_limit(*state, BYTES("\x0a\x03xyz"), 4), ERROR_TOO_LARGE);
    assert_int_equal(parse_with_limit(*state, BYTES("\x08\x96\x01"), 3), ERROR_NONE);
    assert_int_equal(parse_with_limit(*state, BYTES("\x08\x96\x01"), 2), ERROR_TOO_LARGE);
    // A declared length is checked before any contents are read, and without overflow.
    assert_int_equal(parse_with_limit(*state, BYTES("\x0a\x80\x80\x80\x80\x08"), INT32_MAX), ERROR_TOO_LARGE);
    assert_int_equal(
        parse_with_limit(*state, BYTES("\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"), INT64_MAX),
        ERROR_TOO_LARGE);
}

static void test_first_error_is_sticky(void **state) {
    WireReader wire = open_reader(*state, BYTES("\x0a\x01\x05\x08\x01"), 0);
    WireField field = expect_field(&wire, WIRE_TO_END, BYTES_FIELD(1), 1);
    wire_set_error(&wire, ERROR_UNPROCESSABLE, "error %d", 1);
    wire_set_error(&wire, ERROR_INVALID, "error %d", 2);
    assert_false(wire_read_packed_varint(&wire, field.end, &(uint64_t){}));
    assert_int_equal(wire_read_bytes(&wire, &field).size, 0);
    assert_false(wire_read_field(&wire, WIRE_TO_END, &field));
    assert_failed(&wire, ERROR_UNPROCESSABLE, "error 1");
}

typedef enum {
    FIELD_VARINT,
    FIELD_FLOAT,
    FIELD_BYTES,
    FIELD_BLOB,
    FIELD_MESSAGE,
    FIELD_KIND_COUNT
} FieldKind;

// The writer and the checker generate the same fields from the same seed.
typedef struct {
    FieldKind kind;
    uint32_t number;
    uint64_t value; // the varint, the bits of the float or the seed of the contents
    Bytes contents;
} RandomField;

constexpr int RANDOM_FIELD_COUNT = 8;
constexpr int MAX_RANDOM_DEPTH = 3;

static RandomField generate_field(Arena *arena, uint64_t *random_state, int depth) {
    RandomField field = {};
    field.kind =
        generate_integer(random_state) % (depth < MAX_RANDOM_DEPTH ? FIELD_KIND_COUNT : FIELD_MESSAGE);
    // Random shifts cover every varint length.
    uint64_t shift = generate_integer(random_state);
    field.number = 1 + (uint32_t)(generate_integer(random_state) % MAX_FIELD_NUMBER >> shift % 29);
    field.value = (generate_integer(random_state) >> shift % 64) + (field.kind != FIELD_VARINT);
    if (field.kind == FIELD_BYTES || field.kind == FIELD_BLOB)
        field.contents = generate_bytes(arena, field.value % (2 * WINDOW_SIZE) >> shift % 11, field.value);
    return field;
}

static void write_random_message(Rope *rope, Buffer *out, uint64_t seed, int depth) {
    for (int i = 0; i < RANDOM_FIELD_COUNT; i++) {
        RandomField field = generate_field(rope->arena, &seed, depth);
        float number;
        memcpy(&number, &field.value, sizeof number);
        if (field.kind == FIELD_VARINT) wire_write_integer(out, field.number, (int64_t)field.value);
        if (field.kind == FIELD_FLOAT) wire_write_float(out, field.number, &number);
        if (field.kind == FIELD_BYTES) wire_write_bytes(out, field.number, field.contents);
        if (field.kind == FIELD_BLOB)
            wire_write_blob(rope, field.number, blob_from_bytes(rope->weights, field.contents));
        if (field.kind != FIELD_MESSAGE) continue;
        WireMessage message = wire_begin_message(rope, field.number);
        write_random_message(rope, out, field.value, depth + 1);
        wire_end_message(rope, message);
    }
}

static void check_random_message(Arena *arena, WireReader *wire, int64_t end, uint64_t seed, int depth) {
    for (int i = 0; i < RANDOM_FIELD_COUNT; i++) {
        RandomField expected = generate_field(arena, &seed, depth);
        if (expected.kind == FIELD_VARINT) {
            expect_field(wire, end, VARINT_FIELD(expected.number), expected.value);
        } else if (expected.kind == FIELD_FLOAT) {
            expect_field(wire, end, FIXED32_FIELD(expected.number), (uint32_t)expected.value);
        } else {
            WireField field;
            assert_true(wire_read_field(wire, end, &field));
            assert_int_equal(field.tag, BYTES_FIELD(expected.number));
            if (expected.kind == FIELD_MESSAGE)
                check_random_message(arena, wire, field.end, expected.value, depth + 1);
            else
                assert_bytes_equal(wire_read_bytes(wire, &field), expected.contents);
        }
    }
    expect_end(wire, end);
}

static void test_seeded_round_trip(void **state) {
    Arena *arena = arena_new_child(*state);
    for (uint64_t iteration = 1; iteration <= 100; iteration++) {
        uint64_t seed = iteration * 0x9e3779b97f4a7c15;
        Rope rope = {.arena = arena, .weights = &(Weights){.arena = arena}};
        Buffer *out = rope.buffer = buffer_new(arena);
        write_random_message(&rope, out, seed, 0);
        Bytes encoded = read_rope(arena, &rope);
        for (size_t i = 0; i < COUNT_OF(max_read_sizes); i++) {
            WireReader wire = open_reader(arena, encoded, max_read_sizes[i]);
            check_random_message(arena, &wire, WIRE_TO_END, seed, 0);
        }
        arena_clear(arena);
    }
}

int main() {
    const struct CMUnitTest tests[] = {
        TEST(test_varint_encoding),
        TEST(test_padded_and_overlong_varints),
        TEST(test_field_writers),
        TEST(test_all_wire_types),
        TEST(test_copy_preserves_all_wire_types),
        TEST(test_packed_varints),
        TEST(test_packed_varint_past_field_end),
        TEST(test_nested_messages),
        TEST(test_blobs_in_nested_messages),
        TEST(test_contents_around_window_size),
        TEST(test_truncation_at_every_offset),
        TEST(test_truncated_large_contents),
        TEST(test_stream_failure_at_field_boundary),
        TEST(test_field_longer_than_message),
        TEST(test_field_zero_and_unsupported_wire_types),
        TEST(test_size_limit),
        TEST(test_first_error_is_sticky),
        TEST(test_seeded_round_trip),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
