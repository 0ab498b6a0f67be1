#include "base/digest.h"

#include <nettle/base16.h>
#include <sys/random.h>

Hasher hasher_new() {
    Hasher hasher;
    sha256_init(&hasher);
    return hasher;
}

void hasher_update(Hasher *hasher, const void *data, size_t size) {
    if (size) sha256_update(hasher, size, data);
}

Digest hasher_finish(Hasher *hasher) {
    Digest digest;
    sha256_digest(hasher, sizeof digest.bytes, digest.bytes);
    return digest;
}

Digest digest_compute(const void *data, size_t size) {
    Hasher hasher = hasher_new();
    hasher_update(&hasher, data, size);
    return hasher_finish(&hasher);
}

Digest digest_generate_random() {
    Digest random;
    if (getentropy(&random, sizeof random))
        error_throw(ERROR_INTERNAL, "cannot generate random bytes: getentropy failed");
    return random;
}

DigestHex digest_to_hex(const Digest *digest) {
    DigestHex hex = {{}};
    base16_encode_update(hex.string, sizeof digest->bytes, digest->bytes);
    return hex;
}

bool digest_parse(const char *string, Digest *digest) {
    struct base16_decode_ctx decoder;
    size_t size = 0, length = strlen(string);
    base16_decode_init(&decoder);
    return length == 2 * sizeof digest->bytes &&
           base16_decode_update(&decoder, &size, digest->bytes, length, string) &&
           size == sizeof digest->bytes;
}
