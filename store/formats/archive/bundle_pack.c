#include "formats/archive/bundle.h"
#include "formats/archive/lazy_archive.h"

constexpr size_t BLOCK_SIZE = 256 << 10;

// Adapts libarchive's write callback to an InputStream: each refill passes one block to libarchive and
// buffers the output in `pending`.
typedef struct {
    InputStream stream;
    Arena *arena;
    bool is_zip;
    struct archive *archive; // nullptr until the first read
    ArchiveMembers members;
    size_t next_index;
    InputStream *current;
    bool is_finished;
    char *block;
    Buffer *pending;
    size_t pending_offset;
} Packer;

static la_ssize_t append_output(struct archive *, void *context, const void *data, size_t size) {
    Packer *packer = context;
    if (!packer->is_finished) buffer_append(packer->pending, data, size);
    return (la_ssize_t)size;
}

static void start_member(Packer *packer, const ArchiveMember *member) {
    struct archive_entry *entry = arena_check_allocation(archive_entry_new());
    archive_entry_set_pathname(entry, member->name);
    archive_entry_set_filetype(entry, AE_IFREG);
    archive_entry_set_perm(entry, 0644);
    archive_entry_set_size(entry, member->contents->size);
    locale_t previous_locale = bundle_use_utf8_locale();
    if (archive_write_header(packer->archive, entry) < ARCHIVE_WARN)
        packer->stream.failure_reason = "libarchive could not write the header of a bundle member";
    uselocale(previous_locale);
    archive_entry_free(entry);
    packer->current = member->contents;
}

static void pack_next_block(Packer *packer) {
    size_t size = packer->current ? packer->current->read(packer->current, packer->block, BLOCK_SIZE) : 0;
    if (size)
        archive_write_data(packer->archive, packer->block, size);
    else if (packer->current && packer->current->failure_reason)
        packer->stream.failure_reason = packer->current->failure_reason;
    else if (packer->next_index < packer->members.count)
        start_member(packer, &packer->members.items[packer->next_index++]);
    else {
        archive_write_close(packer->archive);
        packer->is_finished = true;
    }
}

static void release_packer(void *context) {
    Packer *packer = context;
    packer->is_finished = true;
    archive_write_free(packer->archive);
}

static void open_archive(Packer *packer) {
    packer->block = arena_alloc_raw(packer->arena, BLOCK_SIZE);
    packer->archive = arena_check_allocation(archive_write_new());
    arena_defer(packer->arena, release_packer, packer);
    if (packer->is_zip) {
        archive_write_set_format_zip(packer->archive);
        archive_write_zip_set_compression_store(packer->archive);
    } else {
        // The GNU format supports long names and files over 8 GB, and does not transcode names.
        archive_write_set_format_gnutar(packer->archive);
    }
    archive_write_set_bytes_per_block(packer->archive, 0);
    if (archive_write_open(packer->archive, packer, nullptr, append_output, nullptr) != ARCHIVE_OK)
        arena_throw_out_of_memory();
}

static size_t read_tar(InputStream *stream, void *destination, size_t size) {
    Packer *packer = (Packer *)stream;
    if (!packer->archive) open_archive(packer);
    while (packer->pending_offset == packer->pending->size && !packer->is_finished &&
           !stream->failure_reason) {
        packer->pending_offset = packer->pending->size = 0;
        pack_next_block(packer);
    }
    size = MIN(size, packer->pending->size - packer->pending_offset);
    memcpy(destination, packer->pending->data + packer->pending_offset, size);
    packer->pending_offset += size;
    return size;
}

static InputStream *create_packer(Arena *arena, ArchiveMembers members, bool is_zip) {
    Packer *packer = NEW(arena, Packer);
    *packer = (Packer){.stream = {.read = read_tar, .size = -1, .failure_reason = nullptr},
                       .arena = arena,
                       .is_zip = is_zip,
                       .members = members,
                       .pending = buffer_new(arena)};
    return &packer->stream;
}

bool bundle_get_packed_members(InputStream *stream, ArchiveMembers *members) {
    MATCH(stream->read == read_tar && !((Packer *)stream)->archive);
    *members = ((Packer *)stream)->members;
    return true;
}

InputStream *bundle_pack(Arena *arena, ArchiveMembers members) {
    return create_packer(arena, members, false);
}

InputStream *bundle_pack_zip(Arena *arena, ArchiveMembers members) {
    return create_packer(arena, members, true);
}
