// A graph as the executor takes it: ops resolved, and values numbered from 0.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/call.h"
#include "core/device.h"
#include "core/library.h"

namespace oarlock::runtime {

using namespace core;

// The memory that data is in. It indexes arrays.
enum Side : uint8_t { kHost, kDevice };

inline Side side_of(const Device& device) {
  return device.kind == DeviceKind::kCpu ? kHost : kDevice;
}

inline Dims dims_of(const std::vector<int64_t>& shape) {
  return {shape.data(), static_cast<int64_t>(shape.size())};
}

// Aligned to its element. The data is borrowed.
struct Array {
  DType dtype = DType::kAny;
  std::vector<int64_t> shape;
  void* data = nullptr;
  Side side = kHost;
  std::vector<int64_t> strides = {};  // in elements; none if it is dense
};

// A parameter with neither takes its default, or is absent.
struct Argument {
  std::optional<std::vector<int>> values;
  std::optional<Constant> attribute;  // of the type that the schema gives it
};

struct Node {
  Op op;
  std::string name;
  std::vector<Argument> arguments;  // one for each of the schema's parameters, outputs too

  const Schema& schema() const { return op.definition().schema; }

  // Calls visit(param, value) for each value.
  template <class Visit>
  void for_inputs(const Visit& visit) const {
    for_values(0, schema().input_count, visit);
  }
  template <class Visit>
  void for_outputs(const Visit& visit) const {
    for_values(schema().input_count, arguments.size(), visit);
  }

 private:
  template <class Visit>
  void for_values(size_t first, size_t last, const Visit& visit) const {
    for (size_t param = first; param < last; ++param) {
      if (!arguments[param].values) continue;
      for (int value : *arguments[param].values) visit(param, value);
    }
  }
};

struct Input {
  std::string name;
  int value = 0;
  DType dtype = DType::kAny;                  // takes all
  std::optional<std::vector<int64_t>> shape;  // -1 takes any size
  std::string shape_text;                     // with the names of its dims, for errors
};

struct Weight {
  int value = 0;
  Array array;
  bool mapped = false;  // read-only from a file, so its pages can be dropped and read again
};

// Whoever makes one has validated it: each value is written once, before it is read.
struct Graph {
  int value_count = 0;
  std::vector<Input> inputs;
  std::vector<int> outputs;
  std::vector<Node> nodes;
  std::vector<Weight> weights;
};

}  // namespace oarlock::runtime
