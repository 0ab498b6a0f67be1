#include "runtime/collectives/transport.h"

#include "base/clock.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#define TIMEOUT_VARIABLE "PASSBOOK_COLLECTIVE_TIMEOUT"
constexpr int64_t DEFAULT_TIMEOUT_SECONDS = 600;
// A wait spins, then yields the core, and sleeps between polls if it waits for a header.
constexpr double SPIN_MS = 0.05;
constexpr double YIELD_MS = 20;
constexpr long SLEEP_NS = 100'000;
constexpr double NOTICE_TIMEOUT_MS = 1000;
// MPI counts are ints.
constexpr size_t MAX_MESSAGE_SIZE = 1 << 30;

enum { TAG_HEADER, TAG_PAYLOAD, TAG_EXPORT_ID };
typedef enum { MESSAGE_HEADER, MESSAGE_FAILURE, MESSAGE_EXIT } MessageKind;

typedef struct {
    MessageKind kind;
    char body[TRANSPORT_MAX_HEADER_SIZE]; // the header, or the text of a failure
} Message;

// The buffers of MPI requests are static, because a request that failed may still be in progress.
static struct {
    MPI_Comm communicator;
    int rank, rank_count;
    pid_t pid;
    int64_t timeout_seconds; // 0 for none
    char first_export_id[EXPORT_ID_SIZE];
    Message outgoing, incoming, notice;
    bool is_failure_from_peer, is_finalized;
    Error failure;
} job;

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows MPI_Wait, but not MPI_Test.
static void send_notice(MessageKind kind, const char *text) {
    job.notice.kind = kind;
    snprintf(job.notice.body, sizeof job.notice.body, "%s", text);
    double deadline = clock_get_ms() + NOTICE_TIMEOUT_MS;
    for (int peer = 0; peer < job.rank_count; peer++) {
        if (peer == job.rank) continue;
        MPI_Request request;
        int is_sent;
        MPI_Isend(&job.notice, sizeof job.notice, MPI_BYTE, peer, TAG_HEADER, job.communicator, &request);
        do MPI_Test(&request, &is_sent, MPI_STATUS_IGNORE);
        while (!is_sent && clock_get_ms() < deadline);
        if (!is_sent) MPI_Request_free(&request);
    }
}

// MPI_Finalize calls this first, whether the library or the application calls it.
static int announce_exit(MPI_Comm, int, void *, void *) {
    if (!job.failure.kind) send_notice(MESSAGE_EXIT, "");
    job.is_finalized = true;
    return MPI_SUCCESS;
}

// MPI_Finalize waits for all ranks. A process that fails skips it, so that mpirun stops the others at once.
static void finalize_at_exit(int status, void *) {
    if (!status && !job.is_finalized && getpid() == job.pid) MPI_Finalize();
}

static bool read_timeout(Error *error) {
    const char *text = getenv(TIMEOUT_VARIABLE);
    job.timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
    return !text || !*text ||
           (string_parse_integer(text, &job.timeout_seconds) && job.timeout_seconds >= 0) ||
           fail(error, ERROR_INVALID,
                "$" TIMEOUT_VARIABLE " is \"%.40s\"; expected a whole number of seconds, or 0 for no timeout",
                text);
}

