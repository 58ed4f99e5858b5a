#include "runtime/bench/runner.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstring>
#include <future>

#include "runtime/bench/arrays.h"
#include "runtime/capi/bytes.h"

namespace oarlock::bench {
namespace {

using runtime::Clock;

constexpr size_t kGuardBytes = 256;  // before and after each output
// A sample has three calls, in case one loses its core, unless they take long enough not to mind.
constexpr double kSampleSeconds = 1e-3, kLongSampleSeconds = 20e-3;
// Screening makes up to six slow calls. One that takes 30 times as long as the reference is a hang.
constexpr double kHangFactor = 6 * 30;
// Several of the scheduler's time slices, and the share of them that a thread gets on an idle
// machine.
constexpr double kSpinSeconds = 0.04, kLeastShareOfCore = 0.85;

// As a share of the output's largest magnitude: four roundings of a 16-bit float, and one of an
// 8-bit float, for which four would let anything pass.
double tolerance(DType dtype) {
  const double roundings = core::itemsize(dtype) == 1 ? 1 : 4;
  if (core::itemsize(dtype) <= 2) return roundings / (1 << core::info(dtype).fraction_bits);
  return core::itemsize(dtype) == 4 ? 1e-4 : 1e-10;
}

bool agree(DType dtype, std::string_view got, std::string_view expected) {
  dtype = part_of(dtype);
  if (!core::is_float(dtype) || got.size() != expected.size()) return got == expected;
  const size_t count = got.size() / core::itemsize(dtype);
  const capi::Bytes aligned = capi::copy_bytes(expected);
  const auto wanted = [&](size_t i) { return float_at(dtype, aligned.view.data(), i); };
  double largest = 0;
  for (size_t i = 0; i < count; ++i) {
    if (std::isfinite(wanted(i))) largest = std::max(largest, std::abs(wanted(i)));
  }
  for (size_t i = 0; i < count; ++i) {
    const double a = float_at(dtype, got.data(), i), b = wanted(i);
    const bool close = a == b || std::abs(a - b) <= tolerance(dtype) * largest;
    if (!close && !(std::isnan(a) && std::isnan(b))) return false;
  }
  return true;
}

// Of a bounded output, only the rows that its kernel kept.
std::string_view contents(const core::Tensor& tensor, bool bounded = false) {
  int64_t bytes = tensor.data ? tensor.bytes() : 0;
  if (bounded && bytes) {
    bytes = bytes / tensor.shape[0] * std::clamp<int64_t>(tensor.length, 0, tensor.shape[0]);
  }
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(bytes)};
}

bool guards_intact(const core::Tensor& tensor, char poison) {
  const char* data = static_cast<const char*>(tensor.data);
  const auto is_intact = [&](const char* guard) {
    return std::string_view(guard, kGuardBytes).find_first_not_of(poison) == std::string::npos;
  };
  return is_intact(data - kGuardBytes) && is_intact(data + tensor.bytes());
}

template <class Work>
Screening in_child(double reference_seconds, const Work& work) {
  void* page =
      mmap(nullptr, sizeof(Screening), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  const std::unique_ptr<Screening, void (*)(Screening*)> shared(
      new (page) Screening{Verdict::kCrash, 0}, [](Screening* x) { munmap(x, sizeof *x); });
  const pid_t child = fork();
  if (child < 0) capi::refuse_file("fork");
  if (child == 0) {
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    alarm(2 + static_cast<unsigned>(kHangFactor * reference_seconds));
    try {
      *shared = work();
    } catch (const std::exception&) {
      shared->verdict = Verdict::kError;
    }
    _exit(0);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM) return {Verdict::kHang, 0};
  return *shared;
}

}  // namespace

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

Runner::Runner(const runtime::Program& program, int node, void* const* inputs)
    : op(program.graph.nodes[node].op), call(op.definition()), program_(program), node_(node) {
  std::copy_n(inputs, call.schema.input_count, call.slots);
  call.infer();
  for (size_t i = call.schema.input_count; i < call.schema.params.size(); ++i) {
    if (!program.graph.nodes[node].arguments[i].values) call.slots[i] = nullptr;
    for (core::Tensor* tensor : call.tensors(i)) {
      // Were it misaligned, the kernel would write to a copy, which has no guards.
      const int64_t before = std::max<int64_t>(kGuardBytes, call.schema.params[i].alignment);
      runtime::Buffer memory = runtime::allocate(before + tensor->bytes() + kGuardBytes, before);
      tensor->data = memory.get() + before;
      outputs_.push_back({tensor, call.schema.params[i].bounded, std::move(memory), {}});
    }
  }
}

bool Runner::prepares_once(const core::Choice& choice) const {
  return choice.prepare && program_.constant_operands(node_, *choice.prepare);
}

Runner::Ready Runner::make_ready(const core::Choice& choice) const {
  if (!prepares_once(choice)) return {choice, std::nullopt};
  return {choice, core::prepare(call.op, choice, call.slots)};
}

void Runner::launch(const Ready& ready) {
  core::launch(call.op, ready.choice, call.slots, ready.kept ? &*ready.kept : nullptr,
               core::default_services());
}

void Runner::launch_poisoned(const Ready& ready, char poison) {
  for (const Output& output : outputs_) {
    std::memset(static_cast<char*>(output.tensor->data) - kGuardBytes, poison,
                output.tensor->bytes() + 2 * kGuardBytes);
    output.tensor->length = -1;
  }
  launch(ready);
}

void Runner::set_reference(const core::Choice& choice) {
  const Clock::time_point start = Clock::now();
  launch_poisoned(make_ready(choice), 0);
  reference_seconds_ = seconds_since(start);
  for (Output& output : outputs_) output.expected = contents(*output.tensor, output.bounded);
}

double Runner::sample(const Ready& ready) {
  launch(ready);
  std::vector<double> seconds;
  const Clock::time_point first = Clock::now();
  do {
    const Clock::time_point start = Clock::now();
    launch(ready);
    seconds.push_back(seconds_since(start));
  } while (seconds_since(first) < (seconds.size() < 3 ? kLongSampleSeconds : kSampleSeconds));
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

size_t Runner::hash_inputs() const {
  size_t hash = 0;
  for (size_t i = 0; i < call.schema.input_count; ++i) {
    for (const core::Tensor* tensor : call.tensors(i)) {
      hash = 31 * hash + std::hash<std::string_view>()(contents(*tensor));
    }
  }
  return hash;
}

bool Runner::is_right(const Ready& ready) {
  const size_t inputs = hash_inputs();
  // NaN or -1, and then a large number: no element that was left unwritten can pass for both.
  for (const char poison : {'\xFF', '\x5A'}) {
    launch_poisoned(ready, poison);
    for (const Output& output : outputs_) {
      const core::Tensor& tensor = *output.tensor;
      if (!guards_intact(tensor, poison) || (output.bounded && tensor.length < 0) ||
          !agree(tensor.type, contents(tensor, output.bounded), output.expected)) {
        return false;
      }
    }
  }
  return hash_inputs() == inputs;
}

bool Runner::returns(const core::Choice& choice, const Runner& other) {
  const auto run = [&]() -> Screening {
    launch_poisoned(make_ready(choice), 0);
    const auto is_intact = [](const Output& output) { return guards_intact(*output.tensor, 0); };
    return {
        std::all_of(outputs_.begin(), outputs_.end(), is_intact) ? Verdict::kOk : Verdict::kWrong,
        0};
  };
  return in_child(other.reference_seconds_, run).verdict == Verdict::kOk;
}

Verdict Runner::verify(const core::Choice& choice) {
  const auto run = [&]() -> Screening {
    return {is_right(make_ready(choice)) ? Verdict::kOk : Verdict::kWrong, 0};
  };
  return in_child(reference_seconds_, run).verdict;
}

Screening Runner::screen(const core::Choice& choice) {
  return in_child(reference_seconds_, [&]() -> Screening {
    const Ready ready = make_ready(choice);
    if (!is_right(ready)) return {Verdict::kWrong, 0};
    return {Verdict::kOk, sample(ready)};
  });
}

bool is_busy(int threads) {
  const auto lacks_cores = [threads] {
    const Clock::time_point start = Clock::now();
    std::vector<std::future<double>> spinners;
    for (int i = 0; i < threads; ++i) {
      spinners.push_back(std::async(std::launch::async, [start] {
        while (seconds_since(start) < kSpinSeconds) {
        }
        timespec used;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
        return used.tv_sec + 1e-9 * used.tv_nsec;
      }));
    }
    double used = 0;
    for (auto& spinner : spinners) used += spinner.get();
    return used < kLeastShareOfCore * threads * kSpinSeconds;
  };
  return lacks_cores() && lacks_cores();
}

}  // namespace oarlock::bench
