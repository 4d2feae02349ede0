/* Denoises mono float samples from stdin to stdout, through a callback of the kind that audio systems call.
 *
 *   python build_denoiser.py && cc callback.c -I. -L. -ldenoiser -Wl,-rpath,. -o callback
 */
#include <stdio.h>
#include <stdlib.h>

#include "libdenoiser.h"

enum { BLOCK = 128 };

typedef struct {
  void *state, *workspace;
  size_t workspace_size;
} Denoiser;

/* The state holds every convolution's history and the GRU's vector. Nothing here allocates or waits. */
static int callback(const float *in, float *out, void *context) {
  Denoiser *denoiser = context;
  return libdenoiser_run(NULL, &(libdenoiser_inputs){.audio = in}, &(libdenoiser_outputs){.output = out},
                         denoiser->state, denoiser->workspace, denoiser->workspace_size);
}

int main(void) {
  const size_t size = libdenoiser_workspace_size(NULL);
  Denoiser denoiser = {malloc(libdenoiser_state_size(NULL)), malloc(size), size};
  float in[BLOCK], out[BLOCK];
  fprintf(stderr, "the output lags by %d samples\n", LIBDENOISER_DELAY_OUTPUT);

  int status = libdenoiser_reset(NULL, denoiser.state);
  while (!status && fread(in, sizeof in, 1, stdin)) {
    status = callback(in, out, &denoiser);
    if (!status) fwrite(out, sizeof out, 1, stdout);
  }
  if (status) fprintf(stderr, "%s\n", libdenoiser_error(status));
  free(denoiser.state);
  free(denoiser.workspace);
  return status != 0;
}
