# libpassbook_ort.so, which gives ONNX Runtime the collectives over MPI. It is placed beside the executable, which
# does not link it. Without Open MPI or the runtime's header, the build leaves it out.
set(collectives_name passbook_ort)
target_compile_definitions(runtime PRIVATE COLLECTIVES_LIBRARY="lib${collectives_name}.so")

option(PASSBOOK_MPI "Build libpassbook_ort.so, if Open MPI is found" ON)
if(NOT PASSBOOK_MPI OR NOT onnxruntime_library)
  return()
endif()
pkg_check_modules(mpi IMPORTED_TARGET ompi-c)
if(NOT mpi_FOUND)
  message(NOTICE "Building without Open MPI, which running on several devices needs. docs/devices.md says how to get it.")
  return()
endif()

# The library is loaded into users' processes. So it has its own position-independent copy of the few utilities that
# it uses, exports one symbol, and is never built with a sanitizer, whose runtime those processes lack.
file(GLOB collectives_sources CONFIGURE_DEPENDS server/runtime/collectives/*.c)
add_library(${collectives_name} MODULE ${collectives_sources} server/runtime/host_tensor.c server/runtime/reduction.c
            store/base/arena.c store/base/bytes.c store/base/error.c store/ir/dtype.c store/ir/type.c)
set_target_properties(${collectives_name} PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(${collectives_name} PRIVATE $<TARGET_PROPERTY:runtime,INTERFACE_INCLUDE_DIRECTORIES>)
target_include_directories(${collectives_name} SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_compile_options(${collectives_name} PRIVATE -fno-sanitize=all -ffunction-sections -fdata-sections)
# MPI cannot be initialised twice, so the library must stay loaded when a session is released.
target_link_options(${collectives_name} PRIVATE -fno-sanitize=all LINKER:-z,nodelete,-z,defs,--gc-sections)
target_link_libraries(${collectives_name} PRIVATE PkgConfig::mpi Threads::Threads ${UNISTRING} m)
add_dependencies(passbook ${collectives_name})
