// rewrite: applies a user's rules with the rewrite driver until none matches. Linear in the graph size.
//
// Rules loop if they keep rewriting their own replacements. So each new node has a generation, one more than
// the minimum among the nodes that it replaced, and the pass fails if that exceeds MAX_GENERATIONS.
#include "rewrite/pattern.h"

#include <stdio.h>

static constexpr int MAX_RULES = 1000;
static constexpr int MAX_TOTAL_VARIANTS = 4096;
static constexpr int MAX_GENERATIONS = 100;
static constexpr int MAX_NEAR_MISSES = 100;

typedef struct UserRule UserRule;

// The chain of rule applications that created a node.
typedef struct Lineage {
    const UserRule *rule;
    const struct Lineage *parent;
    int generation;
} Lineage;

// A partial match, which is reported as a remark.
typedef struct {
    Node *node;
    double score; // the fraction of the pattern's operators that matched
    char reason[600];
} NearMiss;

// The state that all rules of a run share.
typedef struct {
    HashMap lineages;            // from each node that a rule created to its Lineage
    HashMap selected;            // the allowed roots of a match, if the parameter "nodes" is given
    int iteration;               // the iteration that the near misses are from
    VEC(NearMiss *) near_misses; // the best near misses, by descending score
    size_t near_miss_count;      // including those that were not kept
    const Lineage *latest;       // of the latest replacement
} RewriteState;

// One variant of a rule with alternatives of operators. All variants have the same interned name.
struct UserRule {
    Rule rule; // first, so that Rewriter.rule converts to a UserRule
    Pattern pattern;
    RewriteState *state;
};

static void record_near_miss(const UserRule *rule, const PatternMatch *match) {
    RewriteState *state = rule->state;
    double score = (double)match->best_matched_count / (double)rule->pattern.match_order.count;
    state->near_miss_count++;
    if (state->near_misses.count == MAX_NEAR_MISSES && LAST(state->near_misses)->score >= score) return;
    if (state->near_misses.count < MAX_NEAR_MISSES)
        PUSH(match->rewriter->run->arena, state->near_misses, NEW(match->rewriter->run->arena, NearMiss));
    NearMiss *entry = LAST(state->near_misses), **position = &LAST(state->near_misses);
    *entry = (NearMiss){.node = match->root, .score = score};
    snprintf(entry->reason, sizeof entry->reason, "rule \"%.100s\" matches %zu of %zu operators: %s",
             rule->rule.name, match->best_matched_count, rule->pattern.match_order.count, match->reason);
    for (; position > state->near_misses.items && position[-1]->score < score; position--)
        *position = position[-1];
    *position = entry;
}

static bool fail_on_loop(const Lineage *lineage, Arena *arena, Error *error) {
    Buffer *names = buffer_new(arena);
    HashMap seen = hash_map_new(arena);
    for (int i = 0; lineage && i < MAX_GENERATIONS / 2; lineage = lineage->parent, i++) {
        HashMapEntry *entry = hash_map_get_or_add(&seen, bytes_from_string(lineage->rule->rule.name));
        if (!entry->value)
            buffer_printf(names, "%s\"%.60s\"", names->size ? ", " : "", lineage->rule->rule.name);
        entry->value = entry;
    }
    return fail(
        error, ERROR_UNPROCESSABLE,
        "the rules loop: the nodes that %.600s created keep being rewritten; narrow a pattern, or give "
        "a rule \"once\": true",
        buffer_get_string(names));
}

// Returns the lineage of the replacement of `match`, or nullptr if a rule with "once" matched a node derived
// from its own replacement.
static const Lineage *derive_lineage(const UserRule *rule, const PatternMatch *match) {
    Lineage lineage = {.rule = rule, .parent = nullptr, .generation = INT32_MAX};
    EACH (expected, match->nodes) {
        const Lineage *parent = hash_map_get(&rule->state->lineages, HASH_KEY((*expected)->pass_data));
        for (const Lineage *ancestor = parent; ancestor && rule->pattern.once; ancestor = ancestor->parent)
            if (ancestor->rule->rule.name == rule->rule.name) return nullptr;
        int generation = parent ? parent->generation + 1 : 1;
        if (generation < lineage.generation && !rule->pattern.allows_other_users[(*expected)->id])
            lineage = (Lineage){.rule = rule, .parent = parent, .generation = generation};
    }
    return CLONE(match->rewriter->run->arena, &lineage, 1);
}

static bool apply_user_rule(Rewriter *rewriter, Node *node) {
    const UserRule *rule = (const UserRule *)rewriter->rule;
    RewriteState *state = rule->state;
    if (state->iteration != rewriter->iteration_count) state->near_miss_count = state->near_misses.count = 0;
    state->iteration = rewriter->iteration_count;
    MATCH(!json_get_field(rewriter->run->params, "nodes") || hash_map_get(&state->selected, HASH_KEY(node)) ||
          hash_map_get(&state->lineages, HASH_KEY(node)));
    size_t operator_count = rule->pattern.match_order.count;
    PatternMatch match = {.rewriter = rewriter,
                          .pattern = &rule->pattern,
                          .root = node,
                          .near_miss_threshold =
                              rewriter->run->dry_run ? (operator_count + 1) / 2 : operator_count};
    size_t first_new_id = rewriter->graph->nodes.count;
    bool matched = pattern_match(&match);
    const Lineage *lineage = matched ? derive_lineage(rule, &match) : nullptr;
    bool replaced = lineage && pattern_replace(&match);
    if (!replaced && match.best_matched_count && (!matched || lineage)) record_near_miss(rule, &match);
    pattern_end_match(&match);
    MATCH(replaced);
    for (size_t id = first_new_id; id < rewriter->graph->nodes.count; id++)
        hash_map_get_or_add(&state->lineages, HASH_KEY(rewriter->graph->nodes.items[id]))->value =
            (void *)lineage;
    state->latest = lineage;
    rewriter->is_aborted |= lineage->generation > MAX_GENERATIONS;
    return true;
}

