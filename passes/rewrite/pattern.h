// Declarative rules: a pattern, conditions on it, and a replacement. docs/edit.md describes the syntax. Call
// pattern_read() once; then, for each candidate root, pattern_match(), pattern_replace() if it matched, and
// pattern_end_match().
//
// Matching starts at the pattern's last node and follows operands, so each node has one candidate, and the
// only choices are the orders of commutative operands. During a match, the pattern's values and nodes hold
// their matched counterparts in `pass_data`, as those of a fragment do while it is copied.
#pragma once

#include "rewrite/fragment.h"
#include "rewrite/rewriter.h"

constexpr int MAX_PATTERN_NODES = 256;
// The attribute name that matches all attributes that a pattern node does not list.
#define OTHER_ATTRS "*"

// A value of the pattern and the value of the replacement that has the same name.
typedef struct {
    Value *matched;     // in Pattern.match
    Value *replacement; // in Pattern.replacement
} ValuePair;

// One entry of a rule's "where".
typedef struct {
    const char *subject; // the name of a tensor or a "$variable"
    Value *tensor;       // nullptr if the subject is a variable
    const json_t *tests; // the JSON value of the entry
} PatternCondition;

// A parsed rule.
typedef struct {
    Fragment match, replacement;      // the rule's "match" and "replace"
    Nodes match_order;                // the pattern's operations, each before its producers
    VEC(PatternCondition) conditions; // those on tensors precede those on variables
    VEC(ValuePair) results;           // matched values that the replacement defines
    VEC(ValuePair) forwarded;         // matched values that the replacement only uses
    VEC(const char *) variables;      // the names that the pattern and its conditions bind
    bool *allows_other_users;         // by node id: whether the matched node may have users outside the match
    const json_t *opset;              // the range of opsets that the rule applies to; nullptr for all
    double tolerance;                 // the relative tolerance for floating-point comparisons
    bool once;                        // the rule does not apply to nodes derived from its own replacements
} Pattern;

// The binding of a "$variable": one of `attr`, `others` and `size`, or none for an absent attribute.
typedef struct {
    const char *name;    // including the "$"
    Attr attr;           // an attribute or a constant; its kind is 0 if unset
    const Attrs *others; // the attributes that OTHER_ATTRS matched
    const Expr *size;    // a symbolic size
    bool is_default;     // the node omits the attribute, and `attr` is its default
} PatternVariable;

// The state of one match. The caller sets the first four fields and zeroes the rest.
typedef struct {
    Rewriter *rewriter;         // must have an analysis
    const Pattern *pattern;     // the rule to match
    Node *root;                 // the candidate for the pattern's last node
    size_t near_miss_threshold; // a failure is explained only if this many operators matched

    Values tensors;                 // the pattern's bound values, in binding order
    Nodes nodes;                    // the pattern's bound nodes, in binding order
    VEC(PatternVariable) variables; // the bound variables, in binding order
    Nodes created_nodes;            // the nodes that pattern_replace() inserted
    int64_t attempt_count;          // operand orders tried so far

    size_t best_matched_count; // operators matched by the best near miss; 0 if there was none
    char reason[400];          // why that near miss failed
} PatternMatch;

// Sets `variants` to a JSON list with a copy of `rule` for each combination of its alternatives of operators.
[[nodiscard]] bool pattern_expand_alternatives(PassRun *run, const json_t *rule, json_t **variants);
// Parses and validates the JSON object `rule`, which has no alternatives.
[[nodiscard]] bool pattern_read(PassRun *run, const json_t *rule, Pattern *pattern);
// Returns whether the pattern matches at `match->root`. Does not change the graph.
bool pattern_match(PatternMatch *match);
// Replaces a successful match. Returns false, and leaves the graph unchanged, if the replacement is invalid
// there.
bool pattern_replace(PatternMatch *match);
// Clears the bindings. Call it after every pattern_match(), whatever the result.
void pattern_end_match(PatternMatch *match);
// Converts a JSON list of rules, written without quoting, to a string literal.
#define RULES(...) #__VA_ARGS__
// Applies the first rule of `rules` that matches at `node`, and returns whether one did. `rules` is valid
// JSON with static storage duration; it is parsed once.
bool pattern_apply_json_rules(Rewriter *rewriter, Node *node, const char *rules);

// Internal to the pattern_*.c files.

// Records why the match failed, if more operators matched than in any earlier attempt. Returns false.
bool pattern_report_match_failure(PatternMatch *match, const char *format, ...) PRINTF_LIKE(2);
// Returns the "$variable" that is the value of `attr`, or nullptr.
const char *pattern_get_variable_name(const Attr *attr);
// Returns the binding of the variable `name`, or nullptr.
const PatternVariable *pattern_find_variable(const PatternMatch *match, const char *name);
// Binds `variable`. Returns false if its name is already bound to a different value.
bool pattern_bind_variable(PatternMatch *match, PatternVariable variable);
// Returns whether `actual`, a number of `dtype`, equals `expected` within the rule's tolerance.
bool pattern_match_number(const PatternMatch *match, DType dtype, double actual, double expected);
// Compares two literals within the rule's tolerance. `actual` may be nullptr.
bool pattern_match_literal(const PatternMatch *match, const Literal *actual, const Literal *expected);
// Compares the values of two attributes within the rule's tolerance.
bool pattern_match_attr_value(const PatternMatch *match, const Attr *actual, const Attr *expected);
// Matches the attributes of `node` against those of the pattern node `expected`, and binds their variables.
bool pattern_match_attrs(PatternMatch *match, const Node *expected, const Node *node);
// Replaces the variables in the attributes of `node`, a copy of a replacement node, by their values. Returns
// false if a value cannot be an attribute.
bool pattern_substitute_attrs(PatternMatch *match, Node *node);
// Fails with a message that the condition `test` must be `expected`.
[[nodiscard]] bool pattern_fail_condition(PassRun *run, const json_t *test, const char *expected);
// Fails unless `test` is a number, a string or a range object.
[[nodiscard]] bool pattern_check_range(PassRun *run, const json_t *test);
// Returns whether `string`, or `number` if `string` is nullptr, satisfies the range `test`.
bool pattern_is_in_range(const PatternMatch *match, const json_t *test, DType dtype, double number,
                         const char *string);
// Parses and validates "where" and "opset" of `rule`.
[[nodiscard]] bool pattern_read_conditions(PassRun *run, const json_t *rule, Pattern *pattern);
// Returns whether all conditions hold for `match`, and binds their variables.
bool pattern_evaluate_conditions(PatternMatch *match);
// Returns the graph value that the pattern value `expected` matched, or nullptr if it is omitted.
Value *pattern_get_matched_value(const Value *expected);
// Returns whether the pattern value `tensor` may match an omitted operand: its name ends with "?".
bool pattern_is_optional_value(const Value *tensor);
// Returns whether the variable `name` is an expression, as in "$($a + 1)".
bool pattern_is_expression(const char *name);
// Fails unless `expression` is well formed and `pattern` binds all its variables.
[[nodiscard]] bool pattern_check_expression(const Pattern *pattern, const char *expression, Arena *arena,
                                            Error *error);
// Evaluates the checked `expression`. Returns false, and reports a match failure, if it has no value.
bool pattern_evaluate_expression(PatternMatch *match, const char *expression, PatternVariable *result);
// Fails unless `pattern` binds the variable `name`, which is not an expression.
[[nodiscard]] bool pattern_check_variable(const Pattern *pattern, const char *name, Error *error);
