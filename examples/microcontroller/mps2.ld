/* QEMU's mps2-an386 and mps2-an500. Their 4 MB for code stand in for a chip's own flash and an external one. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 1M
  WEIGHTS (r) : ORIGIN = 0x00100000, LENGTH = 3M
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
INCLUDE sections.ld
