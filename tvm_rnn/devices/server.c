// A TVM RPC server for boards with no Python: TVM's own server loop, one process for each session.
//
// It reads a key from stdin, listens on a free port of 127.0.0.1, prints "tvm-rnn PORT", and serves any
// number of clients that know the key. It ends, with all its sessions, when stdin closes.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <ftw.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

enum { RPC_MAGIC = 0xFF271, RPC_MISMATCH = RPC_MAGIC + 2, KEY_SIZE = 256, HANDSHAKE_SECONDS = 10 };

static char expected_key[KEY_SIZE] = "client:";
static char session_folder[PATH_MAX];

static void require(int success, const char* what) {
  if (success) return;
  perror(what);
  _exit(1);
}

static TVMFFIByteArray bytes_of(const char* text) { return (TVMFFIByteArray){text, strlen(text)}; }

static int call_global(const char* name, TVMFFIAny argument, TVMFFIAny* result) {
  TVMFFIByteArray key = bytes_of(name);
  TVMFFIObjectHandle function = NULL;
  require(!TVMFFIFunctionGetGlobal(&key, &function) && function, name);
  return TVMFFIFunctionCall(function, &argument, 1, result);
}

static void define_global(const char* name, TVMFFISafeCallType body) {
  TVMFFIByteArray key = bytes_of(name);
  TVMFFIObjectHandle function;
  require(!TVMFFIFunctionCreate(NULL, body, NULL, &function) && !TVMFFIFunctionSetGlobal(&key, function, 1), name);
}

// The two functions that TVM's server loop expects from its host.

static int work_path(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  TVMFFIByteArray name;
  switch (count == 1 ? arguments->type_index : kTVMFFINone) {
    case kTVMFFIRawStr:
      name = bytes_of(arguments->v_c_str);
      break;
    case kTVMFFISmallStr:
      name = (TVMFFIByteArray){arguments->v_bytes, arguments->small_str_len};
      break;
    case kTVMFFIStr:
      name = *(TVMFFIByteArray*)(arguments->v_obj + 1);
      break;
    default:
      TVMFFIErrorSetRaisedFromCStr("TypeError", "expected one file name");
      return -1;
  }
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%.*s", session_folder, (int)name.size, name.data);
  TVMFFIByteArray text = bytes_of(path);
  return TVMFFIStringFromByteArray(&text, result);
}

static int load_module(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) {
  TVMFFIAny path = {0};
  if (work_path(self, arguments, count, &path)) return -1;
  int status = call_global("ffi.ModuleLoadFromFile", path, result);
  if (path.type_index == kTVMFFIStr) TVMFFIObjectDecRef(path.v_obj);
  return status;
}

static int receive(int client, void* data, size_t size) { return recv(client, data, size, MSG_WAITALL) == size; }

static int shake_hands(int client) {
  int32_t header[2];  // the magic number, and the length of the key
  char key[KEY_SIZE] = {0};
  if (!receive(client, header, sizeof header) || header[0] != RPC_MAGIC) return 0;
  if (header[1] <= 0 || header[1] >= KEY_SIZE || !receive(client, key, header[1])) return 0;
  if (strcmp(key, expected_key)) {
    send(client, &(int32_t){RPC_MISMATCH}, sizeof(int32_t), 0);
    return 0;
  }
  int32_t welcome[2] = {RPC_MAGIC, 0};  // the server's own key is empty
  return send(client, welcome, sizeof welcome, 0) == sizeof welcome;
}

static void run_session(int client) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(HANDSHAKE_SECONDS);
  if (!shake_hands(client)) _exit(1);
  alarm(0);
  setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  TVMFFIAny result = {0};
  _exit(call_global("rpc.ServerLoop", (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = client}, &result) != 0);
}

static int remove_entry(const char* path, const struct stat* status, int kind, struct FTW* walk) {
  return remove(path);
}

// The session's code may crash or hang, so it runs in a child, which lasts only while its client and the server do.
static void supervise_session(int client, int server_alive, const char* parent_folder) {
  signal(SIGHUP, SIG_IGN);  // these end the server, and then there is a folder to remove
  signal(SIGINT, SIG_IGN);
  signal(SIGTERM, SIG_IGN);
  signal(SIGCHLD, SIG_DFL);
  snprintf(session_folder, sizeof session_folder, "%s/tvm-rnn-session.XXXXXX", parent_folder);
  int session_alive[2];
  require(!pipe(session_alive) && mkdtemp(session_folder), session_folder);
  pid_t session = fork();
  if (session == 0) run_session(client);
  close(session_alive[1]);
  if (session > 0) {
    struct pollfd endings[] = {{client, POLLRDHUP}, {server_alive, POLLIN}, {session_alive[0], POLLIN}};
    poll(endings, 3, -1);
    kill(session, SIGKILL);
    waitpid(session, NULL, 0);
  }
  nftw(session_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
  _exit(0);
}

static int listen_on_loopback(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  require(!bind(listener, (struct sockaddr*)&address, size) && !listen(listener, SOMAXCONN), "listen");
  require(!getsockname(listener, (struct sockaddr*)&address, &size), "getsockname");
  printf("tvm-rnn %d\n", ntohs(address.sin_port));
  fflush(stdout);
  return listener;
}

int main(int count, char** arguments) {
  if (count != 2 || scanf("%200s", expected_key + strlen(expected_key)) != 1) {
    fprintf(stderr, "usage: server FOLDER, with a key on stdin\n");
    return 2;
  }
  signal(SIGPIPE, SIG_IGN);
  signal(SIGCHLD, SIG_IGN);                        // no zombies
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});  // crashes are routine while tuning
  define_global("tvm.rpc.server.workpath", work_path);
  define_global("tvm.rpc.server.load_module", load_module);

  int listener = listen_on_loopback(), alive[2];
  require(!pipe(alive), "pipe");
  struct pollfd events[] = {{STDIN_FILENO, POLLIN}, {listener, POLLIN}};
  while (poll(events, 2, -1) > 0 && !events[0].revents) {
    int client = accept(listener, NULL, NULL);
    if (client < 0) continue;
    if (fork() == 0) {
      close(listener);
      close(alive[1]);
      supervise_session(client, alive[0], arguments[1]);
    }
    close(client);
  }
  close(alive[1]);
  wait(NULL);  // with SIGCHLD ignored, this returns once every child has ended
  return 0;
}
