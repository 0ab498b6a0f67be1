// libarchive, which is loaded on first use. Lists every function that Passbook calls.
#pragma once

#include "base/lazy_library.h"

#include <archive.h>
#include <archive_entry.h>

static LazyLibrary archive_library = {.soname = LIBARCHIVE_SONAME};

#define archive_entry_filetype LAZY_FUNCTION(archive_library, archive_entry_filetype)
#define archive_entry_free LAZY_FUNCTION(archive_library, archive_entry_free)
#define archive_entry_hardlink LAZY_FUNCTION(archive_library, archive_entry_hardlink)
#define archive_entry_new LAZY_FUNCTION(archive_library, archive_entry_new)
#define archive_entry_pathname LAZY_FUNCTION(archive_library, archive_entry_pathname)
#define archive_entry_set_filetype LAZY_FUNCTION(archive_library, archive_entry_set_filetype)
#define archive_entry_set_pathname LAZY_FUNCTION(archive_library, archive_entry_set_pathname)
#define archive_entry_set_perm LAZY_FUNCTION(archive_library, archive_entry_set_perm)
#define archive_entry_set_size LAZY_FUNCTION(archive_library, archive_entry_set_size)
#define archive_error_string LAZY_FUNCTION(archive_library, archive_error_string)
#define archive_read_data LAZY_FUNCTION(archive_library, archive_read_data)
#define archive_read_free LAZY_FUNCTION(archive_library, archive_read_free)
#define archive_read_new LAZY_FUNCTION(archive_library, archive_read_new)
#define archive_read_next_header LAZY_FUNCTION(archive_library, archive_read_next_header)
#define archive_read_open LAZY_FUNCTION(archive_library, archive_read_open)
#define archive_read_support_format_tar LAZY_FUNCTION(archive_library, archive_read_support_format_tar)
#define archive_read_support_format_zip_streamable \
    LAZY_FUNCTION(archive_library, archive_read_support_format_zip_streamable)
#define archive_set_error LAZY_FUNCTION(archive_library, archive_set_error)
#define archive_write_close LAZY_FUNCTION(archive_library, archive_write_close)
#define archive_write_data LAZY_FUNCTION(archive_library, archive_write_data)
#define archive_write_free LAZY_FUNCTION(archive_library, archive_write_free)
#define archive_write_header LAZY_FUNCTION(archive_library, archive_write_header)
#define archive_write_new LAZY_FUNCTION(archive_library, archive_write_new)
#define archive_write_open LAZY_FUNCTION(archive_library, archive_write_open)
#define archive_write_set_bytes_per_block LAZY_FUNCTION(archive_library, archive_write_set_bytes_per_block)
#define archive_write_set_format_gnutar LAZY_FUNCTION(archive_library, archive_write_set_format_gnutar)
#define archive_write_set_format_zip LAZY_FUNCTION(archive_library, archive_write_set_format_zip)
#define archive_write_zip_set_compression_store \
    LAZY_FUNCTION(archive_library, archive_write_zip_set_compression_store)
