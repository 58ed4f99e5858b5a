// The C API for C++17: handles that free themselves, and exceptions for statuses. It is all in this
// header, so a program may use any compiler and standard library.
#pragma once

#include <oarlock/c_api.h>

#include <complex>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace oarlock {

class Exception : public std::runtime_error {
 public:
  Exception(oarlock_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  oarlock_status status() const { return status_; }

 private:
  oarlock_status status_;
};

// Throws unless a C function has succeeded: `check(oarlock_set_num_threads(2))`.
inline void check(oarlock_status status) {
  if (status != OARLOCK_OK) throw Exception(status, oarlock_last_error());
}

namespace detail {

constexpr oarlock_type element_type(const bool*) { return OARLOCK_BOOL; }
constexpr oarlock_type element_type(const uint8_t*) { return OARLOCK_UINT8; }
constexpr oarlock_type element_type(const uint16_t*) { return OARLOCK_UINT16; }
constexpr oarlock_type element_type(const uint32_t*) { return OARLOCK_UINT32; }
constexpr oarlock_type element_type(const uint64_t*) { return OARLOCK_UINT64; }
constexpr oarlock_type element_type(const int8_t*) { return OARLOCK_INT8; }
constexpr oarlock_type element_type(const int16_t*) { return OARLOCK_INT16; }
constexpr oarlock_type element_type(const int32_t*) { return OARLOCK_INT32; }
constexpr oarlock_type element_type(const int64_t*) { return OARLOCK_INT64; }
constexpr oarlock_type element_type(const float*) { return OARLOCK_FLOAT32; }
constexpr oarlock_type element_type(const double*) { return OARLOCK_FLOAT64; }
constexpr oarlock_type element_type(const std::complex<float>*) { return OARLOCK_COMPLEX64; }
constexpr oarlock_type element_type(const std::complex<double>*) { return OARLOCK_COMPLEX128; }

template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

}  // namespace detail

// Dense, row-major data. It is a view of what it was made from, but keeps a run's output or a
// temporary container alive. An input without a name goes by its position.
class Array {
 public:
  Array(oarlock_type type, const void* data, size_t bytes, std::vector<int64_t> shape,
        std::string name = {})
      : type_(type), data_(data), bytes_(bytes), shape_(std::move(shape)), name_(std::move(name)) {}

  // Of a std::vector, std::array, std::span, or whatever else has data() and size().
  template <class Values>
  Array(const Values& values, std::vector<int64_t> shape, std::string name = {})
      : Array(detail::element_type(values.data()), values.data(),
              values.size() * sizeof(*values.data()), std::move(shape), std::move(name)) {}

  template <class Values, class = std::enable_if_t<std::is_move_constructible_v<Values> &&
                                                   !std::is_reference_v<Values>>>
  Array(Values&& values, std::vector<int64_t> shape, std::string name = {})
      : Array(Owning(), std::make_shared<const Values>(std::forward<Values>(values)),
              std::move(shape), std::move(name)) {}

  // A temporary gives copies, so that no reference to them dangles.
  const std::string& name() const& { return name_; }
  const std::string name() const&& { return name_; }
  const std::vector<int64_t>& shape() const& { return shape_; }
  const std::vector<int64_t> shape() const&& { return shape_; }
  oarlock_type type() const { return type_; }
  const void* raw() const { return data_; }
  size_t bytes() const { return bytes_; }

  size_t size() const {
    size_t count = 1;
    for (const int64_t dim : shape_) count *= static_cast<size_t>(dim);
    return count;
  }

  // Throws if the elements are of another type. The pointer is valid for as long as the array.
  template <class T>
  const T* data() const {
    const T* elements = static_cast<const T*>(data_);
    if (const oarlock_type wanted = detail::element_type(elements); wanted != type_) {
      throw Exception(OARLOCK_ERROR_ARGUMENT, "the array " + name_ + " has dtype " +
                                                  oarlock_type_name(type_) + ", not " +
                                                  oarlock_type_name(wanted));
    }
    return elements;
  }

 private:
  friend class Outputs;
  struct Owning {};

  template <class Values>
  Array(Owning, std::shared_ptr<const Values> values, std::vector<int64_t> shape, std::string name)
      : Array(*values, std::move(shape), std::move(name)) {
    owner_ = std::move(values);
  }

  std::shared_ptr<const void> owner_;
  oarlock_type type_;
  const void* data_;
  size_t bytes_;
  std::vector<int64_t> shape_;
  std::string name_;
};

// The outputs of one run, in the model's order. Their data lives as long as any copy of one.
class Outputs {
 public:
  explicit Outputs(oarlock_result* result) {
    const std::shared_ptr<oarlock_result> owner(result, oarlock_result_free);
    size_t count = 0;
    check(oarlock_result_count(result, &count));
    for (size_t i = 0; i < count; ++i) {
      const oarlock_array* x = nullptr;
      check(oarlock_result_output(result, i, &x));
      arrays_.emplace_back(x->type, x->data, x->bytes,
                           std::vector<int64_t>(x->shape, x->shape + x->rank), x->name);
      arrays_.back().owner_ = owner;
    }
  }

