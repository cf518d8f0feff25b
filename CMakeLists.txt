cmake_minimum_required(VERSION 3.26...4.1)
project(afdep_jax LANGUAGES CXX)

set(AFDEP_CUDA auto CACHE STRING "The CUDA backend: auto (if nvcc is found), on, off, or fetch (nvcc from PyPI)")
set(AFDEP_UCX auto CACHE STRING "The transport between hosts: auto (if UCX is found), on, off, or fetch (UCX from PyPI)")

if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  message(FATAL_ERROR "afdep_jax needs Linux (WSL 2 counts): its windows use memfd and futex.")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(ffi)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
function(find_python_package name out)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import ${name} as p; print(list(p.__path__)[0])"
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${out} ${path} PARENT_SCOPE)
endfunction()
find_python_package(jaxlib jaxlib_dir)
find_python_package(nanobind nanobind_dir)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_dir}/cmake)

# Ranks compare this hash, so that two builds with different protocols never meet.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi/*.h ffi/*.cc ffi/*.cuh ffi/*.cu)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 ${source} digest)
  string(SHA256 source_hash "${source_hash}${digest}")
endforeach()

function(add_backend name)
  nanobind_add_module(_${name} STABLE_ABI NB_DOMAIN afdep_jax ffi/${name}_module.cc)
  target_include_directories(_${name} SYSTEM PRIVATE ${jaxlib_dir}/include)
  target_compile_definitions(_${name} PRIVATE AFD_SOURCE_SHA256="${source_hash}")
  target_link_libraries(_${name} PRIVATE ${name}_backend)
  install(TARGETS _${name} LIBRARY DESTINATION afdep_jax)
endfunction()

add_library(cpu_backend STATIC ffi/cpu/attention.cc ffi/cpu/ffn.cc ffi/cpu/rank.cc ffi/cpu/relay.cc ffi/cpu/rows.cc)
target_compile_options(cpu_backend PRIVATE -Wall -Wextra -fopenmp-simd -fno-strict-aliasing)
add_backend(cpu)

include(ffi/net/find_ucx.cmake)
if(UCX_FOUND)
  add_library(net_backend STATIC ffi/net/ucx.cc)
  target_compile_options(net_backend PRIVATE -Wall -Wextra)
  target_include_directories(net_backend SYSTEM PUBLIC ${UCX_INCLUDE})
  target_link_libraries(net_backend PUBLIC ${UCX_LIBRARIES})
  add_backend(net)
  set_target_properties(_net PROPERTIES SKIP_BUILD_RPATH ON)
endif()

include(ffi/cuda/find_nvcc.cmake)
if(CMAKE_CUDA_COMPILER_LOADED)
  add_library(cuda_backend STATIC ffi/cuda/dispatch.cu ffi/cuda/receive.cu ffi/cuda/receive_small.cu
                                  ffi/cuda/reply.cu ffi/cuda/combine.cu ffi/cuda/relay_attention.cu
                                  ffi/cuda/relay_gateway.cu ffi/cuda/probes.cu ffi/cuda/rank.cc)
  # With the runtime linked statically, the module imports where there is no driver.
  target_include_directories(cuda_backend SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  add_backend(cuda)
  target_compile_definitions(_cuda PRIVATE AFD_ARCHITECTURES="$<JOIN:${CMAKE_CUDA_ARCHITECTURES}, >")
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
