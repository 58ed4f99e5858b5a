// Stacks, and a switch between them that saves only what a call must preserve.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

// Saves the running fiber's stack pointer in `*from`, and goes on with the one that had `to`.
extern "C" __attribute__((visibility("hidden"))) void oarlock_sim_switch(void** from, void* to);

#define OARLOCK_SIM_SWITCH(code)                                                            \
  asm(".pushsection .text.oarlock_sim_switch,\"axG\",%progbits,oarlock_sim_switch,comdat\n" \
      ".weak oarlock_sim_switch\n.hidden oarlock_sim_switch\n"                              \
      ".type oarlock_sim_switch,%function\n.p2align 4\noarlock_sim_switch:\n" code          \
      "ret\n.size oarlock_sim_switch,.-oarlock_sim_switch\n.popsection")

namespace oarlock::detail::cudasim {

// A suspended fiber's frame, in words, and where in it the address to go on from is.
#if defined(__x86_64__)
inline constexpr int kFrameWords = 8,
                     kResumeWord = 6;  // the eighth aligns the stack as a call does
OARLOCK_SIM_SWITCH(
    "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
    "mov %rsp,(%rdi)\n mov %rsi,%rsp\n"
    "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n");
#elif defined(__aarch64__)
inline constexpr int kFrameWords = 20, kResumeWord = 1;
OARLOCK_SIM_SWITCH(
    "stp x29,x30,[sp,-160]!\n stp x19,x20,[sp,16]\n stp x21,x22,[sp,32]\n stp x23,x24,[sp,48]\n"
    "stp x25,x26,[sp,64]\n stp x27,x28,[sp,80]\n stp d8,d9,[sp,96]\n stp d10,d11,[sp,112]\n"
    "stp d12,d13,[sp,128]\n stp d14,d15,[sp,144]\n"
    "mov x2,sp\n str x2,[x0]\n mov sp,x1\n"
    "ldp x19,x20,[sp,16]\n ldp x21,x22,[sp,32]\n ldp x23,x24,[sp,48]\n ldp x25,x26,[sp,64]\n"
    "ldp x27,x28,[sp,80]\n ldp d8,d9,[sp,96]\n ldp d10,d11,[sp,112]\n ldp d12,d13,[sp,128]\n"
    "ldp d14,d15,[sp,144]\n ldp x29,x30,[sp],160\n");
#else
#error "the CUDA simulator runs on x86-64 and aarch64"
#endif
#undef OARLOCK_SIM_SWITCH

// One mapping of stacks, of which only the pages that are touched take memory.
class Stacks {
 public:
  // An odd number of pages, or their tops would all compete for one set of the TLB.
  static constexpr size_t kBytesEach = 260 * 1024;

  explicit Stacks(int count) : bytes_(count * kBytesEach) {
    void* mapping = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return;
    first_ = static_cast<char*>(mapping);
    madvise(first_, bytes_, MADV_NOHUGEPAGE);
  }
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks() {
    if (first_) munmap(first_, bytes_);
  }

  // Null if there was no room for the mapping.
  char* first() const { return first_; }
  size_t bytes() const { return bytes_; }

  // The stack pointer of a new fiber on one of them. `entry` must not return.
  void* start(int stack, void (*entry)()) const {
    // Tops that were a multiple of the page apart would all compete for the same cache sets.
    char* top = first_ + (stack + 1) * kBytesEach - stack % 16 * 192;
    void** frame = reinterpret_cast<void**>(top) - kFrameWords;
    frame[kResumeWord] = reinterpret_cast<void*>(entry);
    return frame;
  }

 private:
  char* first_ = nullptr;
  size_t bytes_;
};

}  // namespace oarlock::detail::cudasim
