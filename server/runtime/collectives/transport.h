// Moves bytes between the ranks over MPI, and makes the failure or exit of one rank an error on the others.
// Only this module and reduction.c call MPI. The caller serialises the calls.
//
// Every operation starts with an exchange of fixed-size headers. A rank that fails or exits sends a notice on
// the same ordered channel, so a peer that waits for its header receives the notice instead.
#pragma once

#include "base/bytes.h"

#include <mpi.h>

constexpr int TRANSPORT_NO_PEER = -1;
// A header must be below MPI's eager limits, so that sending a notice needs no receiver.
constexpr size_t TRANSPORT_MAX_HEADER_SIZE = 2048;
constexpr size_t EXPORT_ID_SIZE = 33;

// Initialises MPI if mpirun started this process, and joins its job. Does nothing on later calls.
[[nodiscard]] bool transport_start(Error *error);
// Returns the number of processes, which is 0 outside an MPI job.
int transport_get_rank_count();
// Returns this process's index among them.
int transport_get_rank();
// Returns the library's own communicator.
MPI_Comm transport_get_communicator();

// Must precede each operation. Fails if this process has failed before, since the ranks are then out of step.
[[nodiscard]] bool transport_begin_operation(const char export_id[EXPORT_ID_SIZE], Error *error);
// Sends `header` to `destination`, and receives the one of `source`. Both have `size` bytes.
[[nodiscard]] bool transport_exchange_headers(const void *header, int destination, void *peer_header,
                                              int source, size_t size, Error *error);
// Sends `outgoing` to `destination`, and receives `incoming_size` bytes from `source`. Either peer may be
// TRANSPORT_NO_PEER. The headers must have shown that the peers agree on the sizes.
[[nodiscard]] bool transport_exchange_bytes(Bytes outgoing, int destination, void *incoming,
                                            size_t incoming_size, int source, Error *error);
// Fails unless the export ID of `peer` equals this rank's.
[[nodiscard]] bool transport_check_export_id(const char *export_id, const char *peer_export_id, int peer,
                                             Error *error);
// Sends `error` to all other ranks, and makes every later operation of this process fail.
void transport_report_failure(const Error *error);
