/* Streams frames of 8 floats from stdin through a model, and writes frames of 4 floats to stdout.
 *
 *   python build_model.py && cc stream.c -L. -lfilter -Wl,-rpath,. -o stream
 */
#include <stdio.h>
#include <stdlib.h>

#include "libfilter.h"

int main(void) {
  /* Everything is allocated once, before the real-time part. */
  const libfilter_dims dims = {.steps = 1, .batch = 1};
  const size_t workspace_size = libfilter_workspace_size(&dims);
  void *workspace = malloc(workspace_size), *state = malloc(libfilter_state_size(&dims));
  float frame[8], result[4];
  const libfilter_inputs inputs = {.x = frame};
  const libfilter_outputs outputs = {.y = result};

  int status = libfilter_reset(&dims, state);
  while (!status && fread(frame, sizeof frame, 1, stdin)) {
    status = libfilter_run(&dims, &inputs, &outputs, state, workspace, workspace_size);
    if (!status) fwrite(result, sizeof result, 1, stdout);
  }
  if (status) fprintf(stderr, "%s\n", libfilter_error(status));
  free(state);
  free(workspace);
  return status != 0;
}
