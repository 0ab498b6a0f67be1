// Identifies the local user at the other end of a loopback TCP connection.
#pragma once

#include <sys/types.h>

// Sets *uid to the owner of the socket that is connected to `descriptor`. Returns false if the peer is not on
// loopback, if it has closed its socket, or if the kernel refuses the NETLINK_SOCK_DIAG query.
[[nodiscard]] bool peer_find_uid(int descriptor, uid_t *uid);
