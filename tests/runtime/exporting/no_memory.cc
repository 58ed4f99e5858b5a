// Really fails each allocation of a program's life in turn: `no_memory MODEL TUNING_FILE`.
#include <oarlock/c_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);
}

namespace {

std::atomic<long> countdown{-1}, live{0};  // the allocation at which it is 0 fails
std::atomic<bool> has_failed{false}, keeps_failing{false};

template <class Allocate>
void* unless_failing(Allocate allocate) {
  if (countdown-- == 0 || (has_failed && keeps_failing)) {
    has_failed = true;
    errno = ENOMEM;
    return nullptr;
  }
  ++live;
  return allocate();
}

}  // namespace

extern "C" {
void* malloc(size_t bytes) {
  return unless_failing([&] { return __libc_malloc(bytes); });
}
void* calloc(size_t count, size_t size) {
  return unless_failing([&] { return __libc_calloc(count, size); });
}
void* realloc(void* old, size_t bytes) {
  return unless_failing([&] { return live -= old != nullptr, __libc_realloc(old, bytes); });
}
void* aligned_alloc(size_t alignment, size_t bytes) {
  return unless_failing([&] { return __libc_memalign(alignment, bytes); });
}
int posix_memalign(void** data, size_t alignment, size_t bytes) {
  return (*data = aligned_alloc(alignment, bytes)) ? 0 : ENOMEM;
}
void free(void* data) {
  live -= data != nullptr;
  __libc_free(data);
}
}

namespace {

const char *model, *tuning;
const float kValues[8] = {1, -2, 3, -4, 5, -6, 7, -8};
const int64_t kShape[] = {2, 4};
const oarlock_array kInputs[] = {
    {sizeof(oarlock_array), OARLOCK_FLOAT32, 2, nullptr, kShape, kValues, sizeof kValues},
    {sizeof(oarlock_array), OARLOCK_FLOAT32, 1, nullptr, kShape + 1, kValues, sizeof kValues}};

void require(bool holds, const char* what) {
  if (holds) return;
  keeps_failing = false;
  std::fprintf(stderr, "%s; the last error is: %s\n", what, oarlock_last_error());
  _exit(1);
}

// A call that fails must say so, and then succeed with memory.
template <class Call>
void attempt(Call call) {
  const oarlock_status status = call();
  if (status == OARLOCK_OK) return;
  require(has_failed && *oarlock_last_error(), "a failure without a cause");
  require(status == OARLOCK_ERROR_MEMORY || status == OARLOCK_ERROR_FILE, "another status");
  keeps_failing = false;
  require(call() == OARLOCK_OK, "it did not recover");
}

void live_once(bool with_tuning) {
  oarlock_predictor *predictor = nullptr, *next = nullptr;
  oarlock_result* result = nullptr;
  const oarlock_run_options options{sizeof options, 0, [](void*, const oarlock_event*) {}, nullptr};
  if (with_tuning) attempt([&] { return oarlock_load_tuning(tuning); });
  attempt([&] { return oarlock_predictor_open(model, nullptr, &predictor); });
  attempt([&] { return oarlock_predictor_open(model, nullptr, &next); });
  attempt([&] { return oarlock_predictor_swap(predictor, next); });
  attempt([&] { return oarlock_predictor_run(predictor, kInputs, 2, &options, &result); });
  oarlock_predictor_free(predictor);
  oarlock_predictor_free(next);
  const oarlock_array* positives = nullptr;
  attempt([&] { return oarlock_result_output(result, 1, &positives); });
  const float expected[] = {1, 8, 27, 64, 5, 24, 63, 128};
  require(positives->bytes == sizeof expected &&
              !std::memcmp(positives->data, expected, sizeof expected),
          "a wrong result");
  oarlock_result_free(result);
}

// Whether the life reached the allocation that was to fail.
bool live_failing(long allocation, bool from_then_on, bool with_tuning) {
  has_failed = false, keeps_failing = from_then_on, countdown = allocation;
  live_once(with_tuning);
  countdown = -1, keeps_failing = false;
  return has_failed;
}

}  // namespace

int main(int, char** argv) {
  model = argv[1], tuning = argv[2];
  // In new processes, for what is allocated only once.
  constexpr int kAllPassed = 3;
  long count = 0;
  for (const bool from_then_on : {false, true}) {
    int status = 0;
    for (count = 0; WEXITSTATUS(status) != kAllPassed; ++count) {
      if (fork() == 0) _exit(live_failing(count, from_then_on, true) ? 0 : kAllPassed);
      wait(&status);
      if (WIFEXITED(status) && WEXITSTATUS(status) != 1) continue;
      std::fprintf(stderr, "at allocation %ld, with status %d\n", count, status);
      return 1;
    }
  }
  // In this one, for leaks.
  oarlock_set_num_threads(1);
  live_once(false);
  const long before = live;
  for (long allocation = 0; live_failing(allocation, true, false); ++allocation) {
    require(live == before, "a leak");
  }
  std::printf("%ld\n", count);
}
