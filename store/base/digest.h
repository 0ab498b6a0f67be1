// SHA-256 digests and their hexadecimal form. Use digest_compute for contiguous data, else a Hasher.
#pragma once

#include "base/bytes.h"

#include <nettle/sha2.h>

typedef struct {
    uint8_t bytes[SHA256_DIGEST_SIZE];
} Digest;

typedef struct {
    char string[2 * SHA256_DIGEST_SIZE + 1]; // lower-case digits and a terminator
} DigestHex;

typedef struct sha256_ctx Hasher;

// Returns the state for an empty input.
Hasher hasher_new();
// Appends `size` bytes to the input.
void hasher_update(Hasher *hasher, const void *data, size_t size);
// Returns the digest of the input.
Digest hasher_finish(Hasher *hasher);

// Returns the digest of `size` bytes.
Digest digest_compute(const void *data, size_t size);
// Returns 256 cryptographically secure random bits.
Digest digest_generate_random();
// Returns the hexadecimal form of `digest`.
DigestHex digest_to_hex(const Digest *digest);
// Parses exactly 64 hexadecimal digits. Returns false for any other string.
[[nodiscard]] bool digest_parse(const char *string, Digest *digest);
