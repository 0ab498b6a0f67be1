// Tunes malloc. Page faults dominate the time of a request unless freed heap pages stay mapped.
#pragma once

// Configures malloc and prefaults the heap. Call it once, before any thread starts.
void heap_prepare_for_serving();
// Configures malloc for a local command, which faults in only the pages that it uses.
void heap_prepare_for_command();
