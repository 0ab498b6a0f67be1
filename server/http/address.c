#include "http/address.h"

#include "base/bytes.h"

#include <arpa/inet.h>
#include <strings.h>

// Host names are not resolved, because the owner of a name could point it at this machine.
static bool parse_host_and_port(Arena *arena, const char *string, bool needs_port, Address *address) {
    char *host = arena_strdup(arena, string), *colon = strrchr(host, ':');
    int64_t port = 0;
    if (colon && !strchr(colon, ']')) {
        *colon = 0;
        MATCH(string_parse_integer(colon + 1, &port) && port >= 0 && port <= UINT16_MAX);
    } else {
        MATCH(!needs_port);
    }
    if (*host == '[' && string_ends_with(host, "]")) {
        host[strlen(host) - 1] = 0;
        address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)port)};
        return inet_pton(AF_INET6, host + 1, &address->v6.sin6_addr) == 1;
    }
    address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    return inet_pton(AF_INET, strcasecmp(host, "localhost") == 0 ? "127.0.0.1" : host,
                     &address->v4.sin_addr) == 1;
}

bool address_parse(Arena *arena, const char *string, Address *address, Error *error) {
    return parse_host_and_port(arena, string, true, address) ||
           fail(error, ERROR_INVALID,
                "cannot listen on \"%s\": give HOST:PORT, where HOST is localhost or an IP address", string);
}

bool address_is_loopback(const Address *address) {
    if (address->any.sa_family == AF_INET6) return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
    return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

const char *address_format_host(Arena *arena, const Address *address) {
    const void *host =
        address->any.sa_family == AF_INET6 ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr;
    return inet_ntop(address->any.sa_family, host, arena_alloc(arena, INET6_ADDRSTRLEN, 1), INET6_ADDRSTRLEN);
}

bool http_check_origin(Arena *arena, const char *host, const char *origin, Error *error) {
    Address address;
    if (host && !(parse_host_and_port(arena, host, false, &address) && address_is_loopback(&address)))
        return fail(error, ERROR_FORBIDDEN,
                    "the Host header \"%.100s\" is not this machine; use 127.0.0.1 or localhost", host);
    const char *origin_host = origin ? strstr(origin, "://") : nullptr;
    if (!origin || (host && origin_host && strcasecmp(origin_host + 3, host) == 0)) return true;
    return fail(error, ERROR_FORBIDDEN, "requests from the Origin \"%.100s\" are not allowed", origin);
}
