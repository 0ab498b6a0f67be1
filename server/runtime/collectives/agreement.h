// Checks that the participants of an operation agree on it before they exchange any tensor: on the export,
// the operation, the input sizes, the bounds and the tensor's type.
#pragma once

#include "runtime/collectives/call.h"

// Checks all ranks, in ceil(log2(rank_count)) rounds of one small message. The size of `free_axis`, which is
// -1 for none, may differ between the ranks' inputs.
[[nodiscard]] bool agreement_check_group(Call *call, int free_axis);
// Checks the peer of a Send or Recv, and sets `*peer_type` to the type of its input.
[[nodiscard]] bool agreement_check_peer(Call *call, const Type **peer_type);