typedef VEC(const Rule *) Rules;

// Appends each variant of the rule `object` to `rules`.
static bool read_rule(PassRun *run, const json_t *object, size_t index, RewriteState *state, Rules *rules) {
    const char *name = arena_printf(run->arena, "rule-%zu", index);
    json_t *variants;
    if (!json_is_object(object))
        return fail(run->error, ERROR_INVALID, "a rule must be an object with \"match\" and \"replace\"");
    TRY(json_read_string_field(object, "name", &name, run->error) &&
        pattern_expand_alternatives(run, object, &variants));
    if (rules->count + json_array_size(variants) > MAX_TOTAL_VARIANTS)
        return fail(run->error, ERROR_TOO_LARGE, "the rules have more than %d combinations of operators",
                    MAX_TOTAL_VARIANTS);
    for (size_t i = 0; i < json_array_size(variants); i++) {
        UserRule *rule = NEW(run->arena, UserRule);
        TRY(pattern_read(run, json_array_get(variants, i), &rule->pattern));
        OpCode *ops = NEW_ARRAY(run->arena, OpCode, 2);
        *ops = node_get_opcode(rule->pattern.match_order.items[0]);
        rule->rule = (Rule){.name = graph_intern_string(run->graph, bytes_from_string(name)),
                            .ops = *ops ? ops : nullptr,
                            .apply = apply_user_rule,
                            .accepts_all_nodes = true};
        rule->state = state;
        PUSH(run->arena, *rules, &rule->rule);
    }
    return true;
}

static bool read_rules(PassRun *run, RewriteState *state, const Rule ***result) {
    const json_t *list = json_get_field(run->params, "rules");
    HashMap names = hash_map_new(run->arena);
    Rules rules = {};
    json_t *object;
    size_t i;
    if (!json_array_size(list) || json_array_size(list) > MAX_RULES)
        return fail(run->error, ERROR_INVALID, "\"rules\" must list from 1 to %d rules, not %zu", MAX_RULES,
                    json_array_size(list));
    json_array_foreach(list, i, object) {
        const char *name = json_get_string(json_get_field(object, "name"));
        if (!read_rule(run, object, i, state, &rules))
            return name ? fail_with_context(run->error, "rules[%zu] (%.100s)", i, name)
                        : fail_with_context(run->error, "rules[%zu]", i);
        assert(rules.count); // every rule has a variant
        HashMapEntry *entry = hash_map_get_or_add(&names, bytes_from_string(LAST(rules)->name));
        if (entry->value)
            return fail(run->error, ERROR_INVALID, "rules[%zu]: \"name\": another rule is called \"%.100s\"",
                        i, LAST(rules)->name);
        entry->value = entry;
    }
    PUSH(run->arena, rules, nullptr);
    *result = rules.items;
    return true;
}

static bool check_rewrite_params(const json_t *params, Arena *arena, Error *error) {
    const Rule **rules;
    return read_rules(
        &(PassRun){.graph = graph_new(arena, nullptr), .arena = arena, .params = params, .error = error},
        nullptr, &rules);
}

static bool run_rewrite(PassRun *run) {
    RewriteState state = {.lineages = hash_map_new(run->arena), .selected = hash_map_new(run->arena)};
    Nodes selected = pass_get_nodes(run, "nodes");
    const Rule **rules;
    EACH (node, selected) hash_map_get_or_add(&state.selected, HASH_KEY(*node))->value = *node;
    TRY(read_rules(run, &state, &rules));
    if (!rewriter_run_to_fixed_point(run, rules)) return fail_on_loop(state.latest, run->arena, run->error);
    EACH (miss, state.near_misses)
        if ((*miss)->node->scope) pass_emit_remark(run, (*miss)->node, "%s", (*miss)->reason);
    if (state.near_miss_count) pass_set_stat(run, "near_misses", (int64_t)state.near_miss_count);
    return true;
}

const Pass rewrite_pass = {
    .name = "rewrite",
    .summary = "Replaces every match of a rule's pattern, until none is left.",
    .params =
        (const Param[]){
            {.name = "rules",
             .kind = PARAM_LIST,
             .summary = "Objects with `match`, `replace` and optionally `name` and `where`.",
             .required = true},
            {.name = "nodes", .kind = PARAM_NODES, .summary = "Only matches that end at these nodes."},
            KEEP_PARAM,
            {}},
    .run = run_rewrite,
    .check_params = check_rewrite_params,
    .analyses = ANALYSIS_SHAPES};
