#include "db/access/tokens.h"

#include "db/connection/statement.h"
#include "db/internal.h"

// A token is 256 random bits, so a plain hash is as hard to reverse as a slow one.
static Digest hash_secret(const char *secret) {
    return digest_compute(secret, strlen(secret));
}

bool token_any_exists(Session *session) {
    return statement_fetch_integer(
        connection_prepare(session_get_reader(session), "SELECT 1 FROM access_token_rows LIMIT 1", ""));
}

bool token_find(Session *session, const char *secret, Arena *arena, Token *token) {
    Digest hash = hash_secret(secret);
    sqlite3_stmt *row = connection_prepare(
        session_get_reader(session),
        "SELECT name, access = 'write' FROM access_token_rows WHERE hash = ? AND revoked_at IS NULL", "b",
        HASH_KEY(hash));
    MATCH(statement_fetch_row(row));
    *token = (Token){bytes_copy(arena, statement_get_bytes(row, 0)).data, sqlite3_column_int(row, 1)};
    sqlite3_reset(row);
    return true;
}

bool token_add(Session *session, Token token, const char **secret, Error *error) {
    Digest random = digest_generate_random();
    *secret = arena_printf(session->arena, "pb_%s", digest_to_hex(&random).string);
    Digest hash = hash_secret(*secret);
    return session_execute_write(
               session, writer_run_transaction,
               "INSERT OR IGNORE INTO access_token_rows (hash, name, access) VALUES (?, ?, ?)", "btt",
               HASH_KEY(hash), token.name, token.can_write ? "write" : "read") ||
           fail(error, ERROR_CONFLICT, "there is a token \"%s\" already; revoke the existing token first",
                token.name);
}

bool token_revoke(Session *session, const char *name, Error *error) {
    return session_execute_write(session, writer_run_transaction,
                                 "UPDATE access_token_rows SET revoked_at = strftime('%Y-%m-%dT%H:%M:%fZ')"
                                 " WHERE name = ? AND revoked_at IS NULL",
                                 "t", name) ||
           fail(error, ERROR_NOT_FOUND, "there is no token \"%.200s\"", name);
}

Bytes token_list_all(Session *session) {
    return statement_fetch_bytes(
        session->arena,
        connection_prepare(
            session_get_reader(session),
            "SELECT json_object('tokens', json_group_array(json_object('name', name, 'access', access,"
            " 'created_at', created_at, 'revoked_at', revoked_at))) || char(10)"
            " FROM (SELECT * FROM access_token_rows ORDER BY name, created_at)",
            ""));
}
