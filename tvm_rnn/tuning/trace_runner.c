// Runs a tuning candidate once, between the two calls that start and stop a trace.
// usage: runner LIBRARY BYTES [DIM...], where BYTES is enough for any of its tensors.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST = 4 };

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) return 1;
  size_t (*workspace_size)(const int64_t *) = dlsym(library, "candidate_workspace_size");
  int (*run)(const int64_t *, void **, void **, void *, void *, size_t) = dlsym(library, "candidate_run");

  int64_t dims[MOST];
  for (int i = 3; i < argc; i++) dims[i - 3] = atoll(argv[i]);
  size_t bytes = atoll(argv[2]), size = workspace_size(dims);
  void *inputs[MOST] = {calloc(bytes, 1)}, *outputs[MOST], *workspace = malloc(size);
  for (int i = 0; i < MOST; i++) outputs[i] = malloc(bytes);

  getppid();
  int status = run(dims, inputs, outputs, NULL, workspace, size);
  getppid();
  return status;
}
