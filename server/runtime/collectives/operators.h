// The collectives, Send and Recv, as they appear in the files of the export format "ranks".
#pragma once

#include "runtime/collectives/call.h"

typedef enum {
    OPERATOR_ALL_REDUCE,
    OPERATOR_ALL_GATHER,
    OPERATOR_HALO_EXCHANGE,
    OPERATOR_RANK_BROADCAST,
    OPERATOR_SEND,
    OPERATOR_RECV,
    OPERATOR_COUNT
} OperatorIndex;

// By OperatorIndex.
extern const Operator operators[OPERATOR_COUNT];