  size_t size() const { return arrays_.size(); }
  auto begin() const { return arrays_.begin(); }
  auto end() const { return arrays_.end(); }

  const Array& operator[](size_t index) const& {
    if (index < size()) return arrays_[index];
    throw Exception(OARLOCK_ERROR_ARGUMENT, "there is no output " + std::to_string(index));
  }
  const Array& operator[](const std::string& name) const& {
    for (const Array& array : arrays_) {
      if (array.name() == name) return array;
    }
    throw Exception(OARLOCK_ERROR_ARGUMENT, "there is no output " + name);
  }
  // As in `const auto& y = predictor.run(...)[0]`, where the reference then keeps a copy alive.
  const Array operator[](size_t index) const&& { return (*this)[index]; }
  const Array operator[](const std::string& name) const&& { return (*this)[name]; }

 private:
  std::vector<Array> arrays_;
};

// Any number of threads may share one. `threads` is the most that a run uses, or 0 for all.
class Predictor {
 public:
  // For `mmap`, see oarlock_options.
  explicit Predictor(const std::string& path, int threads = 0, bool mmap = false) {
    oarlock_options options = options_for(threads);
    options.mmap = mmap;
    oarlock_predictor* opened = nullptr;
    check(oarlock_predictor_open(path.c_str(), &options, &opened));
    handle_.reset(opened);
  }

  // Takes over a handle of the C API.
  explicit Predictor(oarlock_predictor* handle) { handle_.reset(handle); }

  // Copies the data.
  static Predictor from_memory(const void* data, size_t bytes, int threads = 0) {
    const oarlock_options options = options_for(threads);
    oarlock_predictor* opened = nullptr;
    check(oarlock_predictor_open_memory(data, bytes, &options, &opened));
    return Predictor(opened);
  }

  oarlock_predictor* handle() const { return handle_.get(); }

  std::vector<oarlock_spec> inputs() const {
    return specs(oarlock_predictor_input_count, oarlock_predictor_input);
  }
  std::vector<oarlock_spec> outputs() const {
    return specs(oarlock_predictor_output_count, oarlock_predictor_output);
  }

  Outputs run(const std::vector<Array>& inputs, const oarlock_run_options& options) const {
    oarlock_result* result = nullptr;
    check(oarlock_predictor_run(handle(), to_c(inputs).data(), inputs.size(), &options, &result));
    return Outputs(result);
  }
  Outputs run(const std::vector<Array>& inputs, double timeout_seconds = 0) const {
    return run(inputs, run_options_for(timeout_seconds));
  }

  // Into a buffer() for each output.
  void run_into(const std::vector<Array>& inputs, std::vector<oarlock_buffer>& outputs,
                double timeout_seconds = 0) const {
    const oarlock_run_options options = run_options_for(timeout_seconds);
    check(oarlock_predictor_run_into(handle(), to_c(inputs).data(), inputs.size(), &options,
                                     outputs.data(), outputs.size()));
  }

  // Takes the other's model, while runs that have begun end on the old one.
  void swap_model(const Predictor& next) { check(oarlock_predictor_swap(handle(), next.handle())); }

 private:
  static oarlock_options options_for(int threads) {
    auto options = detail::sized<oarlock_options>();
    options.threads = threads;
    return options;
  }

  static oarlock_run_options run_options_for(double timeout_seconds) {
    auto options = detail::sized<oarlock_run_options>();
    options.timeout_seconds = timeout_seconds;
    return options;
  }

  static std::vector<oarlock_array> to_c(const std::vector<Array>& arrays) {
    std::vector<oarlock_array> converted;
    for (const Array& x : arrays) {
      converted.push_back({sizeof(oarlock_array), x.type(), static_cast<int32_t>(x.shape().size()),
                           x.name().empty() ? nullptr : x.name().c_str(), x.shape().data(), x.raw(),
                           x.bytes()});
    }
    return converted;
  }

  template <class Count, class Get>
  std::vector<oarlock_spec> specs(Count count_of, Get get) const {
    size_t count = 0;
    check(count_of(handle(), &count));
    std::vector<oarlock_spec> all;
    for (size_t i = 0; i < count; ++i) {
      const oarlock_spec* spec = nullptr;
      check(get(handle(), i, &spec));
      all.push_back(*spec);
    }
    return all;
  }

  std::unique_ptr<oarlock_predictor, void (*)(oarlock_predictor*)> handle_{nullptr,
                                                                           oarlock_predictor_free};
};

// The memory of a std::vector or the like, for Predictor::run_into.
template <class Values>
oarlock_buffer buffer(Values& values) {
  auto described = detail::sized<oarlock_buffer>();
  described.data = values.data();
  described.capacity = values.size() * sizeof(*values.data());
  return described;
}

}  // namespace oarlock