bool transport_start(Error *error) {
    int is_initialized, is_finalized, thread_level, key;
    if (job.rank_count) return true;
    MPI_Initialized(&is_initialized);
    MPI_Finalized(&is_finalized);
    if (is_finalized) return fail(error, ERROR_INVALID, "the application has already called MPI_Finalize");
    // Without a launcher, MPI_Init would start a daemon for a job of one process.
    if (!is_initialized && !getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK"))
        return true;
    TRY(read_timeout(error));
    job.pid = getpid();
    if (!is_initialized) {
        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &thread_level);
        on_exit(finalize_at_exit, nullptr);
    }
    MPI_Comm_dup(MPI_COMM_WORLD, &job.communicator);
    MPI_Comm_set_errhandler(job.communicator, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(job.communicator, &job.rank);
    MPI_Comm_size(job.communicator, &job.rank_count);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, announce_exit, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    return true;
}

int transport_get_rank_count() {
    return job.rank_count;
}

int transport_get_rank() {
    return job.rank;
}

MPI_Comm transport_get_communicator() {
    return job.communicator;
}

bool transport_check_export_id(const char *export_id, const char *peer_export_id, int peer, Error *error) {
    return string_equal(export_id, peer_export_id) ||
           fail(error, ERROR_INVALID,
                "the ranks come from different exports: rank %d runs export %s, and rank %d runs export %s; "
                "load all ranks from one archive",
                job.rank, export_id, peer, peer_export_id);
}

// Stages of different exports can wait for each other in a cycle in which no header arrives. So each rank
// also sends the ID of the first export that it runs to the next rank, which checks it during a long wait.
static bool check_first_export_id(Error *error) {
    int previous = (job.rank + job.rank_count - 1) % job.rank_count, has_arrived;
    char export_id[EXPORT_ID_SIZE];
    MPI_Iprobe(previous, TAG_EXPORT_ID, job.communicator, &has_arrived, MPI_STATUS_IGNORE);
    if (!has_arrived) return true;
    MPI_Recv(export_id, sizeof export_id, MPI_BYTE, previous, TAG_EXPORT_ID, job.communicator,
             MPI_STATUS_IGNORE);
    return transport_check_export_id(job.first_export_id, export_id, previous, error);
}

bool transport_begin_operation(const char export_id[EXPORT_ID_SIZE], Error *error) {
    if (job.is_finalized)
        return fail(error, ERROR_INVALID, "the application has already called MPI_Finalize");
    if (job.failure.kind)
        return fail(error, ERROR_INVALID, "the job must be restarted after an earlier failure: %.900s",
                    job.failure.message);
    if (*job.first_export_id) return true;
    MPI_Request request;
    memcpy(job.first_export_id, export_id, EXPORT_ID_SIZE);
    MPI_Isend(job.first_export_id, EXPORT_ID_SIZE, MPI_BYTE, (job.rank + 1) % job.rank_count, TAG_EXPORT_ID,
              job.communicator, &request);
    MPI_Request_free(&request);
    return true;
}

// A payload advances only while both sides poll, so only the wait for a header may sleep.
static bool wait_for_request(MPI_Request *request, int peer, bool is_header, Error *error) {
    for (double start = clock_get_ms();;) {
        int is_complete;
        MPI_Test(request, &is_complete, MPI_STATUS_IGNORE);
        if (is_complete) return true;
        double elapsed_ms = clock_get_ms() - start;
        if (job.timeout_seconds && elapsed_ms > 1e3 * (double)job.timeout_seconds)
            return fail(error, ERROR_BUSY,
                        "rank %d did not respond within the timeout of %" PRId64 " s ($" TIMEOUT_VARIABLE ")",
                        peer, job.timeout_seconds);
        if (is_header && elapsed_ms > YIELD_MS) {
            TRY(check_first_export_id(error));
            nanosleep(&(struct timespec){.tv_nsec = SLEEP_NS}, nullptr);
        } else if (elapsed_ms > SPIN_MS) {
            sched_yield();
        }
    }
}

bool transport_exchange_headers(const void *header, int destination, void *peer_header, int source,
                                size_t size, Error *error) {
    MPI_Request receive, send;
    memcpy(job.outgoing.body, header, size);
    MPI_Irecv(&job.incoming, sizeof job.incoming, MPI_BYTE, source, TAG_HEADER, job.communicator, &receive);
    MPI_Isend(&job.outgoing, (int)(offsetof(Message, body) + size), MPI_BYTE, destination, TAG_HEADER,
              job.communicator, &send);
    TRY(wait_for_request(&receive, source, true, error));
    if (job.incoming.kind == MESSAGE_EXIT)
        return fail(error, ERROR_INVALID,
                    "rank %d exited before this operation; every rank must run the model equally often",
                    source);
    job.is_failure_from_peer = job.incoming.kind == MESSAGE_FAILURE;
    if (job.is_failure_from_peer) return fail(error, ERROR_INVALID, "%.1000s", job.incoming.body);
    memcpy(peer_header, job.incoming.body, size);
    return wait_for_request(&send, destination, true, error);
}

bool transport_exchange_bytes(Bytes outgoing, int destination, void *incoming, size_t incoming_size,
                              int source, Error *error) {
    if (destination == TRANSPORT_NO_PEER) outgoing.size = 0;
    if (source == TRANSPORT_NO_PEER) incoming_size = 0;
    for (size_t offset = 0; offset < MAX(outgoing.size, incoming_size); offset += MAX_MESSAGE_SIZE) {
        MPI_Request receive = MPI_REQUEST_NULL, send = MPI_REQUEST_NULL;
        if (offset < incoming_size)
            MPI_Irecv((char *)incoming + offset, (int)MIN(incoming_size - offset, MAX_MESSAGE_SIZE), MPI_BYTE,
                      source, TAG_PAYLOAD, job.communicator, &receive);
        if (offset < outgoing.size)
            MPI_Isend(outgoing.data + offset, (int)MIN(outgoing.size - offset, MAX_MESSAGE_SIZE), MPI_BYTE,
                      destination, TAG_PAYLOAD, job.communicator, &send);
        if (wait_for_request(&receive, source, false, error) &&
            wait_for_request(&send, destination, false, error))
            continue;
        // MPI may still access the buffers, which the caller would free.
        fprintf(stderr, "libpassbook_ort.so: rank %d: %s\n", job.rank, error->message);
        MPI_Abort(job.communicator, EXIT_FAILURE);
    }
    return true;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

void transport_report_failure(const Error *error) {
    if (!job.rank_count || job.is_finalized || job.failure.kind) return;
    job.failure = *error;
    // A rank that was notified has nothing to add: the sender notified all ranks.
    if (job.is_failure_from_peer) return;
    Error notice = *error;
    error_add_prefix(&notice, "rank %d failed", job.rank);
    send_notice(MESSAGE_FAILURE, notice.message);
}
