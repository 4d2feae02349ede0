// The library's own functions of sizes, for sizing.py to evaluate. It is never linked.
#define IS_SIZING
#define ARITHMETIC __attribute__((weak, const))  // so these stay calls, which are easier to follow than their code
#include "entry.c"

int64_t dimension(int number) __attribute__((const));

static INLINED const int64_t *given(int64_t *dim) {
  for (int i = 0; i < DIMS; i++) dim[i] = dimension(i);
  return dim;
}

int64_t WORKSPACE_SIZE(void) { return workspace_size(given((int64_t[DIMS + 1]){0}), NULL); }
int64_t STATE_SIZE(void) { return state_size(given((int64_t[DIMS + 1]){0})); }
#if IS_SWAPPABLE
int64_t WEIGHTS_SIZE(void) { return weights_size(); }
int64_t PACK_WORKSPACE_SIZE(void) { return packing_room(); }
#endif
