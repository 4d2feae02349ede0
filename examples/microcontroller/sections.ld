/* Where each section goes. The board's script names the memories FLASH, WEIGHTS and RAM, and includes this one. */
ENTRY(reset_handler)

SECTIONS {
  /* The first pattern that matches takes a section, so this must come before any *(.rodata*). Without it, the
   * weights lie in FLASH with the other constants. */
  .weights : { *(.rodata.tvm_rnn_weights.filter) } > WEIGHTS

  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH

  /* It comes first, so an overflow leaves RAM and does not overwrite a variable. */
  .stack (NOLOAD) : { KEEP(*(.stack)) . = ALIGN(8); stack_top = .; } > RAM
  .data : ALIGN(4) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
  .bss (NOLOAD) : ALIGN(4) { bss_start = .; *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; } > RAM AT > RAM
  data_in_flash = LOADADDR(.data);
}
