// Authenticates and authorises requests.
#include "db/access/tokens.h"
#include "service/internal.h"

#include <strings.h>
#include <unistd.h>

// Accepts root and the server's own user. Both can write the database file anyway, so they gain nothing by
// choosing their actor.
static bool check_local_user(const uid_t *peer_uid, Error *error) {
    static const char hint[] = "create a token with `passbook token add NAME`";
    if (!peer_uid)
        return fail(error, ERROR_FORBIDDEN,
                    "this server has no tokens, and cannot identify the owner of the client's socket through "
                    "NETLINK_SOCK_DIAG; %s",
                    hint);
    return *peer_uid == 0 || *peer_uid == geteuid() ||
           fail(error, ERROR_FORBIDDEN,
                "this server has no tokens, and serves only root and the server's own user (uid %u), not uid "
                "%u; %s",
                geteuid(), *peer_uid, hint);
}

static bool authenticate_request(RequestState *state, Session *session, Error *error) {
    static const char scheme[] = "Bearer ";
    const char *credentials = state->request->authorization;
    Token token;
    if (!state->service->options.is_exposed && !token_any_exists(session)) {
        TRY(check_local_user(state->request->peer_uid, error));
        state->can_write = state->is_unauthenticated = true;
        return true;
    }
    if (!credentials || strncasecmp(credentials, scheme, strlen(scheme)) != 0)
        return fail(error, ERROR_UNAUTHENTICATED,
                    "this server needs a token: send \"Authorization: Bearer TOKEN\", or set PASSBOOK_TOKEN");
    credentials += strlen(scheme);
    if (!token_find(session, credentials + strspn(credentials, " "), state->arena, &token))
        return fail(error, ERROR_UNAUTHENTICATED, "the token is unknown, or has been revoked");
    state->request->actor = token.name;
    state->has_token = true;
    state->can_write = token.can_write;
    return true;
}

bool request_check_access(RequestState *state, Error *error) {
    if (state->route && state->route->flags & ROUTE_PUBLIC) return true;
    Arena *scratch = arena_new_child(state->arena);
    bool is_authenticated =
        authenticate_request(state, session_open(state->service->database, scratch), error);
    arena_clear(scratch);
    TRY(is_authenticated);
    bool is_read_only = state->service->options.is_read_only;
    state->can_write &= !is_read_only;
    if (state->can_write || !route_is_write(state->route)) return true;
    return is_read_only
               ? fail(error, ERROR_FORBIDDEN, "this server is read-only")
               : fail(error, ERROR_FORBIDDEN, "the token \"%s\" is read-only", state->request->actor);
}
