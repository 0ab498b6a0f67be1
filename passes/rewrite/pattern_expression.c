// Arithmetic on a rule's variables, as in "$($hidden // $heads)". One recursive-descent parser both checks an
// expression, when the rule is read, and evaluates it. docs/edit.md describes the syntax.
#include "rewrite/pattern.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

static constexpr int MAX_NESTING_DEPTH = 32;
// A literal is parsed as a double, which is exact for integers below this.
static constexpr double MAX_INTEGER = 0x1p53;

// An integer or symbolic size, a float, or neither if the expression has no value.
typedef struct {
    const Expr *size;
    double real; // NaN unless it is a float
} Number;

static const Number no_value = {.real = NAN};

typedef struct {
    const char *cursor;
    const Pattern *pattern;
    const PatternMatch *match; // nullptr while checking
    Symbols *symbols;
    Arena *arena;
    Error *error;
    int depth;
} Parser;

bool pattern_is_expression(const char *name) {
    return name[0] == '$' && name[1] == '(';
}

static bool accept_token(Parser *parser, const char *token) {
    parser->cursor += strspn(parser->cursor, " ");
    MATCH(bytes_start_with(bytes_from_string(parser->cursor), token));
    parser->cursor += strlen(token);
    return true;
}

static bool expect_token(Parser *parser, const char *token) {
    return accept_token(parser, token) ||
           fail(parser->error, ERROR_INVALID, "expected \"%s\" at \"%.40s\"", token, parser->cursor);
}

static Number make_integer(const Parser *parser, int64_t value) {
    return (Number){.size = sym_make_constant(parser->symbols, value), .real = NAN};
}

static double convert_to_double(Number number) {
    return sym_is_constant(number.size) ? (double)number.size->constant : number.real;
}

// The operator 'd' is floor division, '<' the minimum and '>' the maximum.
static Number apply_operator(const Parser *parser, int op, Number a, Number b) {
    Symbols *symbols = parser->symbols;
    double x = convert_to_double(a), y = convert_to_double(b);
    if (!a.size || !b.size || op == '/') {
        if (isnan(x) || isnan(y)) return no_value;
        double real = op == '+'   ? x + y
                      : op == '-' ? x - y
                      : op == '*' ? x * y
                      : op == '/' ? x / y
                      : op == 'd' ? floor(x / y)
                      : op == '%' ? x - y * floor(x / y)
                      : op == '<' ? fmin(x, y)
                                  : fmax(x, y);
        return (Number){.real = real};
    }
    Number result = no_value;
    switch (op) {
    case '+': result.size = sym_add(symbols, a.size, b.size); break;
    case '-': result.size = sym_subtract(symbols, a.size, b.size); break;
    case '*': result.size = sym_multiply(symbols, a.size, b.size); break;
    case '<': result.size = sym_make_min(symbols, a.size, b.size); break;
    case '>': result.size = sym_make_max(symbols, a.size, b.size); break;
    default:
        if (!sym_is_at_least_constant(symbols, b.size, 1)) return no_value;
        result.size = sym_divide(symbols, a.size, b.size);
        if (op == '%')
            result.size = sym_subtract(symbols, a.size, sym_multiply(symbols, result.size, b.size));
    }
    return result;
}

static bool parse_sum(Parser *parser, Number *result);

static bool parse_variable(Parser *parser, Number *result) {
    size_t length = 0;
    while (isalnum((unsigned char)parser->cursor[length]) || parser->cursor[length] == '_') length++;
    const char *name = arena_printf(parser->arena, "$%.*s", (int)length, parser->cursor);
    parser->cursor += length;
    TRY(parser->match || pattern_check_variable(parser->pattern, name, parser->error));
    Number index = make_integer(parser, 0);
    bool is_indexed = accept_token(parser, "[");
    TRY(!is_indexed || (parse_sum(parser, &index) && expect_token(parser, "]")));
    const PatternVariable *variable = parser->match ? pattern_find_variable(parser->match, name) : nullptr;
    *result = no_value;
    if (!variable || variable->attr.is_list != is_indexed || !sym_is_constant(index.size)) return true;
    const Attr *attr = &variable->attr;
    int64_t position = index.size->constant + (index.size->constant < 0 ? (int64_t)attr->count : 0);
    result->size = variable->size;
    if (position < 0 || position >= (int64_t)attr->count) return true;
    if (attr->kind == ATTR_INT) *result = make_integer(parser, attr->ints[position]);
    if (attr->kind == ATTR_FLOAT) result->real = attr->floats[position];
    return true;
}

static bool parse_literal(Parser *parser, Number *result) {
    if (!isdigit((unsigned char)*parser->cursor))
        return fail(parser->error, ERROR_INVALID,
                    "expected a number, a variable, a function or \"(\" at \"%.40s\"", parser->cursor);
    char *end;
    double value = strtod(parser->cursor, &end);
    bool is_integer = parser->cursor + strspn(parser->cursor, "0123456789") == end;
    if (is_integer && value >= MAX_INTEGER)
        return fail(parser->error, ERROR_INVALID, "the integer at \"%.40s\" is not below 2^53",
                    parser->cursor);
    *result = is_integer ? make_integer(parser, (int64_t)value) : (Number){.real = value};
    parser->cursor = end;
    return true;
}

