// Symbolic sizes: the normal form, the simplifications, the proofs, and the conversion to and from strings.
#include "ir/loops/sizes.h"
#include "support.h"

#include <inttypes.h>

static const Expr *parse_size(LoopContext *loops, const char *string) {
    const Expr *size = nullptr;
    Error error = {};
    if (!loop_size_parse(loops, string, &size, &error)) fail_msg("%s", error.message);
    return size;
}

// Returns a context whose symbols are created, and therefore printed, in the order a, b, c.
static LoopContext *create_context(Arena *arena) {
    LoopContext *loops = loops_new_context(arena);
    parse_size(loops, "a+b+c");
    return loops;
}

typedef struct {
    const char *input, *expected;
} NormalFormCase;

// Checks that each input prints as expected, and that the printed form parses as the same expression.
static void check_normal_forms(Arena *arena, const NormalFormCase *cases, size_t case_count) {
    for (size_t i = 0; i < case_count; i++) {
        LoopContext *loops = create_context(arena);
        const Expr *size = parse_size(loops, cases[i].input);
        assert_string_equal(loop_size_format(loops, size), cases[i].expected);
        assert_ptr_equal(parse_size(loops, cases[i].expected), size);
    }
}

static void test_normal_form(void **state) {
    static const NormalFormCase cases[] = {
        {"b+a", "a+b"},         {"b*a", "a*b"},
        {"a+a+1+2", "2*a+3"},   {"a+b-a", "b"},
        {"a-a", "0"},           {"0*a", "0"},
        {"3-a", "-a+3"},        {"a*(b+c)", "a*b+a*c"},
        {"-(a-2*b)", "-a+2*b"}, {"(a+b)*(a-b)", "a*a-b*b"},
    };
    check_normal_forms(*state, cases, COUNT_OF(cases));
}

static void test_interning(void **state) {
    Symbols *symbols = symbols_new(*state);
    assert_ptr_equal(sym_make_symbol(symbols, "batch", 1), sym_make_symbol(symbols, "batch", 2));
    for (int64_t value = -3; value < SYM_SMALL_CONSTANTS + 3; value++) {
        assert_true(sym_equals_constant(sym_make_constant(symbols, value), value));
        assert_ptr_equal(sym_make_constant(symbols, value), sym_make_constant(symbols, value));
    }
    const Expr *anonymous = sym_make_symbol(symbols, nullptr, 1);
    assert_ptr_not_equal(anonymous, sym_make_symbol(symbols, nullptr, 1));
    assert_true(sym_divide_ceil(symbols, anonymous, 2)->has_anonymous_symbol);
    assert_false(sym_subtract(symbols, anonymous, anonymous)->has_anonymous_symbol);
}

static void test_division(void **state) {
    static const NormalFormCase cases[] = {
        {"7//2", "3"},
        {"-7//2", "-4"},
        {"a//1", "a"},
        {"(4*a+7)//2", "2*a+3"},
        {"(4*a+b)//4", "a+b//4"},
        {"(2*a+1)//4", "a//2"},
        {"(a-1)//2", "(a+1)//2-1"},
        {"a//2//3", "a//6"},
        {"(a//2+1)//2", "(a+2)//4"},
        {"min(a,3)//4", "0"},
        {"2*(a//2)", "2*(a//2)"},
        {"6*a*b//(3*b)", "2*a"},
        {"(a*b+a*c)//(b+c)", "a"},
        {"a//(b+1)", "a//(b+1)"},
    };
    check_normal_forms(*state, cases, COUNT_OF(cases));
    LoopContext *loops = create_context(*state);
    const Expr *a = parse_size(loops, "a");
    assert_ptr_equal(sym_divide_ceil(loops->symbols, a, 4), parse_size(loops, "(a+3)//4"));
    assert_null(sym_divide_ceil(loops->symbols, a, 0));
    assert_null(sym_divide(loops->symbols, a, loops->zero));
    assert_null(sym_divide(loops->symbols, a, parse_size(loops, "-2")));
    assert_null(sym_divide(loops->symbols, parse_size(loops, "a-1"), parse_size(loops, "b")));
}

