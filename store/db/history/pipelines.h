// Stores named pipelines: lists of passes, each change of which adds a version. The pipeline_write_ functions
// write fields into the JSON object that is open in `out`.
#pragma once

#include "db/query/listing.h"

typedef struct {
    const char *name;          // of the pipeline
    int64_t version;           // 0 if there is no such pipeline or version
    const char *passes, *hash; // JSON and its SHA-256; both nullptr in a version that retires the name
} Pipeline;

// Looks up `version` of the pipeline `name`, or the newest version if `version` is 0.
Pipeline pipeline_find(Session *session, const char *name, int64_t version);
// Stores `pipeline`. Fails with ERROR_CONFLICT if another writer has added that version.
[[nodiscard]] bool pipeline_add(Session *session, const Pipeline *pipeline, const char *actor,
                                const char *message, Error *error);

// Writes "pipelines": the newest version of each pipeline that is not retired.
void pipeline_write_list(Session *session, Page page, Buffer *out);
// Writes "versions": those of the pipeline `name`, oldest first.
void pipeline_write_versions(Session *session, const char *name, Page page, Buffer *out);
// Writes the fields of one version, including its passes.
void pipeline_write_json(Session *session, const Pipeline *pipeline, Buffer *out);
