# ONNX Runtime: the library of its makers' npm package, placed beside the executable. Only the child process that
# runs models loads it, so no other command pays for it at start-up. That package has no header, so the header
# comes from the system or from conda-forge; without one, the build leaves the runtime out.
set(cache_directory "$ENV{XDG_CACHE_HOME}")
if(NOT cache_directory)
  set(cache_directory "$ENV{HOME}/.cache")
endif()

option(PASSBOOK_ONNXRUNTIME "Run models in ONNX Runtime, if its header is found" ON)
find_path(ONNXRUNTIME_INCLUDE onnxruntime_c_api.h PATHS ${cache_directory}/passbook/tools/include
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT PASSBOOK_ONNXRUNTIME OR NOT ONNXRUNTIME_INCLUDE)
  message(NOTICE "Building without ONNX Runtime, which compare, bisect and --verify need. docs/audit.md says how to get it.")
  return()
endif()

find_program(NPM npm REQUIRED)
set(library_name libonnxruntime.so.1)
set(onnxruntime_library ${PROJECT_BINARY_DIR}/${library_name})
set(npm_directory ${PROJECT_BINARY_DIR}/onnxruntime)
set(npm_files package.json package-lock.json .npmrc)
list(TRANSFORM npm_files PREPEND ${PROJECT_SOURCE_DIR}/)
string(REPLACE x86_64 x64 npm_architecture ${CMAKE_SYSTEM_PROCESSOR})
string(REPLACE aarch64 arm64 npm_architecture ${npm_architecture})
file(MAKE_DIRECTORY ${npm_directory})

add_custom_command(
  OUTPUT ${onnxruntime_library}
  COMMAND ${CMAKE_COMMAND} -E copy ${npm_files} .
  COMMAND ${NPM} ci --omit=dev --prefer-offline --no-audit --no-fund --loglevel=error
  COMMAND ${CMAKE_COMMAND} -E rename
          node_modules/onnxruntime-node/bin/napi-v6/linux/${npm_architecture}/${library_name} ${onnxruntime_library}
  COMMAND ${CMAKE_COMMAND} -E rm -r node_modules
  DEPENDS ${npm_files}
  WORKING_DIRECTORY ${npm_directory}
  COMMENT "Unpacking ONNX Runtime's library")
add_custom_target(onnxruntime_library DEPENDS ${onnxruntime_library})
add_dependencies(runtime onnxruntime_library)

set_source_files_properties(server/runtime/onnxruntime/runtime.c PROPERTIES
  COMPILE_OPTIONS "-isystem;${ONNXRUNTIME_INCLUDE}"
  COMPILE_DEFINITIONS ONNXRUNTIME_LIBRARY="${library_name}")
target_link_libraries(runtime PRIVATE ${CMAKE_DL_LIBS})