static void test_min_max_and_broadcast(void **state) {
    static const NormalFormCase cases[] = {
        {"min(3,5)", "3"},
        {"min(a,a+1)", "a"},
        {"max(a,a+b)", "a+b"},
        {"max(a,0)", "a"},
        {"max(a-1,0)", "max(a-1,0)"},
        {"min(b,a)", "min(a,b)"},
        {"min(4,a)", "min(a,4)"},
        {"min(a//2,a)", "a//2"},
        {"max(min(a,b),a)", "a"},
        {"broadcast(1,a)", "a"},
        {"broadcast(a,a)", "a"},
        {"broadcast(a,4)", "4"},
        {"broadcast(a,0)", "0"},
        {"broadcast(b,a)", "broadcast(a,b)"},
        {"broadcast(a,broadcast(a,b))", "broadcast(a,b)"},
        {"broadcast(a,min(a,8))", "a"},
    };
    check_normal_forms(*state, cases, COUNT_OF(cases));
}

static void test_order_proofs(void **state) {
    static const struct {
        const char *left, *right;
        bool is_provable;
    } cases[] = {
        {"a", "0", true},
        {"a", "1", false},
        {"a", "b", false},
        {"a*b+a", "a", true},
        {"a*b", "a", false},
        {"2147483647", "a", true},
        {"2147483646", "a", false},
        {"a", "2*(a//2)", true},
        {"2*(a//2)", "a", false},
        {"2*(a//2)+1", "a", true},
        {"a", "min(a,b)", true},
        {"min(a,b)", "a", false},
        {"a+b", "max(a,b)", true},
        {"a+b", "broadcast(a,b)", true},
        {"broadcast(a,b)", "a", false}, // a = 1 and b = 0 broadcast to 0
    };
    LoopContext *loops = create_context(*state);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (sym_is_at_least(loops->symbols, parse_size(loops, cases[i].left),
                            parse_size(loops, cases[i].right)) != cases[i].is_provable)
            fail_msg("%s >= %s: expected is_provable = %d", cases[i].left, cases[i].right,
                     cases[i].is_provable);
    const Expr *a = parse_size(loops, "a");
    assert_true(sym_provably_differ(loops->symbols, a, parse_size(loops, "a+b+1")));
    assert_true(sym_provably_differ(loops->symbols, a, parse_size(loops, "a-1")));
    assert_false(sym_provably_differ(loops->symbols, a, parse_size(loops, "a+b")));
}

static void test_assumptions(void **state) {
    LoopContext *loops = create_context(*state);
    Symbols *symbols = loops->symbols;
    const Expr *a = parse_size(loops, "a"), *b = parse_size(loops, "b"), *product = parse_size(loops, "a*b");
    assert_true(sym_is_positive_given(symbols, product, (const Expr *[]){a, b}, 2));
    // The bounds that the previous call raised are restored.
    assert_false(sym_is_positive_given(symbols, product, &a, 1));
    assert_false(sym_is_at_least_constant(symbols, a, 1));
    sym_assume_positive(parse_size(loops, "a+b"));
    assert_false(sym_is_at_least_constant(symbols, a, 1));
    sym_assume_positive(product);
    assert_true(sym_is_at_least_constant(symbols, a, 1));
    assert_true(sym_is_at_least_constant(symbols, b, 1));
}

static void test_equality_solving(void **state) {
    LoopContext *loops = create_context(*state);
    Symbols *symbols = loops->symbols;
    const Expr *a = parse_size(loops, "a"), *b = parse_size(loops, "b");
    const Expr *a_product = parse_size(loops, "a*c+1"), *b_product = parse_size(loops, "b*c+1");
    const Atom *left, *right;
    assert_false(sym_solve_equality(symbols, a, parse_size(loops, "2*b"), &left, &right));
    // The common factor cancels only if it is not 0.
    assert_false(sym_solve_equality(symbols, a_product, b_product, &left, &right));
    sym_assume_positive(parse_size(loops, "c"));
    assert_true(sym_solve_equality(symbols, a_product, b_product, &left, &right));
    assert_ptr_equal(left, sym_get_atom(a));
    assert_ptr_equal(right, sym_get_atom(b));
}

