// API calls over HTTP, through libcurl.
#include "cli/client.h"
#include "cli/lazy_curl.h"

#include <errno.h>
#include <stdlib.h>

static size_t read_request_body(char *into, size_t size, size_t count, void *context) {
    InputStream *body = context;
    size_t read_size = stream_read_fully(body, into, size * count);
    return body->failure_reason ? CURL_READFUNC_ABORT : read_size;
}

static void release_handle(void *handle) {
    curl_easy_cleanup(handle);
}

static void release_headers(void *headers) {
    curl_slist_free_all(headers);
}

static void close_file(void *stream) {
    fclose(stream);
}

static const char *make_request_url(Arena *arena, CURL *handle, const char *base, const Request *request) {
    Buffer *url = buffer_new(arena);
    buffer_printf(url, "%.*s%s", (int)strlen(base) - string_ends_with(base, "/"), base, request->path);
    EACH (argument, request->query) {
        const char *value = arena_defer(arena, curl_free, curl_easy_escape(handle, argument->value, 0));
        buffer_printf(url, "%c%s=%s", argument == request->query.items ? '?' : '&', argument->key, value);
    }
    return buffer_get_string(url);
}

static bool make_headers(Client *client, const Request *request, struct curl_slist **list) {
    Arena *arena = client->call_arena;
    const char *token = client_get_setting(client, OPT_TOKEN, "PASSBOOK_TOKEN", nullptr);
    const KeyValue headers[] = {{"Passbook-Actor", request->actor},
                                {"Authorization", token ? arena_printf(arena, "Bearer %s", token) : nullptr},
                                {"Prefer", request->prefer},
                                {"Passbook-Source", request->source_id},
                                {"Idempotency-Key", request->idempotency_key}};
    *list = arena_defer(arena, release_headers,
                        curl_slist_append(nullptr, "User-Agent: passbook/" PASSBOOK_VERSION));
    for (const KeyValue *header = headers; header < headers + COUNT_OF(headers); header++) {
        if (!header->value) continue;
        if (strpbrk(header->value, "\r\n"))
            return fail(client->error, ERROR_INVALID, "the header %s must be one line", header->key);
        arena_check_allocation(
            curl_slist_append(*list, arena_printf(arena, "%s: %s", header->key, header->value)));
    }
    return true;
}

// CURLOPT_NOPROXY replaces the user's list, so this extends that list. A proxy would see the token.
static const char *make_no_proxy_list(Arena *arena) {
    const char *user_hosts = getenv("no_proxy");
    if (!user_hosts || !*user_hosts) user_hosts = getenv("NO_PROXY");
    return string_equal(user_hosts, "*")
               ? user_hosts
               : arena_printf(arena, "localhost,127.0.0.1,::1,%s", user_hosts ? user_hosts : "");
}

bool remote_send_request(Client *client, Request *request, Response *response) {
    Arena *arena = client->call_arena;
    Error *error = client->error;
    const char *url = client_get_url(client),
               *ca_path = client_get_setting(client, OPT_CACERT, "PASSBOOK_CACERT", nullptr);
    struct curl_slist *headers;
    TRY(make_headers(client, request, &headers));
    // The response may be a model of many gigabytes.
    FILE *response_file = tmpfile();
    if (!response_file)
        return fail(error, ERROR_INTERNAL, "cannot create a temporary file: %s", strerror(errno));
    arena_defer(arena, close_file, response_file);
    char *curl_error = arena_alloc(arena, CURL_ERROR_SIZE, 1);
    CURL *handle = arena_defer(arena, release_handle, curl_easy_init());
    curl_easy_setopt(handle, CURLOPT_URL, make_request_url(arena, handle, url, request));
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(handle, CURLOPT_NOPROXY, make_no_proxy_list(arena));
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, response_file);
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, curl_error);
    if (ca_path) {
        curl_easy_setopt(handle, CURLOPT_CAINFO, ca_path);
        // libcurl would also search its built-in directory of the system's certificates.
        curl_easy_setopt(handle, CURLOPT_CAPATH, (const char *)nullptr);
    }
    if (request->body) {
        curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, 1L << 20);
        curl_easy_setopt(handle, CURLOPT_READFUNCTION, read_request_body);
        curl_easy_setopt(handle, CURLOPT_READDATA, request->body);
        curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->body->size);
    }
    CURLcode result = curl_easy_perform(handle);
    if (request->body && request->body->failure_reason)
        return fail(error, ERROR_INVALID, "%s", request->body->failure_reason);
    if (result != CURLE_OK)
        return fail(error, ERROR_INVALID, "%s: %s", url,
                    *curl_error ? curl_error : curl_easy_strerror(result));
    if (fflush(response_file))
        return fail(error, ERROR_INTERNAL, "cannot write the response to a temporary file: %s",
                    strerror(errno));
    long status = 0;
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
    *response = (Response){.status = (int)status,
                           .body = stream_from_file(arena, fileno(response_file), 0, ftell(response_file))};
    return true;
}
