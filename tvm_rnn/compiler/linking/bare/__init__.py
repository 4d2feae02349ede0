"""What is particular to an archive for a microcontroller, which has no system, no C library and little memory."""