static void test_overflow(void **state) {
    LoopContext *loops = create_context(*state);
    Symbols *symbols = loops->symbols;
    const Expr *a = parse_size(loops, "a"), *max = sym_make_constant(symbols, INT64_MAX);
    const Expr *scaled = sym_multiply(symbols, a, max);
    assert_non_null(scaled);
    assert_null(sym_add(symbols, max, loops->one));
    assert_null(sym_subtract(symbols, loops->zero, sym_make_constant(symbols, INT64_MIN)));
    assert_null(sym_multiply(symbols, max, max));
    assert_null(sym_add(symbols, scaled, a));
    assert_null(sym_multiply(symbols, scaled, scaled));
    assert_null(sym_scale(symbols, a, INT64_MIN, 0));
    assert_null(sym_divide_ceil(symbols, max, 2));
}

static void test_integer_ranges(void **state) {
    LoopContext *loops = create_context(*state);
    const Expr *sum = parse_size(loops, "a+b");
    assert_true(sym_fits_int32(parse_size(loops, "a")));
    assert_false(sym_fits_int32(sum));
    sym_assume_size(sum);
    assert_true(sym_fits_int32(sum));
    assert_true(sym_fits_int64(parse_size(loops, "1024*a*b*c")));
    assert_false(sym_fits_int64(parse_size(loops, "a*a*a")));
    assert_false(sym_fits_int64(parse_size(loops, "8388608*a*b")));
}

static void test_complexity_limits(void **state) {
    Symbols *symbols = symbols_new(*state);
    const Expr *a = sym_make_symbol(symbols, "a", 1), *sum = a, *product = a, *nested = a;
    for (int count = 2; count <= SYM_MAX_TERMS + 1; count++) {
        sum = sym_add(symbols, sum, sym_make_symbol(symbols, nullptr, 1));
        assert_int_equal(sum != nullptr, count <= SYM_MAX_TERMS);
    }
    for (int count = 2; count <= SYM_MAX_FACTORS + 1; count++) {
        product = sym_multiply(symbols, product, a);
        assert_int_equal(product != nullptr, count <= SYM_MAX_FACTORS);
    }
    for (int depth = 1; depth <= SYM_MAX_DEPTH + 1; depth++) {
        nested = sym_make_min(symbols, nested, sym_make_symbol(symbols, nullptr, 1));
        assert_int_equal(nested != nullptr, depth <= SYM_MAX_DEPTH);
    }
}

typedef const Expr *BinaryOperation(Symbols *symbols, const Expr *a, const Expr *b);

typedef enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, BROADCAST, OPERATION_COUNT } OperationKind;

static BinaryOperation *const operations[OPERATION_COUNT] = {
    [ADD] = sym_add,          [SUBTRACT] = sym_subtract, [MULTIPLY] = sym_multiply,  [DIVIDE] = sym_divide,
    [MINIMUM] = sym_make_min, [MAXIMUM] = sym_make_max,  [BROADCAST] = sym_broadcast};

static void test_unknown_propagation(void **state) {
    LoopContext *loops = create_context(*state);
    const Expr *a = parse_size(loops, "a"), *four = parse_size(loops, "4");
    for (size_t i = 0; i < COUNT_OF(operations); i++) {
        assert_null(operations[i](loops->symbols, a, nullptr));
        assert_null(operations[i](loops->symbols, nullptr, a));
    }
    assert_false(sym_is_at_least(loops->symbols, nullptr, nullptr));
    assert_false(sym_provably_differ(loops->symbols, a, nullptr));
    // Any size that is compatible with 4 broadcasts to 4.
    assert_ptr_equal(sym_broadcast(loops->symbols, nullptr, four), four);
    assert_null(sym_broadcast(loops->symbols, nullptr, loops->one));
}

