// The HTTP server: libmicrohttpd in front of a Service. Each connection has its own thread, so a slow request
// blocks no other.
#pragma once

#include "http/address.h"
#include "service/service.h"

typedef struct {
    Address address;          // where to listen
    Bytes certificate, key;   // in PEM, followed by a zero; nullptr without TLS
    int idle_timeout_seconds; // closes a connection whose client sends and reads nothing for this long
} Listener;

// Serves until the arena is freed. *port is the one in use, which matters if the address has port 0.
[[nodiscard]] bool http_start_server(Arena *arena, Service *service, const Listener *listener, int *port,
                                     Error *error);
