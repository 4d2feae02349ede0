/* QEMU's mps3-an547. Code and variables are in its tightly coupled memories, and the weights in its QSPI flash. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  WEIGHTS (r) : ORIGIN = 0x28000000, LENGTH = 8M
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
}
INCLUDE sections.ld
