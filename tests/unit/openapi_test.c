// Checks that the OpenAPI document and the route table describe the same routes.
#include "api/api.h"
#include "base/json_read.h"
#include "support.h"

#include <ctype.h>

static json_t *get_documented_query_keys(Arena *arena, const json_t *operation) {
    const json_t *shared =
        json_get_field(json_get_field(api_build_openapi(arena), "components"), "parameters");
    json_t *keys = json_own(arena, json_object()), *parameter;
    size_t i;
    json_array_foreach(json_get_field(operation, "parameters"), i, parameter) {
        const char *reference = json_get_string(json_get_field(parameter, "$ref"));
        if (reference) parameter = json_get_field(shared, strrchr(reference, '/') + 1);
        assert_non_null(parameter);
        if (string_equal(json_get_string(json_get_field(parameter, "in")), "query"))
            json_set_field(keys, json_get_string(json_get_field(parameter, "name")), json_true());
    }
    return keys;
}

static void every_route_is_documented_with_its_query(void **state) {
    const json_t *paths = json_get_field(api_build_openapi(*state), "paths");
    EACH_ROUTE (route) {
        char *method = arena_strdup(*state, route->method);
        for (char *letter = method; *letter; letter++) *letter = (char)tolower(*letter);
        const json_t *operation = json_get_field(json_get_field(paths, route->pattern), method);
        if (!operation) fail_msg("%s %s is not documented", route->method, route->pattern);
        const json_t *keys = get_documented_query_keys(*state, operation);
        size_t count = 0;
        for (; route->query_keys[count]; count++)
            assert_non_null(json_get_field(keys, route->query_keys[count]));
        assert_int_equal(json_object_size(keys), count);
    }
}

static void document_has_no_extra_routes(void **state) {
    size_t documented_count = 0, route_count = 0;
    const char *path;
    json_t *methods, *paths = json_get_field(api_build_openapi(*state), "paths");
    json_object_foreach(paths, path, methods) documented_count += json_object_size(methods);
    EACH_ROUTE (route) route_count++;
    assert_int_equal(documented_count, route_count);
}

int main() {
    const struct CMUnitTest tests[] = {TEST(every_route_is_documented_with_its_query),
                                       TEST(document_has_no_extra_routes)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