static void test_printing_and_estimates(void **state) {
    Symbols *symbols = symbols_new(*state);
    const Expr *compound = sym_make_symbol(symbols, "past + 1", 5),
               *anonymous = sym_make_symbol(symbols, nullptr, 7);
    const Expr *size =
        sym_scale(symbols, sym_multiply(symbols, compound, sym_divide_ceil(symbols, anonymous, 2)), 3, -1);
    Buffer *out = buffer_new(*state);
    sym_print(out, size);
    assert_string_equal(buffer_get_string(out), "3*(past + 1)*((?+1)//2)-1");
    assert_true(sym_estimate(size) == 59);
}

static void test_parsing(void **state) {
    static const NormalFormCase cases[] = {
        {" 1 + 2 * 3 ", "7"}, {"10-3-2", "5"},        {"2*7//2", "7"},
        {"--a", "a"},         {"batch.2", "batch.2"}, {"min+1", "min+1"},
    };
    check_normal_forms(*state, cases, COUNT_OF(cases));
    const char *const invalid_sizes[] = {"",
                                         "a+",
                                         "a b",
                                         "2a",
                                         "(a",
                                         "a)",
                                         "a/2",
                                         "min(a)",
                                         "a//0",
                                         "1.5",
                                         "9223372036854775808",
                                         "((((((((((((((((((((((((((((((((a))))))))))))))))))))))))))))))))"};
    LoopContext *loops = create_context(*state);
    for (size_t i = 0; i < COUNT_OF(invalid_sizes); i++) {
        const Expr *size;
        Error error = {};
        if (loop_size_parse(loops, invalid_sizes[i], &size, &error))
            fail_msg("\"%s\" was parsed as a size", invalid_sizes[i]);
        assert_int_equal(error.kind, ERROR_INVALID);
    }
}

// Generates random expressions over the symbols a, b and c, together with their integer values.
typedef struct {
    LoopContext *loops;
    uint64_t random_state;
    int64_t symbol_values[3];
} Generator;

typedef struct {
    const Expr *expr; // nullptr if it is too complex
    int64_t value;
} Sample;

// Returns a number below `bound`, from a linear congruential generator.
static int64_t generate_integer(Generator *generator, uint32_t bound) {
    generator->random_state = generator->random_state * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)((generator->random_state >> 33) % bound);
}

static int64_t compute_operation(OperationKind kind, int64_t a, int64_t b) {
    switch (kind) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: assert(b > 0); return a / b - (a % b < 0);
    case MINIMUM: return MIN(a, b);
    case MAXIMUM: return MAX(a, b);
    default: return a == 1 ? b : a;
    }
}

static Sample generate_sample(Generator *generator, int depth) {
    static const char *const names[] = {"a", "b", "c"};
    Symbols *symbols = generator->loops->symbols;
    if (!depth || !generate_integer(generator, 5)) {
        int64_t index = generate_integer(generator, 5), constant = generate_integer(generator, 9);
        if (index >= 3) return (Sample){.expr = sym_make_constant(symbols, constant), .value = constant};
        return (Sample){.expr = parse_size(generator->loops, names[index]),
                        .value = generator->symbol_values[index]};
    }
    Sample left = generate_sample(generator, depth - 1), right = generate_sample(generator, depth - 1);
    OperationKind kind = (OperationKind)generate_integer(generator, OPERATION_COUNT);
    bool can_broadcast = MIN(left.value, right.value) >= 0 &&
                         (left.value == right.value || left.value == 1 || right.value == 1);
    if ((kind == DIVIDE && right.value < 1) || (kind == BROADCAST && !can_broadcast)) kind = ADD;
    return (Sample){.expr = operations[kind](symbols, left.expr, right.expr),
                    .value = compute_operation(kind, left.value, right.value)};
}

