#include "analysis/effects.h"

#include "ir/order.h"
#include "ir/schema/graphengine.h"
#include "ir/schema/schema.h"
#include "ops/context.h"

static Effect classify_scope(EffectCache *effects, Scope *scope) {
    if (!scope || effects->depth > MAX_SCOPE_NESTING) return EFFECT_UNKNOWN;
    HashMapEntry *entry = hash_map_get_or_add(&effects->scopes, HASH_KEY(scope));
    if (entry->value) return *(Effect *)entry->value;
    // A recursive call reads this entry, and gets EFFECT_UNKNOWN because it may never return.
    Effect *cached = entry->value = NEW(effects->scopes.arena, Effect), max_effect = EFFECT_NONE;
    *cached = EFFECT_UNKNOWN;
    effects->depth++;
    Nodes members = scope_get_nodes(scope);
    EACH (member, members) {
        Effect effect = effect_classify_node(effects, *member);
        if (effect > max_effect) max_effect = effect;
    }
    effects->depth--;
    return *cached = max_effect;
}

Effect effect_classify_node(EffectCache *effects, const Node *node) {
    if (node_get_opcode(node) == OP_Unknown)
        return ge_schema_get_family(node) == GE_FAMILY_RANDOM ? EFFECT_RANDOM : EFFECT_UNKNOWN;
    if (node_get_opcode(node) == OP_Call) return classify_scope(effects, node_get_callee(node));
    // An operator has the same effect in every version.
    Randomness randomness = schema_get_versions(node_get_opcode(node)).items->randomness;
    if (randomness == RANDOM_ALWAYS ||
        (randomness == RANDOM_IN_TRAINING_MODE && op_can_use_training_mode(node)))
        return EFFECT_RANDOM;
    Effect max_effect = EFFECT_NONE;
    for (Scope *body = node->bodies; body; body = body->next_body) {
        Effect effect = classify_scope(effects, body);
        if (effect > max_effect) max_effect = effect;
    }
    return max_effect;
}
