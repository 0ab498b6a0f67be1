// Makes the first allocation or I/O call of a request fail, then the second, and so on. After each fault, the
// history must be unchanged or complete, and must pass `check`.
#include "faults.h"
#include "support.h"

#include <limits.h>

static const char model[] =
    "{'inputs':[{'name':'x','dtype':'float32','shape':['batch',9]},{'name':'c','dtype':'bool','shape':[]}],"
    "'outputs':['y'],'nodes':["
    "{'name':'w','op':'Const','attrs':{'value':{'dtype':'float32','shape':[9],'values':[1,2,3,4,5,6,7,8,9]}}}"
    ","
    "{'name':'n','op':'Neg','inputs':['w']},{'name':'a','op':'Add','inputs':['x','n']},"
    "{'name':'b','op':'Identity','inputs':['a']},{'name':'r','op':'Relu','inputs':['b']},"
    "{'name':'y','op':'If','inputs':['c'],'graphs':{"
    "'then_branch':{'nodes':[{'name':'t','op':'Abs','inputs':['r']}],'outputs':['t']},"
    "'else_branch':{'nodes':[{'name':'e','op':'Exp','inputs':['r']}],'outputs':['e']}}}]}";

typedef struct {
    Bytes initial_model; // submitted before the request; may be empty
    const char *request_line;
    Bytes body;
    long max_trial_count; // for each kind of fault, spread evenly; PASSBOOK_ALL_FAULTS lifts the limit
} Scenario;

typedef struct {
    int status;
    long call_count;
    DigestHex before, after;
} Trial;

// Returns a digest of the head and of the number of versions.
static DigestHex compute_state_digest(Database *database, Arena *arena) {
    LocalResponse head =
        local_api_send_request(database, arena, "GET /v1/graphs/g/export?format=text", bytes_from_string(""));
    LocalResponse history =
        local_api_send_request(database, arena, "GET /v1/graphs/g/history", bytes_from_string(""));
    assert_true(head.status == 200 || head.status == 404);
    Hasher hasher = hasher_new();
    hasher_update(&hasher, head.body.data, head.body.size);
    for (const char *match = history.body.data; (match = strstr(match + 1, "\"hash\""));)
        hasher_update(&hasher, "+", 1);
    Digest digest = hasher_finish(&hasher);
    return digest_to_hex(&digest);
}

static Trial run_trial(const Scenario *scenario, FaultKind kind, long call_index, bool is_persistent) {
    Arena *arena = arena_new();
    Database *database = local_api_open_database(arena);
    if (scenario->initial_model.size)
        assert_int_equal(
            local_api_send_request(database, arena, "PUT /v1/graphs/g", scenario->initial_model).status, 201);
    Trial trial = {.before = compute_state_digest(database, arena)};
    fault_arm(kind, call_index, is_persistent);
    LocalResponse response = local_api_send_request(database, arena, scenario->request_line, scenario->body),
                  check_response;
    trial.call_count = fault_disarm();
    trial.status = response.status;
    trial.after = compute_state_digest(database, arena);
    if (response.status >= 300 && response.status != 500)
        fail_msg("fault %ld of kind %d was reported as a client error: %s", call_index, kind,
                 response.body.data);
    if (!local_api_check_database(database, arena, &check_response))
        fail_msg("fault %ld of kind %d: %s", call_index, kind, check_response.body.data);
    arena_free(arena);
    return trial;
}

static void sweep_faults(const Scenario *scenario) {
    for (FaultKind kind = 0; kind < FAULT_KIND_COUNT; kind++) {
        Trial baseline = run_trial(scenario, kind, LONG_MAX, false);
        long stride = getenv("PASSBOOK_ALL_FAULTS") ? 1 : 1 + baseline.call_count / scenario->max_trial_count,
             failure_count = 0;
        assert_in_range(baseline.status, 200, 201);
        assert_string_not_equal(baseline.before.string, baseline.after.string);
        for (long call_index = 0; call_index < baseline.call_count; call_index += stride) {
            for (int is_persistent = 0; is_persistent < 2; is_persistent++) {
                Trial trial = run_trial(scenario, kind, call_index, is_persistent);
                bool is_unchanged =
                    trial.status == 500 && string_equal(trial.after.string, baseline.before.string);
                failure_count += is_unchanged;
                if (!is_unchanged && !string_equal(trial.after.string, baseline.after.string))
                    fail_msg("fault %ld of kind %d: status %d, and a damaged history", call_index, kind,
                             trial.status);
            }
        }
        assert_true(failure_count > 0);
    }
}

