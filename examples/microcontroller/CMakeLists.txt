cmake_minimum_required(VERSION 3.21)
project(microcontroller C)

set(CORE cortex-m55 CACHE STRING "cortex-m4, cortex-m7 or cortex-m55")
set(PYTHON python CACHE STRING "A Python that has tvm_rnn")

set(flags -mcpu=${CORE} -mthumb -mfloat-abi=hard)
if(CORE STREQUAL "cortex-m4")
  list(APPEND flags -mfpu=fpv4-sp-d16)
  set(script mps2.ld)
  set(board mps2-an386)
elseif(CORE STREQUAL "cortex-m7")
  list(APPEND flags -mfpu=fpv5-sp-d16)
  set(script mps2.ld)
  set(board mps2-an500)
elseif(CORE STREQUAL "cortex-m55")
  set(script mps3.ld)
  set(board mps3-an547)
else()
  message(FATAL_ERROR "CORE must be cortex-m4, cortex-m7 or cortex-m55, not ${CORE}")
endif()

add_custom_command(
  OUTPUT filter.a filter.h
  COMMAND ${PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/build_model.py ${CORE}
  DEPENDS build_model.py
  VERBATIM)

add_executable(firmware.elf startup.c main.c filter.h)
target_include_directories(firmware.elf PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(firmware.elf PRIVATE ${flags} -Os -ffreestanding -Wall -Wextra)
target_link_directories(firmware.elf PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_options(firmware.elf PRIVATE ${flags} -nostdlib -T${script} -Wl,--gc-sections)
target_link_libraries(firmware.elf PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/filter.a)
set_target_properties(firmware.elf PROPERTIES
  LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/${script};${CMAKE_CURRENT_SOURCE_DIR}/sections.ld")

add_custom_target(run
  COMMAND qemu-system-arm -machine ${board} -display none -semihosting -kernel firmware.elf
  DEPENDS firmware.elf)
