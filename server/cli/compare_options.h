// Converts the options that control a comparison (compare, bisect and --verify) to request fields.
#pragma once

#include "cli/client.h"

constexpr OptionSet COMPARE_OPTIONS =
    WITH(INPUTS) | WITH(SEED) | WITH(TOLERANCE) | WITH(SIZES) | WITH(SAMPLES) | WITH(MAX_ERROR);

// Adds each of COMPARE_OPTIONS that was given to `object`.
[[nodiscard]] bool client_add_compare_settings(Client *client, json_t *object);
// Adds "verify" to the `body` of a run if --verify was given. Fails on COMPARE_OPTIONS without --verify.
[[nodiscard]] bool client_add_verify_settings(Client *client, json_t *body);
