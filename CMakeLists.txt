cmake_minimum_required(VERSION 3.22)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(fusemoe_kernels LANGUAGES CXX)

option(FUSEMOE_CUDA "Build the CUDA routing kernels" OFF)
option(FUSEMOE_SANITIZE "Build with AddressSanitizer and UBSan" $ENV{FUSEMOE_SANITIZE})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(FUSEMOE_CUDA)
  # Machine code and PTX for each: later cards compile the PTX when they first load it.
  set(CMAKE_CUDA_ARCHITECTURES 80 90 CACHE STRING "")
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # Static, so that the module imports without a driver and beside any torch's own runtime.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP COMPONENTS CXX)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi;-fno-math-errno;-ffp-contract=fast>")
if(FUSEMOE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp)
if(FUSEMOE_PYBIND11_INCLUDE)  # bare headers, such as those that torch includes
  Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
  target_include_directories(_native SYSTEM PRIVATE ${FUSEMOE_PYBIND11_INCLUDE})
else()
  find_package(pybind11 CONFIG REQUIRED)
  # No link-time optimisation: it would inline code across instruction sets.
  pybind11_add_module(_native MODULE NO_EXTRAS ${binding_sources})
endif()

# The CPU kernels are compiled once for each instruction set. The linker keeps the first copy of
# an inline function that they share, so the plainest set must come first.
set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
foreach(isa IN LISTS instruction_sets)
  add_library(cpu_${isa} OBJECT ${cpu_sources})
  target_compile_definitions(cpu_${isa} PRIVATE FK_ISA=${isa})
  target_compile_options(cpu_${isa} PRIVATE ${${isa}_flags})
  target_link_libraries(cpu_${isa} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_native PRIVATE cpu_${isa})
endforeach()

if(FUSEMOE_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  target_sources(_native PRIVATE ${cuda_sources})
  target_compile_definitions(_native PRIVATE FK_WITH_CUDA)
  # Keeps the static runtime's symbols private, or torch's runtime could take their place.
  target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
endif()
