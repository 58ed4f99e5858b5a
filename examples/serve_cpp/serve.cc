// Serves a model from several threads, and swaps it for another while they run. Every answer must
// be wholly that of one model or the other.
#include <oarlock/predictor.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>

namespace {

constexpr int kThreads = 4, kRequestsPerThread = 50;

// A stand-in for a real request: ones for float32 and else zeros, with 1 for each dynamic dim.
struct Request {
  explicit Request(const oarlock::Predictor& predictor) {
    for (const oarlock_spec& spec : predictor.inputs()) {
      std::vector<int64_t> shape;
      size_t count = 1;
      for (int i = 0; i < spec.rank; ++i) {
        count *= shape.emplace_back(spec.shape[i] < 0 ? 1 : spec.shape[i]);
      }
      const auto& values = memory.emplace_back(2 * count, spec.type == OARLOCK_FLOAT32 ? 1 : 0);
      inputs.emplace_back(spec.type, values.data(), values.size() * sizeof(float), shape);
    }
  }

  std::vector<std::vector<float>> memory;  // room for the widest type
  std::vector<oarlock::Array> inputs;
};

std::string answer(const oarlock::Predictor& predictor, const Request& request) {
  std::string bytes;
  for (const oarlock::Array& output : predictor.run(request.inputs, /*timeout_seconds=*/60)) {
    bytes.append(static_cast<const char*>(output.raw()), output.bytes());
  }
  return bytes;
}

void serve(const char* first_path, const char* second_path) {
  // Each request runs on its own thread alone, since there are as many requests as cores.
  oarlock::Predictor predictor(first_path, /*threads=*/1);
  const Request request(predictor);
  const oarlock::Predictor models[] = {oarlock::Predictor(first_path, 1),
                                       oarlock::Predictor(second_path, 1)};
  // These runs also plan and pack, so that no request has to.
  const std::string expected[] = {answer(models[0], request), answer(models[1], request)};

  // All threads share the one predictor, and need no lock.
  std::atomic<int> served{0}, swaps{0};
  const auto work = [&] {
    for (int i = 0; i < kRequestsPerThread || swaps < 2; ++i, ++served) {
      const std::string got = answer(predictor, request);
      if (got != expected[0] && got != expected[1]) throw std::runtime_error("a mixed answer");
    }
  };
  std::vector<std::future<void>> workers;
  predictor.swap_model(models[1]);  // throws here, before any thread runs, if it doesn't fit
  for (int i = 0; i < kThreads; ++i) workers.push_back(std::async(std::launch::async, work));
  for (std::future<void>& worker : workers) {
    while (worker.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      predictor.swap_model(models[swaps++ % 2]);
    }
  }
  for (std::future<void>& worker : workers) worker.get();

  const char* target = nullptr;
  oarlock::check(oarlock_cpu_target(&target));
  std::printf("served %d requests on %d threads of %s, with %d swaps\n", served.load(), kThreads,
              target, swaps.load());
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 2 || argc > 3) throw std::runtime_error("expected MODEL [NEXT_MODEL]");
    serve(argv[1], argv[argc - 1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "serve: %s\n", error.what());
    return 1;
  }
}
