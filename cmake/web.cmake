# The browser page. It is built in a copy of server/web, so that the source tree stays as it is.
find_program(NODE node REQUIRED)
find_program(NPM npm REQUIRED)
execute_process(COMMAND ${NODE} -p process.versions.node OUTPUT_VARIABLE node_version OUTPUT_STRIP_TRAILING_WHITESPACE)
if(node_version VERSION_LESS 26)
  message(FATAL_ERROR "Passbook needs Node.js 26 or newer, and ${NODE} is version ${node_version}.")
endif()
set(page_source ${PROJECT_SOURCE_DIR}/server/web)
set(page_copy ${PROJECT_BINARY_DIR}/web)
set(page_packages ${page_source}/package.json ${page_source}/package-lock.json ${page_source}/.npmrc)
file(GLOB_RECURSE page_files CONFIGURE_DEPENDS ${page_source}/src/*)
file(MAKE_DIRECTORY ${page_copy})

add_custom_command(
  OUTPUT ${page_copy}/node_modules/.package-lock.json
  COMMAND ${CMAKE_COMMAND} -E copy ${page_packages} .
  COMMAND ${NPM} ci --omit=dev --prefer-offline --no-audit --no-fund --loglevel=error
  DEPENDS ${page_packages}
  WORKING_DIRECTORY ${page_copy}
  COMMENT "Installing the page's packages")

add_custom_command(
  OUTPUT ${page_copy}/page/licences.txt
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${page_source}/src src
  COMMAND ${CMAKE_COMMAND} -E copy ${page_source}/build.mjs ${page_source}/tsconfig.json .
  COMMAND ${NODE} build.mjs
  DEPENDS ${page_copy}/node_modules/.package-lock.json ${page_files} ${page_source}/build.mjs
          ${page_source}/tsconfig.json
  WORKING_DIRECTORY ${page_copy}
  COMMENT "Bundling the page")
add_custom_target(page DEPENDS ${page_copy}/page/licences.txt)
add_dependencies(api page)
set_source_files_properties(server/api/embedded_files.c PROPERTIES
  COMPILE_OPTIONS --embed-dir=${page_copy}/page
  OBJECT_DEPENDS ${page_copy}/page/licences.txt)
