// Moves models between the user's files and the API, with their external data.
#pragma once

#include "cli/client.h"
#include "cli/destination.h"

typedef struct {
    Destination destination; // from --output
    const char *format;      // from --format, or else the extension
} ExportTarget;

// Makes the file or dump directory `path`, or standard input for "-", the body of `request`. `*input` is
// complete once the request has been sent.
[[nodiscard]] bool transfer_attach_model(Client *client, const char *path, Request *request,
                                         InputFiles *input);
// Requests the export of --version in `format`. `file` names the model inside a bundle, and may be nullptr.
[[nodiscard]] bool transfer_fetch_export(Client *client, const char *graph, const char *format,
                                         const char *file, InputStream **body);
// Returns whether `destination` is the database, or one of its journal files.
bool transfer_is_database_file(Client *client, const Destination *destination);
// Validates --output, which must not be the database, and writes nothing. `input` must outlive `destination`.
[[nodiscard]] bool transfer_prepare_destination(Client *client, const InputFiles *input,
                                                Destination *destination);
// Validates --output, --format and --external-data, and writes nothing. `input` must outlive `target`.
[[nodiscard]] bool transfer_prepare_export(Client *client, const InputFiles *input, ExportTarget *target);
// Exports to the target, with a data file if the input had one, on request, or above 2 GB.
[[nodiscard]] bool transfer_save_export(Client *client, const char *graph, ExportTarget *target);
