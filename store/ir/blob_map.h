// Uses the contents of payloads as the keys of a HashMap, and reads in full only those that may be equal.
#pragma once

#include "base/hash_map.h"
#include "ir/blob.h"

// Returns the entry that `blob` shares with all equal payloads. `map` must have no other kind of key.
HashMapEntry *blob_map_get_or_add(HashMap *map, Weights *weights, Blob *blob);
