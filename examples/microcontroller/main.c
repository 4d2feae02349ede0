/* Streams frames of 8 floats through a model, and prints the 4 results of each in millionths. All memory is static. */
#include "console.h"
#include "filter.h"

enum { FRAMES = 10, OWN_STACK = 512 /* for this file, and for any interrupts */ };

static char workspace[FILTER_WORKSPACE_SIZE];
static _Alignas(float) char state[FILTER_STATE_SIZE];
__attribute__((used, section(".stack"))) static char stack[FILTER_STACK_SIZE + OWN_STACK];

static float frame[8], result[4];
static const filter_inputs inputs = {.x = frame};
static const filter_outputs outputs = {.y = result};

/* A real program would read a microphone or a sensor. */
static void read_frame(int number) {
  for (int i = 0; i < 8; i++) frame[i] = (float)((8 * number + i) % 13 - 6) / 8;
}

int main(void) {
  int status = filter_reset(NULL, state);
  for (int number = 0; !status && number < FRAMES; number++) {
    read_frame(number);
    status = filter_run(NULL, &inputs, &outputs, state, workspace, sizeof workspace);
    for (int i = 0; !status && i < 4; i++) print_number((int)(result[i] * 1e6f), i < 3 ? ' ' : '\n');
  }
  if (status) print(filter_error(status));
  return status;
}
