#include "http/peer.h"

#include "http/address.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <string.h>
#include <unistd.h>

constexpr uint32_t LOOPBACK_INTERFACE_INDEX = 1;

static void copy_endpoint(const Address *address, __be16 *port, __be32 host[static 4]) {
    if (address->any.sa_family == AF_INET6) {
        *port = address->v6.sin6_port;
        memcpy(host, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
    } else {
        *port = address->v4.sin_port;
        *host = address->v4.sin_addr.s_addr;
    }
}

// One hash lookup in the kernel, whereas /proc/net/tcp lists every socket of the machine.
static bool query_socket(const struct inet_diag_req_v2 *query, struct inet_diag_msg *result) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        *query};
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } response;
    int netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    MATCH(netlink >= 0);
    // The kernel queues its response during send(). The attributes after `body` are truncated.
    bool is_found = send(netlink, &request, sizeof request, 0) == sizeof request &&
                    recv(netlink, &response, sizeof response, MSG_DONTWAIT) == sizeof response &&
                    response.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
    close(netlink);
    if (is_found) *result = response.body;
    return is_found;
}

bool peer_find_uid(int descriptor, uid_t *uid) {
    Address local = {}, remote = {};
    MATCH(!getsockname(descriptor, &local.any, &(socklen_t){sizeof local}) &&
          !getpeername(descriptor, &remote.any, &(socklen_t){sizeof remote}) && address_is_loopback(&remote));
    struct inet_diag_req_v2 query = {.sdiag_family = (uint8_t)remote.any.sa_family,
                                     .sdiag_protocol = IPPROTO_TCP,
                                     .idiag_states = UINT32_MAX,
                                     .id = {.idiag_if = LOOPBACK_INTERFACE_INDEX,
                                            .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    copy_endpoint(&remote, &query.id.idiag_sport, query.id.idiag_src);
    copy_endpoint(&local, &query.id.idiag_dport, query.id.idiag_dst);
    struct inet_diag_msg peer;
    MATCH(query_socket(&query, &peer));
    // A closed socket has no inode and may report uid 0. If it is gone, the lookup may return a listener on
    // the same port, which has no destination port.
    MATCH(peer.idiag_inode && peer.id.idiag_dport == query.id.idiag_dport);
    *uid = peer.idiag_uid;
    return true;
}
