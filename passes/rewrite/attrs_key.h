// Hash keys of attribute sets. A pass that looks for equivalent nodes appends one to its own key of a node.
#pragma once

#include "ir/attr.h"

// Appends the key of `attrs` to `key`. Equal attributes append equal bytes. Unless `hashes_weights` is set, a
// tensor contributes only a prefix of its data, which avoids hashing a large weight.
void attrs_key_append(Buffer *key, Weights *weights, const Attrs *attrs, bool hashes_weights);
