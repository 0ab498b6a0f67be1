#include "cli/compare_options.h"

#include "api/handler.h"
#include "cli/requests.h"
#include "formats/archive/npz.h"

static bool add_inputs(Client *client, const char *path, json_t *object) {
    Arena *arena = client->arena;
    Bytes bytes;
    json_t *inputs;
    if (string_equal(path, "@profile")) {
        json_set_field(object, "inputs", json_string("profile"));
        return true;
    }
    TRY(options_read_file(arena, path, &bytes, client->error));
    TRY((bytes_start_with(bytes, "PK") ? npz_read(arena, bytes, INPUTS_BODY_LIMIT, &inputs, client->error)
                                       : json_parse(arena, bytes, &inputs, client->error)) ||
        fail_with_context(client->error, "%s", path));
    json_set_field(object, "inputs", json_incref(inputs));
    return true;
}

bool client_add_compare_settings(Client *client, json_t *object) {
    for (const Option *option =
             (const Option[]){OPT_SEED, OPT_TOLERANCE, OPT_SIZES, OPT_SAMPLES, OPT_MAX_ERROR, OPTION_COUNT};
         *option != OPTION_COUNT; option++) {
        json_t *value;
        if (!client_get_option(client, *option)) continue;
        const char *key = options_get_api_key(client->arena, *option);
        TRY(options_parse_value(client->arena, client_get_option(client, *option), &value, client->error) ||
            fail_with_context(client->error, "--%s", option_table[*option].name));
        json_set_field(object, key, json_incref(value));
    }
    if (client_get_option(client, OPT_LAYERS)) json_set_field(object, "layers", json_true());
    return !client_get_option(client, OPT_INPUTS) ||
           add_inputs(client, client_get_option(client, OPT_INPUTS), object);
}

bool client_add_verify_settings(Client *client, json_t *body) {
    json_t *settings = json_own(client->arena, json_object());
    TRY(client_add_compare_settings(client, settings));
    if (!client_get_option(client, OPT_VERIFY))
        return !json_object_size(settings) ||
               fail(client->error, ERROR_INVALID,
                    "--inputs, --seed, --samples, --max-error, --sizes and --tolerance need --verify");
    json_set_field(body, "verify", json_object_size(settings) ? json_incref(settings) : json_true());
    return true;
}
