#include "cli/output_format.h"

#include "base/bytes.h"

#include <fnmatch.h>
#include <unistd.h>

// The first match applies.
static const struct {
    const char *pattern, *format;
} written_formats[] = {
    {"*.plan.json", "plan"}, {"*.trace.json", "trace"}, {"*.json", "json"},
    {"*.@(dot|gv)", "dot"},  {"*.txt", "text"},         {"*.tar", "bundle"},
};

static const struct {
    const char *pattern, *advice;
    bool is_container; // no --format produces it, so the name would always be wrong
} unwritten_formats[] = {
    {"*.@(gz|tgz|gzip|bz2|tbz|tbz2|xz|txz|zst|tzst|zstd|lz|lz4|lzma|br|zip|7z|rar)",
     "write a .onnx or .tar file and compress it", true},
    {"*.@(svg|png|jpg|jpeg|gif|webp|bmp|pdf|ps|eps|html|htm)",
     "write a .dot file and render it with Graphviz"},
    {"*.@(ort|om|air|pt|pt2|pth|ckpt|safetensors|gguf|ggml|tflite|h5|hdf5|keras|mlmodel|mlpackage|engine|trt|"
     "mlir|nnef|caffemodel|pdmodel|npy|npz|pkl|pickle)",
     "write a .onnx file and convert it"},
    {"*.@(pbtxt|prototxt|textproto|txtpb|onnxtxt|onnxtext|onnxjson|yaml|yml|toml|xml|csv|tsv|jsonl|md|py|db|"
     "sqlite|sqlite3)",
     "use .onnx, .json, .txt, .dot or .tar, or give --format"},
};

static bool is_pattern_match(const char *pattern, const char *path) {
    return path && !fnmatch(pattern, path, FNM_EXTMATCH | FNM_CASEFOLD);
}

bool output_format_choose(const char *path, const char *requested_format, const char **format, Error *error) {
    for (size_t i = 0; i < COUNT_OF(unwritten_formats); i++)
        if ((!requested_format || unwritten_formats[i].is_container) &&
            is_pattern_match(unwritten_formats[i].pattern, path))
            return fail(error, ERROR_INVALID, "-o %s: Passbook does not write the format \"%s\"; %s", path,
                        strrchr(path, '.'), unwritten_formats[i].advice);
    *format = requested_format;
    for (size_t i = 0; i < COUNT_OF(written_formats) && !*format; i++)
        if (is_pattern_match(written_formats[i].pattern, path)) *format = written_formats[i].format;
    if (!*format) *format = path || !isatty(STDOUT_FILENO) ? "onnx" : "text";
    return true;
}
