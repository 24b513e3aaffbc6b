# Compiler settings that the library, the command, the tests and the samples share.

get_filename_component(stepgraph_root "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
option(STEPGRAPH_WERROR "Treat warnings as errors" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Without the second, no function of a shared library is inlined into another.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -fno-semantic-interposition")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "${CCACHE}")
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # GCC bug 105651 reports it for "text" + std::string
endif()
if(STEPGRAPH_WERROR)
  add_compile_options(-Werror)
endif()

# Headers are included as "stepgraph/<folder>/<name>.h", here as after installing. include/ has those
# whose documented paths are not their folders'.
set(stepgraph_core_folders support torch_compat kernels collectives graphs executor)
set(stepgraph_folders ${stepgraph_core_folders} trainer)
set(stepgraph_include "${CMAKE_BINARY_DIR}/include" "${stepgraph_root}/include")
file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/include/stepgraph")
foreach(folder ${stepgraph_folders} python tests)
  file(CREATE_LINK "${stepgraph_root}/${folder}" "${CMAKE_BINARY_DIR}/include/stepgraph/${folder}" SYMBOLIC)
endforeach()

include("${CMAKE_CURRENT_LIST_DIR}/torch.cmake")

set(stepgraph_precompiled
  <algorithm> <filesystem> <functional> <map> <memory> <optional> <string> <unordered_map>
  <variant> <vector> <fmt/format.h> <fmt/ranges.h> <ATen/ATen.h> <c10/cuda/CUDAStream.h>)
