// Named bearer tokens: the command line adds and revokes them, and the service looks them up. Only the hash
// of each secret is stored.
#pragma once

#include "db/db.h"

typedef struct {
    const char *name; // recorded as the actor of the token's requests
    bool can_write;   // false for read-only access
} Token;

// Returns whether a token was ever added, even if it has been revoked.
bool token_any_exists(Session *session);
// Returns whether `secret` belongs to an unrevoked token. The token's name is allocated in `arena`.
bool token_find(Session *session, const char *secret, Arena *arena, Token *token);
// Stores `token` with a new random `*secret`. Fails if an unrevoked token has the same name.
[[nodiscard]] bool token_add(Session *session, Token token, const char **secret, Error *error);
// Revokes the token `name`. Fails if there is no unrevoked token of that name.
[[nodiscard]] bool token_revoke(Session *session, const char *name, Error *error);
// Returns the JSON document {"tokens": […]}, which includes revoked tokens.
Bytes token_list_all(Session *session);
