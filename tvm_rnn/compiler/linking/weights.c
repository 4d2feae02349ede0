// Other weights than the library's own. A set is a stamp, and then what the kernels read, each on a cache line.

STORED static const _Alignas(ALIGNMENT) unsigned char own_weights[] = {
#embed "weights.bin" clang::offset(1)
};

// The generated part. It defines STAMP, the other constants below, and `execute_packing`, which calls the kernels.
#include "packing.inc"

static char *stamp_of(const void *weights) { return (char *)(uintptr_t)aligned((uintptr_t)weights); }

// NULL if they are not what this library's `pack` left.
static INLINED const char *packed_part(const void *weights) {
  if (!weights) return (const char *)own_weights;
  return *(const uint64_t *)stamp_of(weights) == STAMP ? stamp_of(weights) + ALIGNMENT : NULL;
}

static size_t weights_size(void) { return 2 * ALIGNMENT + PACKED_BYTES; }
static size_t packing_room(void) { return ALIGNMENT + aligned(VERDICTS) + PACKING_SCRATCH; }

static int pack(const float *values, size_t count, void *weights, size_t size, void *workspace, size_t workspace_size) {
  if (count != PARAMETERS) return WRONG_COUNT;
  if ((!values && count) || !weights || !workspace) return workspace ? NULL_ARGUMENT : NULL_WORKSPACE;
  if (size < weights_size()) return SMALL_WEIGHTS;
  if (workspace_size < packing_room()) return SMALL_WORKSPACE;
  if (best_variant() < 0) return UNSUITED_PROCESSOR;
  char *stamp = stamp_of(weights), *verdict = (char *)(uintptr_t)aligned((uintptr_t)workspace);
  *(uint64_t *)stamp = 0;
  execute_packing((void *)values, stamp + ALIGNMENT, verdict, verdict + aligned(VERDICTS));
  for (int i = 0; i < VERDICTS; i++)
    if (!verdict[i]) return FIRST_WEIGHTS_REFUSAL + i;
  *(uint64_t *)stamp = STAMP;
  return OK;
}