static int64_t evaluate_expression(const Generator *generator, const Expr *expr);

static int64_t evaluate_atom(const Generator *generator, const Atom *atom) {
    static const OperationKind kinds[] = {
        [ATOM_DIVIDE] = DIVIDE, [ATOM_MIN] = MINIMUM, [ATOM_MAX] = MAXIMUM, [ATOM_BROADCAST] = BROADCAST};
    if (atom->kind == ATOM_SYMBOL) return generator->symbol_values[*atom->name - 'a'];
    return compute_operation(kinds[atom->kind], evaluate_expression(generator, atom->left),
                             evaluate_expression(generator, atom->right));
}

static int64_t evaluate_expression(const Generator *generator, const Expr *expr) {
    int64_t sum = expr->constant;
    for (int i = 0; i < expr->term_count; i++) {
        int64_t product = expr->terms[i].coefficient;
        for (int j = 0; j < SYM_MAX_FACTORS && expr->terms[i].factors[j]; j++)
            product *= evaluate_atom(generator, expr->terms[i].factors[j]);
        sum += product;
    }
    return sum;
}

// Checks the value, the range and the printed form of `sample`, and the proofs that relate it to `other`.
static void check_sample(const Generator *generator, Sample sample, Sample other) {
    LoopContext *loops = generator->loops;
    const char *string = loop_size_format(loops, sample.expr), *violation = nullptr;
    double low, high;
    sym_get_range(sample.expr, &low, &high);
    if (evaluate_expression(generator, sample.expr) != sample.value)
        violation = "the normal form has another value";
    else if (evaluate_expression(generator, parse_size(loops, string)) != sample.value)
        violation = "the printed form has another value";
    else if ((double)sample.value < low || (double)sample.value > high)
        violation = "the range excludes the value";
    else if (sample.value < other.value && sym_is_at_least(loops->symbols, sample.expr, other.expr))
        violation = "sym_is_at_least is unsound";
    else if (sample.value == other.value && sym_provably_differ(loops->symbols, sample.expr, other.expr))
        violation = "sym_provably_differ is unsound";
    const int64_t *values = generator->symbol_values;
    if (violation)
        fail_msg("%s: %s = %" PRId64 ", compared with %s, at a = %" PRId64 ", b = %" PRId64 ", c = %" PRId64,
                 violation, string, sample.value, loop_size_format(loops, other.expr), values[0], values[1],
                 values[2]);
}

static void test_random_expressions_against_integers(void **state) {
    constexpr int TRIAL_COUNT = 20'000;
    // With 16 leaves of at most 12, every value fits int64_t.
    constexpr int MAX_DEPTH = 4;
    Generator generator = {.random_state = 1};
    int symbolic_count = 0;
    for (int trial = 0; trial < TRIAL_COUNT; trial++) {
        arena_clear(*state);
        generator.loops = create_context(*state);
        for (size_t i = 0; i < COUNT_OF(generator.symbol_values); i++)
            generator.symbol_values[i] = generate_integer(&generator, trial % 2 ? 13 : 3);
        Sample sample = generate_sample(&generator, MAX_DEPTH), other = generate_sample(&generator, 2);
        if (!sample.expr || !other.expr) continue;
        check_sample(&generator, sample, other);
        symbolic_count += !sym_is_constant(sample.expr);
    }
    assert_true(symbolic_count > TRIAL_COUNT / 2);
}

int main() {
    const struct CMUnitTest tests[] = {
        TEST(test_normal_form),
        TEST(test_interning),
        TEST(test_division),
        TEST(test_min_max_and_broadcast),
        TEST(test_order_proofs),
        TEST(test_assumptions),
        TEST(test_equality_solving),
        TEST(test_overflow),
        TEST(test_integer_ranges),
        TEST(test_complexity_limits),
        TEST(test_unknown_propagation),
        TEST(test_printing_and_estimates),
        TEST(test_parsing),
        TEST(test_random_expressions_against_integers),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
