"""Cortex-M: Helium's vectors, or else a scalar FPU and the DSP instructions."""
