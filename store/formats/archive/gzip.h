// Decompresses gzip streams, and verifies the CRC-32 and the length of each of their members.
#pragma once

#include "base/stream.h"

// Returns whether `head` starts with gzip's magic number.
[[nodiscard]] bool gzip_has_magic(Bytes head);
// Returns the decompressed contents of `compressed`, with an unknown size. Reading fails if the input is
// corrupt or truncated, which may be detected only at its end: see gzip_verify_remainder.
InputStream *gzip_open(Arena *arena, InputStream *compressed);
// Reads and discards the rest of `decompressed`, so that every checksum is verified. Fails if the stream is
// corrupt or truncated, or if more than 1 GiB remains.
[[nodiscard]] bool gzip_verify_remainder(InputStream *decompressed, Error *error);