static bool parse_factor(Parser *parser, Number *result) {
    if (accept_token(parser, "$")) return parse_variable(parser, result);
    if (accept_token(parser, "(")) return parse_sum(parser, result) && expect_token(parser, ")");
    if (accept_token(parser, "sqrt(")) {
        TRY(parse_sum(parser, result) && expect_token(parser, ")"));
        *result = (Number){.real = sqrt(convert_to_double(*result))};
        return true;
    }
    int op = accept_token(parser, "min(") ? '<' : accept_token(parser, "max(") ? '>' : '\0';
    if (!op) return parse_literal(parser, result);
    Number second;
    TRY(parse_sum(parser, result) && expect_token(parser, ",") && parse_sum(parser, &second) &&
        expect_token(parser, ")"));
    *result = apply_operator(parser, op, *result, second);
    return true;
}

static bool parse_signed_factor(Parser *parser, Number *result) {
    bool is_negated = accept_token(parser, "-");
    TRY(parse_factor(parser, result));
    if (is_negated) *result = apply_operator(parser, '*', *result, make_integer(parser, -1));
    return true;
}

static bool parse_product(Parser *parser, Number *result) {
    TRY(parse_signed_factor(parser, result));
    for (;;) {
        int op = accept_token(parser, "//")  ? 'd'
                 : accept_token(parser, "/") ? '/'
                 : accept_token(parser, "*") ? '*'
                 : accept_token(parser, "%") ? '%'
                                             : '\0';
        if (!op) return true;
        Number factor;
        TRY(parse_signed_factor(parser, &factor));
        *result = apply_operator(parser, op, *result, factor);
    }
}

static bool parse_sum(Parser *parser, Number *result) {
    if (++parser->depth > MAX_NESTING_DEPTH)
        return fail(parser->error, ERROR_INVALID, "it is nested more than %d deep", MAX_NESTING_DEPTH);
    TRY(parse_product(parser, result));
    while (accept_token(parser, "+") || accept_token(parser, "-")) {
        int op = parser->cursor[-1] == '+' ? '+' : '-';
        Number term;
        TRY(parse_product(parser, &term));
        *result = apply_operator(parser, op, *result, term);
    }
    parser->depth--;
    return true;
}

typedef VEC(Number) Numbers;

// Parses "$(number)" or "$([number, ...])".
static bool parse_expression(Parser *parser, Numbers *numbers, bool *is_list) {
    TRY(expect_token(parser, "$("));
    *is_list = accept_token(parser, "[");
    do {
        Number number;
        TRY(parse_sum(parser, &number));
        PUSH(parser->arena, *numbers, number);
    } while (*is_list && accept_token(parser, ","));
    TRY((!*is_list || expect_token(parser, "]")) && expect_token(parser, ")"));
    return !*parser->cursor || fail(parser->error, ERROR_INVALID, "unexpected \"%.40s\"", parser->cursor);
}

bool pattern_check_expression(const Pattern *pattern, const char *expression, Arena *arena, Error *error) {
    Parser parser = {.cursor = expression,
                     .pattern = pattern,
                     .symbols = symbols_new(arena),
                     .arena = arena,
                     .error = error};
    return parse_expression(&parser, &(Numbers){}, &(bool){}) ||
           fail_with_context(error, "expression \"%.200s\"", expression);
}

bool pattern_evaluate_expression(PatternMatch *match, const char *expression, PatternVariable *result) {
    Arena *arena = match->rewriter->scratch;
    Error error;
    Parser parser = {.cursor = expression,
                     .pattern = match->pattern,
                     .match = match,
                     .symbols = match->rewriter->analysis->symbols,
                     .arena = arena,
                     .error = &error};
    Numbers numbers = {};
    *result = (PatternVariable){.name = expression};
    Attr attr = {.name = expression, .kind = ATTR_INT};
    ASSERT_SUCCEEDS(parse_expression(&parser, &numbers, &attr.is_list));
    if (!attr.is_list && numbers.items->size && !sym_is_constant(numbers.items->size)) {
        result->size = numbers.items->size;
        return true;
    }
    attr.count = numbers.count;
    int64_t *ints = NEW_ARRAY(arena, int64_t, attr.count);
    float *floats = NEW_ARRAY(arena, float, attr.count);
    for (size_t i = 0; i < attr.count; i++) {
        floats[i] = (float)convert_to_double(numbers.items[i]);
        if (!isfinite(floats[i]))
            return pattern_report_match_failure(match, "the expression \"%.200s\" has no finite value",
                                                expression);
        if (numbers.items[i].size)
            ints[i] = numbers.items[i].size->constant;
        else
            attr.kind = ATTR_FLOAT;
    }
    attr.items = attr.kind == ATTR_INT ? (const void *)ints : floats;
    result->attr = attr;
    return true;
}
