#include "base/suggest.h"

#include "base/arena.h"

#include <ctype.h>
#include <string.h>

// Longer names are compared by their prefixes.
constexpr size_t MAX_NAME_LENGTH = 64;

static bool is_same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

// The optimal string alignment distance, ignoring case.
static size_t compute_edit_distance(const char *a, const char *b) {
    size_t a_size = strnlen(a, MAX_NAME_LENGTH), b_size = strnlen(b, MAX_NAME_LENGTH),
           rows[3][MAX_NAME_LENGTH + 1] = {};
    for (size_t j = 0; j <= b_size; j++) rows[0][j] = j;
    for (size_t i = 1; i <= a_size; i++) {
        size_t *row = rows[i % 3], *previous = rows[(i + 2) % 3], *second_previous = rows[(i + 1) % 3];
        row[0] = i;
        for (size_t j = 1; j <= b_size; j++) {
            size_t substitution_cost = previous[j - 1] + !is_same_letter(a[i - 1], b[j - 1]);
            row[j] = MIN(substitution_cost, MIN(row[j - 1], previous[j]) + 1);
            if (i > 1 && j > 1 && is_same_letter(a[i - 1], b[j - 2]) && is_same_letter(a[i - 2], b[j - 1]))
                row[j] = MIN(row[j], second_previous[j - 2] + 1);
        }
    }
    return rows[a_size % 3][b_size];
}

bool suggestion_is_typo(const char *input, const char *candidate) {
    constexpr size_t long_name_length = 10;
    size_t input_length = strlen(input), candidate_length = strlen(candidate);
    size_t max_distance = candidate_length >= long_name_length ? 2 : 1;
    return input_length <= candidate_length + max_distance &&
           candidate_length <= input_length + max_distance && candidate_length <= MAX_NAME_LENGTH &&
           compute_edit_distance(input, candidate) <= max_distance;
}

void suggestion_add_candidate(Suggestion *suggestion, const char *candidate) {
    // A candidate that contains the input, as "eliminate-identity" contains "identity", counts as one edit.
    bool contains_input = strnlen(suggestion->input, 3) == 3 && strstr(candidate, suggestion->input);
    size_t distance = contains_input ? 1 : compute_edit_distance(suggestion->input, candidate);
    if (suggestion->nearest && distance >= suggestion->distance) return;
    suggestion->nearest = candidate;
    suggestion->distance = distance;
}

void suggestion_set_error(const Suggestion *suggestion, const char *category, Error *error) {
    if (!suggestion->nearest) {
        error_set(error, ERROR_INVALID, "unknown %s \"%.200s\"; there are none", category, suggestion->input);
        return;
    }
    error_set(error, ERROR_INVALID, "unknown %s \"%.200s\"; did you mean \"%.200s\"?", category,
              suggestion->input, suggestion->nearest);
}

bool suggestion_find_name(const char *input, const char *const *names, const char *category, size_t *index,
                          Error *error) {
    for (size_t i = 0; names[i]; i++) {
        if (strcmp(input, names[i]) != 0) continue;
        if (index) *index = i;
        return true;
    }
    Suggestion suggestion = {.input = input};
    for (size_t i = 0; names[i]; i++) suggestion_add_candidate(&suggestion, names[i]);
    return fail_unknown(&suggestion, category, error);
}
