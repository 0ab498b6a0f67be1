// libmicrohttpd pushes a request's body, and parsers pull it. An Upload connects the two through a ring
// buffer, with the handler on its own thread. Call upload_start(), upload_push() for each chunk, and
// upload_finish().
#pragma once

#include "base/stream.h"

typedef struct Upload Upload;

// Returns an upload of `size` bytes, or -1 if unknown. Freeing `arena` aborts it and joins its thread.
Upload *upload_new(Arena *arena, int64_t size);
// Returns the stream from which the consumer reads the body.
InputStream *upload_get_stream(Upload *upload);
// Starts `consume` on a new thread. It reads the body from upload_get_stream, and must not use the arena.
void upload_start(Upload *upload, TryFunction *consume, void *context);
// Appends `bytes`, and blocks while the ring is full. Discards them once the consumer has finished.
void upload_push(Upload *upload, Bytes bytes);
// Marks the end of the body, and returns the consumer's result.
[[nodiscard]] bool upload_finish(Upload *upload, Error *error);
