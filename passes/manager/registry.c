#include "manager/registry.h"

#include "base/json_write.h"
#include "base/suggest.h"
#include "manager/parameters.h"

static bool find_pass(const PassRegistry *registry, const char *name, Arena *arena, const Pass **pass,
                      Error *error) {
    const char **names = NEW_ARRAY(arena, const char *, registry->count + 1);
    size_t index;
    for (size_t i = 0; i < registry->count; i++) names[i] = registry->items[i].pass->name;
    TRY(suggestion_find_name(name, names, "pass", &index, error));
    *pass = registry->items[index].pass;
    return true;
}

static const RegisteredPass *find_entry(const PassRegistry *registry, const char *pass_name) {
    EACH (entry, *registry)
        if (string_equal(entry->pass->name, pass_name)) return entry;
    return nullptr;
}

int registry_get_revision(const PassRegistry *registry, const char *pass_name) {
    const RegisteredPass *entry = find_entry(registry, pass_name);
    return entry ? entry->revision : 0;
}

bool registry_is_exact_pass(const PassRegistry *registry, const char *pass_name) {
    const RegisteredPass *entry = find_entry(registry, pass_name);
    return entry && entry->pass->is_exact;
}

bool registry_parse_step(const PassRegistry *registry, Arena *arena, const json_t *request, PassStep *step,
                         Error *error) {
    *step = (PassStep){};
    const char *name = json_get_string(request);
    if (!name && !json_is_object(request))
        return fail(error, ERROR_INVALID,
                    "a pass must be a name or an object with \"name\" and \"params\", not %.200s",
                    request ? json_serialize_compact(arena, request) : "null");
    TRY(name || (json_check_keys(request, STRINGS("name", "params"), error) &&
                 json_require_field(request, "name", error) &&
                 json_read_string_field(request, "name", &name, error)));
    TRY(find_pass(registry, name, arena, &step->pass, error));
    return parameters_validate_request(step->pass, json_get_field(request, "params"), arena, &step->params,
                                       error) ||
           fail_with_context(error, "pass \"%s\"", name);
}

void registry_write_descriptions(const PassRegistry *registry, Buffer *out) {
    json_write_open_field(out, "passes", '[');
    EACH (entry, *registry) {
        json_write_open(out, '{');
        json_write_string_field(out, "name", entry->pass->name);
        json_write_string_field(out, "summary", entry->pass->summary);
        parameters_write_descriptions(entry->pass, out);
        json_write_close(out, '}');
    }
    json_write_close(out, ']');
}

void registry_list_names(const PassRegistry *registry, Buffer *out) {
    EACH (entry, *registry) buffer_printf(out, "%s ", entry->pass->name);
}
