#include "transforms/extract/extract_names.h"

#include "base/suggest.h"
#include "ir/names.h"
#include "ir/order.h"
#include "manager/selection.h"

constexpr size_t MAX_LISTED_BODIES = 4;

// Returns a name such as y:else_branch, or y:branches:2 for an entry of a list of graphs.
static const char *format_body_name(const Scope *body, Arena *arena) {
    const char *name = arena_printf(arena, "%s:%s", node_get_label(body->owner), body->info->attribute_name);
    return body->info->position ? arena_printf(arena, "%s:%d", name, (int)body->info->position - 1) : name;
}

static bool find_body(PassRun *run, const char *name, Scopes *anchors) {
    Suggestion suggestion = {.input = name};
    Scopes tree = scope_list_subtree(run->graph->root, run->arena);
    EACH (scope, tree) {
        if (!(*scope)->owner) continue;
        const char *body_name = format_body_name(*scope, run->arena);
        suggestion_add_candidate(&suggestion, body_name);
        if (string_equal(body_name, name)) PUSH(run->arena, *anchors, *scope);
    }
    if (anchors->count > 1)
        return fail(run->error, ERROR_UNPROCESSABLE,
                    "parameter \"body\" is \"%.200s\", which names %zu bodies", name, anchors->count);
    return anchors->count || fail_unknown(&suggestion, "body", run->error);
}

// Returns the tensors named `name` outside functions.
static Values find_candidates(PassRun *run, const char *name) {
    Values named = names_find_tensors(run->graph, graph_find_name(run->graph, name), run->arena),
           candidates = {};
    EACH (tensor, named)
        if (scope_get_top_level((*tensor)->node->scope) == run->graph->root)
            PUSH(run->arena, candidates, *tensor);
    return candidates;
}

static bool add_anchors(PassRun *run, const char *param, HashMap *seen, Scopes *anchors) {
    json_t *item;
    size_t i;
    json_array_foreach(json_get_field(run->params, param), i, item) {
        if (!json_get_string(item))
            return fail(run->error, ERROR_INVALID, "entry %zu of parameter \"%s\" must be a tensor name", i,
                        param);
        cancellation_check();
        Values candidates = find_candidates(run, json_get_string(item));
        if (candidates.count != 1) continue;
        Scope *scope = candidates.items[0]->node->scope;
        HashMapEntry *entry = hash_map_get_or_add(seen, HASH_KEY(scope));
        if (!entry->value) PUSH(run->arena, *anchors, scope);
        entry->value = scope;
    }
    return true;
}

// Returns the nesting depth of `scope`, or -1 if it neither encloses nor is nested in one of `anchors`.
static int get_related_depth(const Scope *scope, Scopes anchors) {
    int depth = 0;
    EACH (anchor, anchors)
        if (!scope_is_within(scope, *anchor) && !scope_is_within(*anchor, scope)) return -1;
    for (; scope->owner; scope = scope->owner->scope) depth++;
    return depth;
}

static bool fail_ambiguous_name(PassRun *run, const char *name, Values candidates) {
    Buffer *bodies = buffer_new(run->arena);
    for (size_t i = 0; i < MIN(candidates.count, MAX_LISTED_BODIES); i++) {
        const Scope *scope = candidates.items[i]->node->scope;
        if (scope->owner)
            buffer_printf(bodies, "%s\"%.100s\"", bodies->size ? ", " : "",
                          format_body_name(scope, run->arena));
    }
    return fail(run->error, ERROR_UNPROCESSABLE,
                "several bodies have a tensor \"%.200s\"; choose one with \"body\": %s", name,
                buffer_get_string(bodies));
}

static bool resolve_name(PassRun *run, const char *name, Scopes anchors, Value **tensor) {
    Values candidates = find_candidates(run, name);
    if (candidates.count < 2)
        return selection_resolve_tensor(run->graph, name, nullptr, run->arena, tensor, run->error);
    int min_depth = MAX_SCOPE_NESTING + 1, count = 0;
    EACH (candidate, candidates) {
        int depth = get_related_depth((*candidate)->node->scope, anchors);
        if (depth < 0 || depth > min_depth) continue;
        count = depth == min_depth ? count + 1 : 1;
        min_depth = depth;
        *tensor = *candidate;
    }
    return count == 1 || fail_ambiguous_name(run, name, candidates);
}

static bool resolve_names(PassRun *run, const char *param, Scopes anchors, Values *tensors) {
    json_t *item;
    size_t i;
    json_array_foreach(json_get_field(run->params, param), i, item) {
        cancellation_check();
        Value *tensor = nullptr;
        TRY(resolve_name(run, json_get_string(item), anchors, &tensor));
        PUSH(run->arena, *tensors, tensor);
    }
    return true;
}

bool extract_resolve_names(PassRun *run, Values *inputs, Values *outputs) {
    const char *body = json_get_string(json_get_field(run->params, "body"));
    HashMap seen = hash_map_new(run->arena);
    Scopes anchors = {};
    TRY(!body || find_body(run, body, &anchors));
    TRY(add_anchors(run, "inputs", &seen, &anchors) && add_anchors(run, "outputs", &seen, &anchors));
    return resolve_names(run, "inputs", anchors, inputs) && resolve_names(run, "outputs", anchors, outputs);
}
