// Tracks the constants that outlining duplicates into partitions, so that an edit can update all the copies
// and inlining can merge them. A copy has the annotation ANNOTATION_COPY_OF with the tensor name of its
// original, because a name survives an export and an id does not.
#pragma once

#include "rewrite/rewriter.h"

// Returns an index from each original constant to its copies, for the two functions below.
HashMap constant_copies_index(const Graph *graph, Arena *arena);
// Returns the copies of `constant`. Some may have been removed, replaced or modified since indexing.
Nodes constant_copies_find(const HashMap *copies, const Node *constant);
// Makes the copies of `constant` refer to `name`. Call it before renaming the constant's tensor.
void constant_copies_rename_original(HashMap *copies, const Node *constant, const Name *name);
// Returns the Const that `input` uses, if it may move into partitions with its users, or nullptr.
Node *constant_copies_get_movable(const Input *input);
// Replaces each unmodified copy by its original, where both are in one scope again.
void constant_copies_merge(Rewriter *rewriter);
