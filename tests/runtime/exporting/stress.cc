// `stress MODEL OTHER_MODEL`: 10,000 runs on 8 threads under swaps, and then damaged models.
#include <oarlock/op.h>  // no name of it may clash with the wrapper's
#include <oarlock/predictor.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

constexpr int kThreads = 8, kRuns = 10'000, kMostRows = 200, kDamagedModels = 5'000;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  std::_Exit(1);
}

// A program's static objects may use the library.
const char* const kTarget = [] {
  const char* target = nullptr;
  oarlock::check(oarlock_cpu_target(&target));
  return target;
}();

const std::vector<float> kValues = [] {
  std::vector<float> values;
  for (int i = 0; i < 4 * kMostRows; ++i) values.push_back(float(i % 7 - 3) / 4);
  return values;
}();

std::vector<oarlock::Array> inputs_of(int rows) { return {{kValues, {rows, 4}}, {kValues, {4}}}; }

std::vector<float> run(const oarlock::Predictor& predictor, int rows) {
  const oarlock::Outputs outputs = predictor.run(inputs_of(rows));
  const oarlock::Array& y = outputs["y"];
  return {y.data<float>(), y.data<float>() + y.size()};
}

std::vector<float> run_into(const oarlock::Predictor& predictor, int rows) {
  std::vector<float> y(4 * rows), positives(4 * rows), width(4);
  std::vector buffers{oarlock::buffer(y), oarlock::buffer(positives), oarlock::buffer(width)};
  predictor.run_into(inputs_of(rows), buffers);
  return y;
}

void run_under_swaps(const char* const* paths) {
  oarlock::check(oarlock_set_num_threads(4));
  std::vector<std::vector<float>> serial[2];
  for (int model = 0; model < 2; ++model) {
    const oarlock::Predictor alone(paths[model], 1);
    for (int rows = 0; rows < kMostRows; ++rows) serial[model].push_back(run(alone, rows));
  }
  oarlock::Predictor shared(paths[0]);
  std::atomic<int> started{0};
  const auto work = [&] {
    for (int turn; (turn = started++) < kRuns;) {
      const int rows = turn * 37 % kMostRows;
      const std::vector<float> y = turn % 2 ? run(shared, rows) : run_into(shared, rows);
      require(y == serial[0][rows] || y == serial[1][rows], "a result is neither model's");
      require(shared.inputs()[0].name == std::string("x"), "a spec has changed");
      if (turn % 499 == 0) shared.swap_model(oarlock::Predictor(paths[turn % 2]));
      if (turn % 1000 == 0) oarlock::check(oarlock_load_tuning(nullptr));
      if (turn % 100) continue;
      try {
        shared.run({{kValues, {rows, 3}}, {kValues, {4}}});
        require(false, "a wrong shape passed");
      } catch (const oarlock::Exception& error) {
        const std::string shape = "(" + std::to_string(rows) + ", 3)";
        require(std::string(error.what()).find(shape) != std::string::npos, "another's message");
      }
    }
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < kThreads; ++i) threads.emplace_back(work);
  for (std::thread& thread : threads) thread.join();
}

// Moving the file's own bytes about keeps far more of it JSON than random ones would.
void run_damaged(const char* path) {
  std::string whole(1 << 16, '\0');
  FILE* file = std::fopen(path, "rb");
  whole.resize(std::fread(whole.data(), 1, whole.size(), file));
  std::fclose(file);
  int opened = 0;
  for (int turn = 0; turn < kDamagedModels; ++turn) {
    std::string bytes = whole;
    const size_t length = 1 + std::rand() % (turn % 2 ? 12 : 1), room = whole.size() - length;
    bytes.replace(std::rand() % room, length, whole, std::rand() % room, length);
    try {
      const auto predictor = oarlock::Predictor::from_memory(bytes.data(), bytes.size());
      ++opened;
      predictor.run(inputs_of(3));
    } catch (const oarlock::Exception& error) {
      require(error.status() != OARLOCK_ERROR_INTERNAL, error.what());
    }
  }
  require(opened > 0 && opened < kDamagedModels, "the damage tells nothing");
}

}  // namespace

int main(int, char** argv) {
  require(*kTarget, "there is no target");
  run_under_swaps(argv + 1);
  run_damaged(argv[1]);
  std::puts("passed");
}
