// A QEMU plugin that records which instructions a guest executes between pairs of getppid() calls.
//
// $TVM_RNN_TRACE.blocks gets each translated block as its length and its words, and $TVM_RNN_TRACE.order the
// number of each block that runs, with END after each pair. Everything is 32 bits wide.
// It borrows QEMU's own C library, so it builds with no headers.
#include <stddef.h>
#include <stdint.h>

char *getenv(const char *name);
int snprintf(char *text, size_t size, const char *format, ...);
void *fopen(const char *path, const char *mode);
size_t fwrite(const void *data, size_t size, size_t count, void *file);
int fflush(void *file);

size_t qemu_plugin_tb_n_insns(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
void *qemu_plugin_insn_haddr(void *instruction);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void *callback, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void *callback);

int qemu_plugin_version = PLUGIN_VERSION;

enum { GETPPID = 173, NOBODY = -1, END = -1 };

static void *blocks, *order;
static int traced_cpu = NOBODY;
static uintptr_t block_count;

static void put(void *file, uint32_t value) { fwrite(&value, sizeof value, 1, file); }

static void on_execute(int cpu, void *number) {
  if (cpu == traced_cpu) put(order, (uintptr_t)number);
}

static void on_translate(uint64_t id, void *block) {
  size_t count = qemu_plugin_tb_n_insns(block);
  put(blocks, count);
  for (size_t i = 0; i < count; i++) put(blocks, *(uint32_t *)qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, i)));
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, (void *)block_count++);
}

static void on_syscall(uint64_t id, int cpu, int64_t number) {
  if (number != GETPPID) return;
  traced_cpu = traced_cpu == NOBODY ? cpu : NOBODY;
  if (traced_cpu == NOBODY) put(order, END), fflush(order), fflush(blocks);
}

static void *create(const char *suffix) {
  char path[4096];
  snprintf(path, sizeof path, "%s.%s", getenv("TVM_RNN_TRACE"), suffix);
  return fopen(path, "wb");
}

int qemu_plugin_install(uint64_t id, void *info, int argc, char **argv) {
  blocks = create("blocks"), order = create("order");
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
  qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
  return !blocks || !order;
}
