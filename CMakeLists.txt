# Builds the kernels of the `cpu` backend, as a plain C library that Python loads with ctypes.
# Without a compiler nothing is built, and hwrt lists `cpu` as unavailable.
cmake_minimum_required(VERSION 3.18)
project(hwrt LANGUAGES NONE)

option(HWRT_SANITIZE "Build with ASan and UBSan, and with warnings as errors" OFF)

include(CheckLanguage)
check_language(C)
if(NOT CMAKE_C_COMPILER OR WIN32)
  message(WARNING "No POSIX C compiler was found, so hwrt's cpu backend is not built.")
  return()
endif()
enable_language(C)
include(CheckCCompilerFlag)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A multiply-add that the compiler fuses in one loop and not in another would make bits depend on shapes.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing)
# Kernels never read the floating-point flags, and loops with comparisons are vectorised only without them.
add_compile_options(-fno-trapping-math)
add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers)
if(HWRT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # With -O1, or with the tiles inlined, the checks take five times as long to compile and run hardly faster.
  add_compile_options(${sanitizers} -Og -g1 -Werror)
  add_compile_definitions(HWRT_SANITIZE always_inline=unused)
  add_link_options(${sanitizers})
endif()

set(native backends/hwrt_cpu/native)
add_library(hwrt_cpu MODULE ${native}/library.c ${native}/panels.c ${native}/pool.c)
set_target_properties(hwrt_cpu PROPERTIES SUFFIX .so)
target_link_libraries(hwrt_cpu PRIVATE Threads::Threads m)
install(TARGETS hwrt_cpu LIBRARY DESTINATION hwrt_cpu)

# Only these objects get vector flags, so the library loads on any processor and chooses at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT ${native}/kernels/table.c)
  target_compile_definitions(${isa} PRIVATE TABLE=kernels_${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(hwrt_cpu PRIVATE ${isa})
endfunction()

add_kernels(scalar -DHWRT_PLAIN)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2})
  target_compile_definitions(hwrt_cpu PRIVATE HWRT_AVX2)
  check_c_compiler_flag(-mavx512vnni knows_avx512)
  if(knows_avx512)
    add_kernels(avx512bw ${avx2} -mavx512f -mavx512bw)
    add_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vnni)
    target_compile_definitions(hwrt_cpu PRIVATE HWRT_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  check_c_compiler_flag(-march=armv8.2-a+dotprod knows_dot_products)
  if(knows_dot_products)
    # GCC's first scheduling pass moves a tile's loads to its start, where they spill.
    add_kernels(neon -march=armv8.2-a+dotprod $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
    target_compile_definitions(hwrt_cpu PRIVATE HWRT_NEON)
  endif()
endif()
