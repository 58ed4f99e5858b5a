// The emulated machine's first process. It runs programs for the host. A request comes on
// the disk, and is answered there once the program has ended or waits for more input.
//
// Programs have a higher real-time priority than this process, and there is one CPU. So whenever
// this code runs, they are all blocked, and the machine can stand still until the next request.
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/io.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

// bochs_machine.py has the same numbers and layouts.
enum Kind : int32_t { kPutFile, kStart, kFeed, kEndInput, kKill };
constexpr int32_t kRunning = -1;

struct Request {
  int32_t kind, pid, bytes;
};

struct Reply {
  int32_t pid, status, output_bytes, error_bytes;
};

void require(bool succeeded, const char* what) {
  if (!succeeded) std::perror(what), std::exit(1);
}

// The primary ATA channel, by programmed I/O: far fewer instructions than Linux's drivers take.
namespace disk {

enum Port { kData = 0x1F0, kCount = 0x1F2, kAddress, kCommand = 0x1F7, kControl = 0x3F6 };
enum Command { kRead = 0x20, kWrite = 0x30 };
constexpr int kBusy = 0x80, kNoInterrupts = 0x02;
constexpr uint32_t kLinearAddress = 0xE0000000;
constexpr size_t kSectorBytes = 512, kMostSectors = 255;

// Moves `data`, padded to whole sectors, to or from the start of the disk.
void transfer(Command command, std::string& data) {
  const size_t sectors = (data.size() + kSectorBytes - 1) / kSectorBytes;
  data.resize(sectors * kSectorBytes);
  for (size_t i = 0; i < sectors; ++i) {
    if (i % kMostSectors == 0) {
      outb(std::min(sectors - i, kMostSectors), kCount);
      for (int k = 0; k < 4; ++k) outb((kLinearAddress | i) >> 8 * k, kAddress + k);
      outb(command, kCommand);
    }
    while (inb(kCommand) & kBusy) continue;
    char* const sector = &data[i * kSectorBytes];
    command == kRead ? insl(kData, sector, kSectorBytes / 4)
                     : outsl(kData, sector, kSectorBytes / 4);
    asm volatile("" ::: "memory");  // glibc's insl and outsl don't say that they touch it.
  }
}

}  // namespace disk

// Bochs's "magic breakpoint": the machine stands still in the debugger until the host continues it.
void wait_for_the_host() { asm volatile("xchg %bx, %bx"); }

void set_priority(int priority) {
  const sched_param param{priority};
  require(sched_setscheduler(0, SCHED_RR, &param) == 0, "sched_setscheduler");
}

// `data` is the path, a zero byte and the contents.
void put_file(const std::string& data) {
  const std::string path = data.c_str();
  for (size_t end = 0; (end = path.find('/', end + 1)) != path.npos;) {
    mkdir(path.substr(0, end).c_str(), 0755);
  }
  unlink(path.c_str());
  const int file = creat(path.c_str(), 0755);
  const ssize_t bytes = data.size() - path.size() - 1;
  require(write(file, data.data() + path.size() + 1, bytes) == bytes, path.c_str());
  close(file);
}

struct Program {
  int stream, errors;
  std::string input;  // what it has not taken yet
};

std::map<pid_t, Program> programs;

// Each of the `words` ends with a zero byte. The stream is the program's descriptors 0, 1 and 3.
pid_t start(std::string& words) {
  std::vector<char*> arguments;
  for (size_t i = 0; i < words.size(); i = words.find('\0', i) + 1) arguments.push_back(&words[i]);
  arguments.push_back(nullptr);
  int stream[2], errors[2];
  for (int* ends : {stream, errors}) {
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "socketpair");
  }
  const pid_t pid = vfork();
  require(pid >= 0, "vfork");
  if (pid == 0) {
    set_priority(2);
    dup2(errors[1], 2), dup2(stream[1], 0), dup2(0, 1), dup2(0, 3);
    execv(arguments[0], arguments.data());
    std::perror(arguments[0]), _exit(127);
  }
  close(stream[1]), close(errors[1]);
  programs[pid] = {stream[0], errors[0], ""};
  return pid;
}

bool receive(int socket, std::string& text) {
  static char buffer[1 << 18];
  const ssize_t bytes = recv(socket, buffer, sizeof buffer, MSG_DONTWAIT);
  if (bytes > 0) text.append(buffer, bytes);
  return bytes > 0;
}

bool send_some(int socket, std::string& text) {
  if (text.empty()) return false;
  const ssize_t bytes = send(socket, text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (bytes > 0) text.erase(0, bytes);
  return bytes > 0;
}

// Lets a program run as far as it can, and gives its wait status.
int32_t advance(pid_t pid, std::string& output, std::string& errors) {
  Program& program = programs.at(pid);
  while (send_some(program.stream, program.input) || receive(program.stream, output) ||
         receive(program.errors, errors)) {
  }
  int status;
  if (waitpid(pid, &status, WNOHANG) != pid) return kRunning;
  close(program.stream), close(program.errors);
  programs.erase(pid);
  return status;
}

std::string answer(const Request& request, std::string data) {
  Reply reply{request.pid, 0, 0, 0};
  if (request.kind == kPutFile) put_file(data);
  if (request.kind == kStart) reply.pid = start(data);
  if (request.kind == kFeed) programs.at(reply.pid).input += data;
  if (request.kind == kEndInput) shutdown(programs.at(reply.pid).stream, SHUT_WR);
  if (request.kind == kKill) kill(reply.pid, SIGKILL);
  std::string output, errors;
  if (request.kind != kPutFile) reply.status = advance(reply.pid, output, errors);
  reply.output_bytes = output.size(), reply.error_bytes = errors.size();
  return std::string(reinterpret_cast<const char*>(&reply), sizeof reply) + output + errors;
}

}  // namespace

int main() {
  mkdir("/proc", 0755);
  require(mount("proc", "/proc", "proc", 0, nullptr) == 0, "/proc");
  require(iopl(3) == 0, "iopl");
  set_priority(1);
  outb(disk::kNoInterrupts, disk::kControl);
  for (;;) {
    wait_for_the_host();
    Request request;
    std::string message(sizeof request, '\0');
    disk::transfer(disk::kRead, message);
    std::memcpy(&request, message.data(), sizeof request);
    message.resize(sizeof request + request.bytes);
    disk::transfer(disk::kRead, message);
    message = answer(request, message.substr(sizeof request, request.bytes));
    disk::transfer(disk::kWrite, message);
  }
}
