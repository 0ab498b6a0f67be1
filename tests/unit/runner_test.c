// Tests the edit log and the verifier, with passes that make invalid or redundant edits.
#include "manager/runner.h"
#include "support.h"

static const char chain_json[] =
    "{'inputs':['x'],'outputs':['c'],'nodes':[{'name':'a','op':'Relu','inputs':['x']},"
    "{'name':'b','op':'Neg','inputs':['a']},{'name':'c','op':'Abs','inputs':['b']}]}";

static PassResult run_test_pass(Arena *arena, Graph *graph, bool (*run)(PassRun *),
                                const char *expected_error) {
    PassStep step = {.pass = &(Pass){.name = "test", .summary = "", .run = run},
                     .params = json_own(arena, json_object())};
    PassResult result;
    Error error = {};
    assert_int_equal(runner_run_step(graph, &step, nullptr, arena, &result, &error), !*expected_error);
    if (!strstr(error.message, expected_error))
        fail_msg("expected an error with \"%s\", but the message is \"%s\"", expected_error, error.message);
    return result;
}

static bool make_cycle(PassRun *run) {
    node_set_operand(find_node_by_name(run->graph, "a"), 0, find_node_by_name(run->graph, "c")->outputs);
    return true;
}

static bool remove_used_node(PassRun *run) {
    node_remove(find_node_by_name(run->graph, "a"));
    return true;
}

static bool duplicate_name(PassRun *run) {
    value_set_name(find_node_by_name(run->graph, "a")->outputs, find_node_by_name(run->graph, "b")->name);
    return true;
}

static bool drop_operand(PassRun *run) {
    node_set_operands(find_node_by_name(run->graph, "b"), nullptr, 0);
    return true;
}

static void test_verifier_rejects_invalid_results(void **state) {
    run_test_pass(*state, graph_from_json(*state, chain_json), make_cycle,
                  "cycle: \"a\" -> \"b\" -> \"c\" -> \"a\"");
    run_test_pass(*state, graph_from_json(*state, chain_json), remove_used_node,
                  "node \"b\" (Neg): input 0 reads \"a\", which is removed");
    run_test_pass(*state, graph_from_json(*state, chain_json), duplicate_name, "\"b\" is defined twice");
    run_test_pass(*state, graph_from_json(*state, chain_json), drop_operand, "input 0 is missing");
}

static bool edit_and_revert_operand(PassRun *run) {
    Node *b = find_node_by_name(run->graph, "b");
    Value *input = node_get_operand(b, 0);
    Node *identity = node_add(b, OP_Identity, nullptr, &input, 1, 1);
    node_set_operand(b, 0, identity->outputs);
    node_set_operand(b, 0, input);
    node_remove(identity);
    return true;
}

static void test_reverted_edits_leave_empty_delta(void **state) {
    PassResult result =
        run_test_pass(*state, graph_from_json(*state, chain_json), edit_and_revert_operand, "");
    assert_true(delta_is_empty(&result.delta));
}

static bool replace_node_twice(PassRun *run) {
    Node *old = find_node_by_name(run->graph, "b");
    for (int step = 0; step < 2; step++) {
        edit_log_set_rule(run->graph, step ? "second" : "first", false);
        Node *new = node_add(old, OP_Exp, nullptr, &old->inputs->value, 1, 1);
        value_replace_uses(old->outputs, new->outputs);
        node_remove(old);
        old = new;
    }
    return true;
}

static void test_origins_refer_to_stored_nodes(void **state) {
    Graph *graph = graph_from_json(*state, chain_json);
    uint32_t original = find_node_by_name(graph, "b")->id;
    Delta delta = run_test_pass(*state, graph, replace_node_twice, "").delta;
    assert_int_equal(delta.nodes.count, 3);
    assert_string_equal(delta.nodes.items[0].rule, "first");
    assert_string_equal(LAST(delta.nodes).rule, "second");
    assert_int_equal(LAST(delta.nodes).origins.count, 1);
    assert_int_equal(LAST(delta.nodes).origins.items[0], original);
}

int main() {
    const struct CMUnitTest tests[] = {TEST(test_verifier_rejects_invalid_results),
                                       TEST(test_reverted_edits_leave_empty_delta),
                                       TEST(test_origins_refer_to_stored_nodes)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
