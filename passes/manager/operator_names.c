#include "manager/operator_names.h"

#include "base/suggest.h"

#include <ctype.h>
#include <strings.h>

// Operators that ONNX Runtime 1.24 has and the schema lacks. Some resemble a known name, as QAttention does.
// clang-format off
static const char *const other_contrib_names[] = {
    "AttnLSTM", "BeamSearch", "BiasAdd", "BiasDropout", "BiasSoftmax", "BiasSplitGelu", "BifurcationDetector",
    "BitmaskBiasDropout", "BitmaskDropout", "CDist", "ComplexMul", "ComplexMulConj",
    "ConvTransposeWithDynamicPads", "CropAndResize", "DecoderAttention", "DecoderMaskedMultiHeadAttention",
    "DecoderMaskedSelfAttention", "DequantizeBFP", "DequantizeWithOrder", "DynamicQuantizeLSTM",
    "DynamicTimeWarping", "EPContext", "ExpandDims", "FusedMatMulActivation", "GatedRelativePositionBias",
    "GatherBlockQuantized", "GatherND", "GemmFastGelu", "GemmFloat8", "GemmaRotaryEmbedding", "GreedySearch",
    "GridSample", "Inverse", "Irfft", "IsAllFinite", "LongformerAttention", "MatMulBnb4", "MatMulFpQ4",
    "MatMulInteger16", "MaxpoolWithMask", "MoE", "MulInteger", "MurmurHash3", "NGramRepeatBlock", "NhwcConv",
    "NhwcFusedConv", "NhwcMaxPool", "PackedAttention", "PackedMultiHeadAttention", "Pad", "PagedAttention",
    "QAttention", "QEmbedLayerNormalization", "QLinearConv", "QLinearReduceMean", "QLinearWhere", "QMoE",
    "QOrderedAttention", "QOrderedGelu", "QOrderedLayerNormalization", "QOrderedLongformerAttention",
    "QOrderedMatMul", "QuantizeBFP", "QuantizeWithOrder", "Range", "ReduceSumInteger", "RelativePositionBias",
    "RemovePadding", "RestorePadding", "Rfft", "SampleOp", "Sampling", "SkipGroupNorm", "Snpe",
    "SparseAttention", "SparseToDenseMatMul", "Tokenizer", "TorchEmbedding", "TransposeMatMul", "Trilu",
    "UnfoldTensor", "Unique", "WhisperBeamSearch", "WordConvEmbedding",
};
// clang-format on

typedef struct {
    const char *domain; // nullptr for any
    Suggestion suggestion;
    bool exists; // an operator has exactly the requested name
} NameSearch;

static void add_candidate_operator(NameSearch *search, const char *domain, const char *name) {
    if (search->domain && !domain_equal(search->domain, domain)) return;
    search->exists |= string_equal(search->suggestion.input, name);
    if (suggestion_is_typo(search->suggestion.input, name))
        suggestion_add_candidate(&search->suggestion, name);
}

static NameSearch search_operators(const Graph *graph, const char *domain, const char *name) {
    NameSearch search = {.domain = domain, .suggestion = {.input = name}};
    for (OpCode code = OP_Data; code < OP_COUNT && !search.exists; code++) {
        // The operators of plans and kernels are not suggested for a name without a domain.
        const Signature *signature = schema_get_signature(code);
        if (domain || !string_equal(signature->domain, PASSBOOK_DOMAIN) ||
            string_equal(signature->name, name))
            add_candidate_operator(&search, signature->domain, signature->name);
    }
    for (size_t i = 0; i < COUNT_OF(other_contrib_names) && !search.exists; i++)
        add_candidate_operator(&search, CONTRIB_DOMAIN, other_contrib_names[i]);
    for (size_t id = 0; id < graph->nodes.count && !search.exists; id++) {
        const Node *node = graph->nodes.items[id];
        if (node && node_get_opcode(node) <= OP_Call)
            add_candidate_operator(&search, node->op->domain, node->op->name);
    }
    return search;
}

bool operator_name_exists(const Graph *graph, const char *domain, const char *name) {
    return search_operators(graph, domain, name).exists;
}

bool operator_name_check_spelling(const Graph *graph, const char *domain, const char *name, Error *error) {
    if (domain && *domain_normalize(domain) && !string_equal(domain, CONTRIB_DOMAIN) &&
        !string_equal(domain, ML_DOMAIN) && !string_equal(domain, PASSBOOK_DOMAIN))
        return true;
    NameSearch search = search_operators(graph, domain, name);
    return search.exists || !search.suggestion.nearest || fail_unknown(&search.suggestion, "operator", error);
}

// Returns the SQL token at `*cursor` and advances past it. The token is empty at the end of the query.
static Bytes read_token(const char **cursor) {
    const char *start = *cursor + strspn(*cursor, " \t\r\n"), *end = start + (*start != 0);
    if (*start == '\'') {
        end = strchrnul(end, '\'');
        end += *end != 0;
    } else if (isalnum((unsigned char)*start) || *start == '_' || *start == '?') {
        while (isalnum((unsigned char)*end) || *end == '_') end++;
    }
    *cursor = end;
    return (Bytes){start, (size_t)(end - start)};
}

static bool is_keyword(Bytes token, const char *keyword) {
    return token.size == strlen(keyword) && strncasecmp(token.data, keyword, token.size) == 0;
}

bool operator_name_check_query(const Graph *graph, const char *query, const json_t *params, Error *error) {
    // Another collation may match a name in any case.
    if (strcasestr(query, "collate")) return true;
    size_t placeholder_count = 0;
    bool is_compared = false, is_in_list = false;
    for (Bytes token = read_token(&query); token.size; token = read_token(&query)) {
        char literal[64] = "";
        const char *name = nullptr;
        if (*token.data == '?') {
            size_t ordinal = token.size > 1 ? strtoul(token.data + 1, nullptr, 10) : placeholder_count + 1;
            placeholder_count = MAX(placeholder_count, ordinal);
            name = json_get_string(json_array_get(params, ordinal - 1));
        } else if (*token.data == '\'' && token.size >= 2 && token.size <= sizeof literal) {
            name = memcpy(literal, token.data + 1, token.size - 2);
        }
        // A string that is concatenated is only part of a name.
        bool is_operand = name && is_compared && query[strspn(query, " ")] != '|';
        TRY(!is_operand || operator_name_check_spelling(graph, nullptr, name, error));
        is_in_list = is_compared && (is_in_list || *token.data == '(');
        bool is_continued = name ? is_in_list
                                 : strchr(is_in_list ? "(," : "=!<>", *token.data) ||
                                       is_keyword(token, "in") || is_keyword(token, "not");
        is_compared = is_keyword(token, "op") || (is_compared && is_continued);
    }
    return true;
}
