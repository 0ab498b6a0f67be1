// The state that the files of the integrity check share. Other code includes check.h instead.
#pragma once

#include "db/integrity/check.h"
#include "db/internal.h"

typedef struct {
    Connection *connection; // has the snapshot open
    CheckReport *report;    // receives the problems
    HashMap chunks;         // the results of integrity_check_chunk, by digest; "" if intact
} IntegrityChecker;

// Returns nullptr if the chunk exists and has `digest`; else "are missing" or "have been altered". Reads each
// chunk only once.
const char *integrity_check_chunk(IntegrityChecker *checker, const Digest *digest);
// Reports each difference between the graph's weight_rows and the references in its cells.
void integrity_check_weight_references(IntegrityChecker *checker, const GraphHead *head, Arena *scratch);
// Reports a difference between the graph's row in fork_rows and the parameters of its first version.
void integrity_check_fork_reference(IntegrityChecker *checker, const GraphHead *head);
// Checks the rows, hash chain, weights and references of the graph at `head`.
void integrity_check_graph(IntegrityChecker *checker, const GraphHead *head, Arena *scratch);
// Checks the profiles of the graph at `head`, and the measurements of its versions.
void integrity_check_profiles(IntegrityChecker *checker, const GraphHead *head);
