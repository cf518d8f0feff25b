# Enables the CUDA language as AFDEP_CUDA asks.
string(TOLOWER "${AFDEP_CUDA}" wanted)
if(wanted MATCHES "^(off|0|false|no)$")
  return()
elseif(wanted STREQUAL fetch)
  find_python_package(nvidia.cu13 toolkit)
  set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc)
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${toolkit}/lib\"")  # that nvcc looks in lib64, which the wheels lack
elseif(wanted MATCHES "^(auto|on|1|true|yes|)$")
  include(CheckLanguage)
  check_language(CUDA)
else()
  message(FATAL_ERROR "AFDEP_CUDA is '${AFDEP_CUDA}'; expected auto, on, off or fetch.")
endif()

if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  set(nvcc_version ${CMAKE_MATCH_1})
endif()

# 12.8 is the first that knows sm_100.
if(nvcc_version VERSION_GREATER_EQUAL 12.8)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  endif()
  enable_language(CUDA)
elseif(wanted MATCHES "^(auto|)$")
  message(STATUS "No nvcc 12.8 or newer was found, so only the CPU backend is built.")
else()
  message(FATAL_ERROR "AFDEP_CUDA=${AFDEP_CUDA} asks for the CUDA backend, but no nvcc 12.8 or newer was found. "
                      "Put one on PATH or in CUDACXX, or set AFDEP_CUDA=fetch to take it from PyPI.")
endif()
