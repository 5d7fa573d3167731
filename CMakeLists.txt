cmake_minimum_required(VERSION 3.20)
project(lightning_ringstrategy LANGUAGES CXX)

option(RING_WERROR "Treat compiler warnings as errors" OFF)
set(RING_SANITIZE "" CACHE STRING "Value of -fsanitize= for the core's tests")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A fused multiply-add rounds once, so contraction would make the bits depend on the processor.
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -ffp-contract=off)
if(RING_WERROR)
  add_compile_options(-Werror)
endif()
if(RING_SANITIZE)
  add_compile_options(-fsanitize=${RING_SANITIZE} -fno-sanitize-recover=all -Og -g1)
  add_link_options(-fsanitize=${RING_SANITIZE})
endif()

# A folder's time changes when a file comes or goes. Unlike a glob's CONFIGURE_DEPENDS, watching it
# lets a dry run tell that the build is up to date.
file(GLOB_RECURSE folders LIST_DIRECTORIES true csrc/*)
list(FILTER folders EXCLUDE REGEX "\\.[a-z]+$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc ${folders})
file(GLOB_RECURSE core_sources csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/(avx2|avx512|neon)\\.cpp$|/python/[^/]*$")
add_library(ring_core STATIC ${core_sources})
target_include_directories(ring_core PUBLIC csrc)
find_package(Threads REQUIRED)
target_link_libraries(ring_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Most of the build time goes on standard headers, so compile them once a target. The vector
# kernels stay apart, as they have options of their own.
set_target_properties(ring_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# Only these files may use instructions beyond the baseline; kernels.cpp picks one at run time.
function(add_kernels name)
  target_sources(ring_core PRIVATE csrc/kernels/${name}.cpp)
  set_source_files_properties(csrc/kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c -mprfchw)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8-a+crc)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS csrc/python/bindings.cpp)
  target_link_libraries(_core PRIVATE ring_core)
  install(TARGETS _core DESTINATION lightning_ringstrategy)
else()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/csrc/core/*.cpp)
  add_executable(core_tests ${test_sources})
  target_link_libraries(core_tests PRIVATE ring_core)
  target_compile_options(core_tests PRIVATE -Og)  # only the core is worth optimising
  set_target_properties(core_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
