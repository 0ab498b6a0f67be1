#include "rewrite/skip_remarks.h"

void skip_remarks_emit(PassRun *run) {
    const Node *first_fused = nullptr;
    EACH (scope, run->graph->scopes) {
        const Node *owner = *scope ? (*scope)->owner : nullptr;
        if (!owner || *scope != owner->bodies) continue;
        if (node_is_fused(owner)) {
            if (!first_fused || owner->id < first_fused->id) first_fused = owner;
        } else if (attrs_find(owner->annotations, ANNOTATION_PINNED)) {
            pass_emit_remark(
                run, owner,
                "the node's bodies were skipped because the node has the mark \"" ANNOTATION_PINNED "\"");
        }
    }
    if (first_fused)
        pass_emit_remark(
            run, first_fused,
            "rules skip the bodies of fused nodes such as this node: run the pass before \"fuse\"");
}

bool skip_remarks_is_rule_skipped(const PassRun *run, const char *rule) {
    const json_t *skip = json_get_field(run->params, "skip");
    for (size_t i = 0; i < json_array_size(skip); i++)
        if (string_equal(json_get_string(json_array_get(skip, i)), rule)) return true;
    return false;
}
