cmake_minimum_required(VERSION 4.4)
project(passbook VERSION 0.1.0 LANGUAGES C)

# Clang is for the fuzzers.
set(oldest_GNU 16)
set(oldest_Clang 22)
if(NOT CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL "${oldest_${CMAKE_C_COMPILER_ID}}")
  message(FATAL_ERROR "Passbook needs GCC ${oldest_GNU} or newer, and ${CMAKE_C_COMPILER} is "
                      "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}.")
endif()

option(PASSBOOK_WERROR "Treat warnings as errors" OFF)
option(PASSBOOK_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(PASSBOOK_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(PASSBOOK_FUZZ "Build the fuzzers, which need Clang" OFF)
option(PASSBOOK_TESTS "Build the unit tests, which need cmocka" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# Assertions stay on.
set(CMAKE_C_FLAGS_RELEASE "-O3 -g")
set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE PASSBOOK_VERSION="${PROJECT_VERSION}")
# Folded constants must not depend on whether the machine fuses a multiplication with an addition.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off
                    $<$<C_COMPILER_ID:GNU>:-Wno-format-truncation>)
if(PASSBOOK_WERROR)
  add_compile_options(-Werror)
endif()
if(PASSBOOK_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

if(PASSBOOK_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
endif()
if(PASSBOOK_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
foreach(library jansson nettle libxxhash libarchive zlib libmicrohttpd libcurl)
  pkg_check_modules(${library} REQUIRED IMPORTED_TARGET ${library})
endforeach()
# For unixepoch() and the JSON operators, which linking would not miss.
set(OLDEST_SQLITE 3.38)
pkg_check_modules(sqlite3 REQUIRED IMPORTED_TARGET sqlite3>=${OLDEST_SQLITE})
find_library(UNISTRING unistring REQUIRED)
find_library(NANOPB protobuf-nanopb REQUIRED)
find_path(NANOPB_INCLUDE pb_decode.h PATH_SUFFIXES nanopb REQUIRED)

include(cmake/layers.cmake)
include(cmake/lazy_libraries.cmake)

add_layer(store/base PUBLIC PkgConfig::jansson PkgConfig::nettle m PRIVATE PkgConfig::libxxhash ${UNISTRING}
          ${CMAKE_DL_LIBS})
add_layer(store/ir PUBLIC base Threads::Threads)
add_layer(store/codec PUBLIC ir ${NANOPB})
target_include_directories(codec SYSTEM PUBLIC ${NANOPB_INCLUDE})
add_layer(store/formats PUBLIC codec PRIVATE PkgConfig::zlib ${UNISTRING})
add_lazy_library(libarchive store/formats/archive/bundle_pack.c store/formats/archive/bundle_unpack.c)
add_layer(store/db PUBLIC codec PRIVATE PkgConfig::sqlite3)
set_source_files_properties(store/db/connection/embedded_migrations.c PROPERTIES
  COMPILE_OPTIONS --embed-dir=${PROJECT_SOURCE_DIR}/migrations)

add_layer(passes/ops PUBLIC codec)
add_layer(passes/analysis PUBLIC ops)
add_layer(passes/manager PUBLIC analysis)
add_layer(passes/rewrite PUBLIC manager)
add_layer(passes/transforms PUBLIC rewrite)
add_layer(passes/backend PUBLIC rewrite)
add_layer(passes SOURCES passes/builtin.c PUBLIC transforms backend)

add_layer(server/runtime EXCLUDE collectives executor PUBLIC ir)
add_layer(server/runtime/executor PUBLIC runtime formats PRIVATE analysis)
add_layer(server/compare PUBLIC executor formats passes)
add_layer(server/api PUBLIC compare db)
add_layer(server/service PUBLIC api)
add_layer(server/http PUBLIC service)
add_lazy_library(libmicrohttpd server/http/server.c)
add_layer(server/cli PUBLIC http executor)
add_lazy_library(libcurl server/cli/remote.c)

include(cmake/onnxruntime.cmake)
include(cmake/web.cmake)

add_executable(passbook server/main.c)
target_link_libraries(passbook PRIVATE cli)
# Symbols are bound at start-up, not during the first request.
target_link_options(passbook PRIVATE -Wl,-z,now -Wl,-z,pack-relative-relocs)
include(cmake/collectives.cmake)
include(cmake/install.cmake)

if(PASSBOOK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
