// The recursive-descent parser of sizes:
//
//   size     = product {("+" | "-") product}
//   product  = factor {("*" | "//") factor}
//   factor   = "-" factor | integer | symbol | "(" size ")" | function "(" size "," size ")"
//   function = "min" | "max" | "broadcast"
#include "ir/loops/sizes.h"

#include <errno.h>
#include <stdlib.h>

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"
#define DIGITS "0123456789"
constexpr int MAX_NESTING_DEPTH = 32;

// Each function returns nullptr for text that is malformed or too complex.
typedef struct {
    Symbols *symbols;
    const char *cursor;
    int depth;
} Parser;

static const Expr *parse_sum(Parser *parser);

static bool accept_token(Parser *parser, const char *token) {
    parser->cursor += strspn(parser->cursor, " ");
    MATCH(!strncmp(parser->cursor, token, strlen(token)));
    parser->cursor += strlen(token);
    return true;
}

static size_t get_symbol_length(const char *string) {
    return strspn(string, LETTERS) ? strspn(string, LETTERS DIGITS ".") : 0;
}

bool loop_size_is_symbol(const char *string) {
    return *string && !string[get_symbol_length(string)];
}

static const Expr *parse_delimited_sum(Parser *parser, const char *delimiter) {
    const Expr *size = parse_sum(parser);
    return accept_token(parser, delimiter) ? size : nullptr;
}

static const Expr *parse_leaf(Parser *parser) {
    const char *start = parser->cursor;
    size_t length = get_symbol_length(start);
    parser->cursor += length ? length : strspn(start, DIGITS);
    if (length)
        return sym_make_symbol(parser->symbols, arena_copy(parser->symbols->arena, start, length),
                               ESTIMATED_UNBOUND_SIZE);
    errno = 0;
    int64_t value = strtoll(start, nullptr, 10);
    return parser->cursor == start || errno ? nullptr : sym_make_constant(parser->symbols, value);
}

static const Expr *parse_operand(Parser *parser) {
    static const struct {
        const char *opening;
        const Expr *(*apply)(Symbols *symbols, const Expr *a, const Expr *b);
    } functions[] = {{"min(", sym_make_min}, {"max(", sym_make_max}, {"broadcast(", sym_broadcast}};
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        if (!accept_token(parser, functions[i].opening)) continue;
        const Expr *left = parse_delimited_sum(parser, ","),
                   *right = left ? parse_delimited_sum(parser, ")") : nullptr;
        return right ? functions[i].apply(parser->symbols, left, right) : nullptr;
    }
    return accept_token(parser, "(") ? parse_delimited_sum(parser, ")") : parse_leaf(parser);
}

static const Expr *parse_factor(Parser *parser) {
    int64_t sign = 1;
    while (accept_token(parser, "-")) sign = -sign;
    return sym_scale(parser->symbols, parse_operand(parser), sign, 0);
}

static const Expr *parse_product(Parser *parser) {
    const Expr *size = parse_factor(parser);
    for (bool is_product; size && ((is_product = accept_token(parser, "*")) || accept_token(parser, "//"));)
        size = (is_product ? sym_multiply : sym_divide)(parser->symbols, size, parse_factor(parser));
    return size;
}

static const Expr *parse_sum(Parser *parser) {
    if (parser->depth == MAX_NESTING_DEPTH) return nullptr;
    parser->depth++;
    const Expr *size = parse_product(parser);
    for (bool is_sum; size && ((is_sum = accept_token(parser, "+")) || accept_token(parser, "-"));)
        size = (is_sum ? sym_add : sym_subtract)(parser->symbols, size, parse_product(parser));
    parser->depth--;
    return size;
}

bool loop_size_parse(LoopContext *loops, const char *string, const Expr **size, Error *error) {
    HashMapEntry *entry = hash_map_get_or_add(&loops->parsed, bytes_from_string(string));
    if (!entry->value) {
        Parser parser = {.symbols = loops->symbols, .cursor = string};
        const Expr *parsed = parse_delimited_sum(&parser, "");
        entry->value = *parser.cursor ? nullptr : (void *)parsed;
    }
    *size = entry->value;
    return *size || fail(error, ERROR_INVALID,
                         "\"%.100s\" is not a size such as 4 or s1+2*s2, or has more than %d terms", string,
                         SYM_MAX_TERMS);
}
