// Suggests the known name that is closest to a misspelled one. Set `input`, add each known name as a
// candidate, and return fail_unknown(...). For an array of names, suggestion_find_name does all of that.
#pragma once

#include "base/error.h"

#include <stddef.h>

typedef struct {
    const char *input;   // the unknown name
    const char *nearest; // the best candidate so far, or nullptr
    size_t distance;     // the edit distance between the two
} Suggestion;

// Makes `candidate` the suggestion if it is closer to the input than all earlier ones.
void suggestion_add_candidate(Suggestion *suggestion, const char *candidate);
// Returns whether `input` differs from `candidate` only by case and by one edit, or by two in a long name. An
// edit inserts, deletes or replaces a character, or swaps two adjacent ones.
bool suggestion_is_typo(const char *input, const char *candidate);
// Sets the error: unknown <category> "<input>"; did you mean "<nearest>"?
void suggestion_set_error(const Suggestion *suggestion, const char *category, Error *error);
#define fail_unknown(...) (suggestion_set_error(__VA_ARGS__), false)

// Finds `input` in the nullptr-terminated array `names`, or fails with a suggestion. `index` may be nullptr.
[[nodiscard]] bool suggestion_find_name(const char *input, const char *const *names, const char *category,
                                        size_t *index, Error *error);
