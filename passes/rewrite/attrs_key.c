#include "rewrite/attrs_key.h"

static constexpr int SAMPLE_BYTES = 128;

static void append_literal_key(Buffer *key, Weights *weights, const Literal *literal, bool hashes_weights) {
    size_t sample_size = MIN(literal->blob->size, (size_t)SAMPLE_BYTES);
    buffer_append_char(key, (char)literal->dtype);
    buffer_append(key, literal->dims, (size_t)literal->rank * sizeof(int64_t));
    blob_read(weights, literal->blob, 0, buffer_extend(key, sample_size), sample_size);
    if (hashes_weights && sample_size < literal->blob->size)
        buffer_append(key, blob_get_digest(literal->blob), sizeof(Digest));
}

void attrs_key_append(Buffer *key, Weights *weights, const Attrs *attrs, bool hashes_weights) {
    for (size_t i = 0; i < attrs_count(attrs); i++) {
        const Attr *attr = &attrs->items[i];
        buffer_append_string(key, attr->name);
        if (attr->kind <= ATTR_INT)
            buffer_append(key, attr->items, attr->count * attr_get_item_size(attr->kind));
        for (size_t j = 0; j < attr->count && attr->kind == ATTR_STRING; j++)
            buffer_append(key, attr->strings[j].data, attr->strings[j].size);
        for (size_t j = 0; j < attr->count && attr->kind == ATTR_TENSOR; j++)
            append_literal_key(key, weights, attr->tensors[j], hashes_weights);
    }
}
