// Parses and classifies socket addresses, and protects a server without tokens from cross-origin requests.
#pragma once

#include "base/arena.h"

#include <netinet/in.h>

typedef union {
    struct sockaddr any; // its sa_family selects the member
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

// Parses HOST:PORT, where HOST is "localhost", an IPv4 address, or an IPv6 address in brackets.
[[nodiscard]] bool address_parse(Arena *arena, const char *string, Address *address, Error *error);
// Returns whether `address` is in 127.0.0.0/8 or is ::1.
bool address_is_loopback(const Address *address);
// Returns the numeric host of `address`, without the port.
const char *address_format_host(Arena *arena, const Address *address);
// Fails on a `host` that is not loopback, which indicates DNS rebinding, and on an `origin` other than the
// server's own. Either header may be nullptr.
[[nodiscard]] bool http_check_origin(Arena *arena, const char *host, const char *origin, Error *error);
