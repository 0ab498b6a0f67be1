// Builds the factors of one node. Internal to factor*.c: a rule calls factor_begin(), describes the ports,
// and calls factor_end(), which discards the factor if any description contradicts the node's shapes.
#pragma once

#include "ops/sharding/factor.h"

typedef struct {
    const OpContext *context; // the node
    Arena *arena;             // owns the factors
    Factors factors;          // those that are complete
    Factor *factor;           // the one under construction
    bool is_valid;            // of `factor`
} FactorBuilder;

// Starts a factor without sharded ports, whose dimension 0 has `size` indices.
void factor_begin(FactorBuilder *builder, int64_t size);
// Adds the factor to the list if it is valid.
void factor_end(FactorBuilder *builder);
// Returns the index of a new dimension.
int factor_add_dimension(FactorBuilder *builder, int64_t size);
// Adds a link, or invalidates the factor if the link exceeds its major dimension.
void factor_add_link(FactorBuilder *builder, FactorLink link);
// Returns a new dimension that has `inner` consecutive indices for each index of `minor`.
int factor_add_multiple(FactorBuilder *builder, int minor, int64_t inner);
// Each of these shards `axis` of a port, if the node has that port. A negative `axis` counts from the end. A
// size that the analysis does not know is assumed to be that of `dimension`.
void factor_set_input(FactorBuilder *builder, size_t operand, int axis, int dimension);
void factor_set_output(FactorBuilder *builder, size_t port, int axis, int dimension);
// As factor_set_input(), but leaves the operand replicated if it is broadcast along `axis`.
void factor_set_broadcast_input(FactorBuilder *builder, size_t operand, int axis, int dimension);
// Makes element `index` of the attribute `name` the local size of `dimension`.
void factor_patch_attribute(FactorBuilder *builder, const char *name, int index, int dimension);

// Returns the largest constant that divides `size` for all values of its symbols; 0 if `size` is nullptr.
int64_t factor_get_static_part(const Expr *size);
// Returns the size of `axis` of an operand, or 0 unless it is static.
int64_t factor_get_input_size(const FactorBuilder *builder, size_t operand, int axis);

// Each of these adds the factors of one family of operators, and does nothing for any other node. They return
// whether the list is then complete, so that the node's ShardingRule must not be consulted.
bool factor_add_movement_factors(FactorBuilder *builder);  // factor_movement.c
bool factor_add_weight_factors(FactorBuilder *builder);    // factor_weights.c
bool factor_add_attention_factors(FactorBuilder *builder); // factor_attention.c
