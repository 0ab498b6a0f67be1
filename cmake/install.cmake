# `cmake --install`, and `cpack` for a .deb.
include(GNUInstallDirs)

# Installs what the program prints when it is run with the remaining arguments.
function(install_printed folder name)
  add_custom_command(TARGET passbook POST_BUILD COMMAND passbook ${ARGN} > printed_${name})
  install(FILES ${PROJECT_BINARY_DIR}/printed_${name} DESTINATION ${folder} RENAME ${name})
endfunction()

install(TARGETS passbook)
install_printed(${CMAKE_INSTALL_MANDIR}/man1 passbook.1 manual)
install_printed(${CMAKE_INSTALL_DATADIR}/bash-completion/completions passbook completion bash)
install_printed(${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions _passbook completion zsh)
install_printed(${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d passbook.fish completion fish)
install(FILES packaging/passbook.service DESTINATION lib/systemd/system)
install(FILES README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Passbook maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "ML compute graphs in SQLite, rewritten by passes that are transactions")
set(CPACK_PACKAGE_DESCRIPTION "Simplifies, partitions, shards, fuses and lowers ONNX models.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libsqlite3-0 (>= ${OLDEST_SQLITE})")
set(CPACK_STRIP_FILES ON)
include(CPack)
