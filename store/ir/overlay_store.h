// An in-memory overlay of a chunk store. Attach it to a graph that is rewritten but not committed, so that
// nothing is written to the database.
#pragma once

#include "ir/blob.h"

// Keeps all later payloads in the arena of `weights`, whatever their size. Stored payloads remain readable.
void overlay_store_attach(Weights *weights);
