// Fault injection: makes a chosen allocation or I/O call fail, on any thread of this process.
#pragma once

typedef enum { FAULT_ARENA, FAULT_HEAP, FAULT_SQLITE_HEAP, FAULT_IO, FAULT_KIND_COUNT } FaultKind;

// Installs the hooks. Call it before any use of SQLite or jansson.
void faults_install();
// Makes the call of `kind` with the index `call_index` fail and, if `is_persistent`, all later ones.
void fault_arm(FaultKind kind, long call_index, bool is_persistent);
// Stops injecting faults, and returns the number of calls of the armed kind.
long fault_disarm();