static void submit_is_atomic_under_faults(void **state) {
    sweep_faults(&(Scenario){.initial_model = {},
                             .request_line = "PUT /v1/graphs/g",
                             .body = json_from_single_quoted(*state, model),
                             .max_trial_count = 40});
}

static void submit_to_existing_graph_is_atomic_under_faults(void **state) {
    Bytes initial_model = json_from_single_quoted(
        *state, "{'inputs':['x'],'outputs':['r'],'nodes':[{'name':'r','op':'Relu','inputs':['x']}]}");
    sweep_faults(&(Scenario){.initial_model = initial_model,
                             .request_line = "PUT /v1/graphs/g",
                             .body = json_from_single_quoted(*state, model),
                             .max_trial_count = 20});
}

static void runs_are_atomic_under_faults(void **state) {
    static const char *const requests[] = {
        "{'passes':['simplify',{'name':'partition','params':{'limits':{'nodes':2}}},'inline']}",
        "{'passes':['simplify',{'name':'shard','params':{'cut':'N'}},'fuse','unfold']}",
        "{'passes':['assign-streams','lower','schedule','check-plan']}",
        "{'passes':[{'name':'edit','params':{'steps':{'do':'bypass','select':'b'}}},{'name':'rewrite','"
        "params':{'rules':"
        "{'match':{'name':'y','op':'Relu','inputs':['x']},'replace':{'name':'y','op':'Abs','inputs':['x']}}}}"
        "]}",
    };
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        sweep_faults(&(Scenario){.initial_model = json_from_single_quoted(*state, model),
                                 .request_line = "POST /v1/graphs/g/passes",
                                 .body = json_from_single_quoted(*state, requests[i]),
                                 .max_trial_count = 20});
}

// Too large for a graph's memory, so that chunks are written ahead of the commit.
static void large_submit_is_atomic_under_faults(void **state) {
    constexpr size_t SIZE = RESIDENT_BYTES + (9 << 20);
    // ONNX: IR 8, opset 17, and a graph whose output "w" is an initializer of SIZE bytes.
    static const char head[] =
        "\x08\x08\x42\x02\x10\x11\x3a\x99\x80\xc0\x10\x62\x03\x0a\x01w\x2a\x8f\x80\xc0\x10"
        "\x08\x80\x80\xc0\x10\x10\x02\x42\x01w\x4a\x80\x80\xc0\x10";
    char *file = arena_alloc(*state, sizeof head - 1 + SIZE, 1);
    memcpy(file, head, sizeof head - 1);
    for (size_t chunk = 0; chunk < SIZE / CHUNK_BYTES; chunk++)
        file[sizeof head + chunk * CHUNK_BYTES] = (char)chunk;
    sweep_faults(&(Scenario){.initial_model = {},
                             .request_line = "PUT /v1/graphs/g",
                             .body = {file, sizeof head - 1 + SIZE},
                             .max_trial_count = 5});
}

typedef struct {
    Arena *arena;
    int deferred_count, released_count;
} DeferTest;

static void count_release(void *count) {
    ++*(int *)count;
}

static bool defer_until_throw(void *context, Error *) {
    DeferTest *test = context;
    fault_arm(FAULT_HEAP, 0, true);
    while (++test->deferred_count < 1000000) arena_defer(test->arena, count_release, &test->released_count);
    return true;
}

static void arena_defer_releases_each_resource_once_after_failed_allocations(void **state) {
    DeferTest test = {.arena = arena_new_child(*state)};
    Error error;
    for (int i = 0; i < 3; i++) assert_false(error_try(defer_until_throw, &test, &error));
    fault_disarm();
    arena_defer(test.arena, count_release, &test.released_count);
    arena_clear(test.arena);
    assert_int_equal(test.released_count, test.deferred_count + 1);
}

int main() {
    faults_install();
    const struct CMUnitTest tests[] = {
        TEST(arena_defer_releases_each_resource_once_after_failed_allocations),
        TEST(submit_is_atomic_under_faults), TEST(submit_to_existing_graph_is_atomic_under_faults),
        TEST(runs_are_atomic_under_faults), TEST(large_submit_is_atomic_under_faults)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
