// Validates the events that compute nodes list in their annotations, and sorts nodes by them.
#include "backend/lower/convert.h"
#include "ir/order.h"
#include "ir/verify.h"

#include <inttypes.h>

#define RERUN_HINT "; run \"assign-streams\" again"

EventNumbers lower_get_node_events(const Node *node, const char *annotation_name) {
    const Attr *list = attrs_find(node->annotations, annotation_name);
    return list ? (EventNumbers){list->ints, list->count} : (EventNumbers){};
}

StreamEvent *lower_get_event(Lowering *lowering, int64_t number) {
    HashMapEntry *entry = hash_map_get_or_add(&lowering->events, HASH_KEY(number));
    if (!entry->value) entry->value = NEW(lowering->arena, StreamEvent);
    return entry->value;
}

static bool register_events(Lowering *lowering, Node *node, bool is_sender) {
    cancellation_check();
    Error *error = lowering->run->error;
    const Attr *list = attrs_find(node->annotations, is_sender ? ANNOTATION_SENDS : ANNOTATION_WAITS);
    for (size_t i = 0; list && i < list->count; i++) {
        if (list->kind != ATTR_INT || list->ints[i] < 0 || list->ints[i] > INT32_MAX)
            return fail(error, ERROR_UNPROCESSABLE, "mark \"%s\" must list event numbers from 0 to %d",
                        list->name, INT32_MAX);
        StreamEvent *event = lower_get_event(lowering, list->ints[i]);
        Node **endpoint = is_sender ? &event->sender : &event->receiver;
        if (*endpoint)
            return fail(error, ERROR_UNPROCESSABLE, "event %" PRId64 " has another %s, \"%.200s\"" RERUN_HINT,
                        list->ints[i], is_sender ? "sender" : "receiver", node_get_label(*endpoint));
        *endpoint = node;
        lowering->next_event = MAX(lowering->next_event, list->ints[i] + 1);
    }
    return true;
}

static bool check_event_endpoints(Lowering *lowering, const Node *node, bool is_sender) {
    EventNumbers numbers = lower_get_node_events(node, is_sender ? ANNOTATION_SENDS : ANNOTATION_WAITS);
    EACH (number, numbers) {
        const StreamEvent *event = lower_get_event(lowering, *number);
        const Node *other = is_sender ? event->receiver : event->sender;
        if (!other || other->scope != node->scope)
            return fail(lowering->run->error, ERROR_UNPROCESSABLE, "event %" PRId64 " has no %s%s" RERUN_HINT,
                        *number, is_sender ? "receiver" : "sender", other ? " in this scope" : "");
    }
    return true;
}

bool lower_pair_events(Lowering *lowering) {
    Scopes scopes = placement_list_scopes(lowering->graph, lowering->arena);
    Error *error = lowering->run->error;
    EACH (scope, scopes)
        EACH (node, (*scope)->members)
            TRY((register_events(lowering, *node, true) && register_events(lowering, *node, false)) ||
                fail_at_node(*node, error));
    EACH (scope, scopes)
        EACH (node, (*scope)->members)
            TRY((check_event_endpoints(lowering, *node, true) &&
                 check_event_endpoints(lowering, *node, false)) ||
                fail_at_node(*node, error));
    return true;
}

// Each event is a temporary control edge while the scope is sorted.
bool lower_sort_with_events(Lowering *lowering, Scope *scope, Nodes *sorted) {
    Nodes members = scope_get_nodes(scope);
    EACH (node, members) {
        EventNumbers waits = lower_get_node_events(*node, ANNOTATION_WAITS);
        EACH (number, waits)
            node_append_input(*node, node_ensure_control_output(lower_get_event(lowering, *number)->sender),
                              nullptr);
    }
    if (!scope_sort_topologically(scope, lowering->arena, sorted, lowering->run->error)) {
        lowering->run->error->kind = ERROR_UNPROCESSABLE;
        return fail_with_context(lowering->run->error, "the events would deadlock" RERUN_HINT);
    }
    EACH (node, members)
        for (size_t remaining_count = lower_get_node_events(*node, ANNOTATION_WAITS).count; remaining_count;
             remaining_count--)
            input_remove(&(*node)->inputs[(*node)->input_count - 1]);
    return true;
}
