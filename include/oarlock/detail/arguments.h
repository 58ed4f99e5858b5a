// The types of a kernel's parameters. Include <oarlock/op.h>, not this file.
#pragma once

#include <oarlock/abi.h>
#include <oarlock/detail/failure.h>
#include <oarlock/detail/half.h>
#include <oarlock/detail/target.h>
#include <oarlock/dtypes.h>

#include <cstdint>

namespace oarlock {

// The element type of a kernel that only moves data, and so serves every dtype.
struct Any;

namespace detail {

// One lane marks an element type; Any has it with zero bits.
template <class T>
inline constexpr oarlock_dtype kDType = {0, 0, 0};
template <>
inline constexpr oarlock_dtype kDType<Any> = {OARLOCK_CODE_INT, 0, 1};
#define OARLOCK_DTYPE(id, name, T, kind, code, bits, ...) \
  template <>                                             \
  inline constexpr oarlock_dtype kDType<T> = {OARLOCK_CODE_##code, bits, 1};
OARLOCK_DTYPES(OARLOCK_DTYPE)
#undef OARLOCK_DTYPE

// std::complex is known by its members, since <complex> takes longer to compile than all of op.h.
// The complex types of libcu++, Thrust and PyTorch have the same members and layout.
template <class Pair, class Real, class = decltype(Pair().real() + Pair().imag())>
constexpr oarlock_dtype complex_dtype(typename Pair::value_type*) {
  return sizeof(Pair) == 2 * sizeof(Real) ? kDType<Complex<Real>> : oarlock_dtype{};
}
template <class Pair, class Real>
constexpr oarlock_dtype complex_dtype(...) {
  return {};
}
template <template <class> class Pair, class Real>
inline constexpr oarlock_dtype kDType<Pair<Real>> = complex_dtype<Pair<Real>, Real>((Real*)nullptr);

inline constexpr oarlock_tensor kAbsent = {sizeof(oarlock_tensor), {}, {}, {}, 0, -1, 0, {}};

inline int wrap_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

inline int64_t stride_of(const oarlock_tensor* tensor, int axis) {
  if (tensor->strides) return tensor->strides[axis];
  int64_t stride = 1;
  while (++axis < tensor->rank) stride *= tensor->shape[axis];
  return stride;
}

#ifdef OARLOCK_CUDA_SOURCE
// A number for each axis, for a kernel, which cannot follow a pointer into host memory. They are
// kept from both ends, so that a constant axis is a constant offset into the kernel's parameters.
struct KeptAxes {
  static constexpr int kKept = 4;
  int64_t first[kKept] = {}, last[kKept] = {};

  template <class Number>
  void keep(int rank, Number number) {
    for (int i = 0; i < kKept && i < rank; ++i)
      first[i] = number(i), last[i] = number(rank - 1 - i);
  }
#ifdef OARLOCK_DEVICE_PASS
  __device__ int64_t at(int64_t axis, int rank) const {
    const int64_t near = axis < 0 ? -1 - axis : axis, far = rank - 1 - near;
    if (far < 0 || (near >= kKept && far >= kKept)) __trap();
    if (near < kKept) return axis < 0 ? last[near] : first[near];
    return axis < 0 ? first[far] : last[far];
  }
#endif
};
#endif

}  // namespace detail

// A `dtype[U]` attribute, or the dtype of a tensor.
class DType {
 public:
  OARLOCK_ANYWHERE constexpr explicit DType(oarlock_dtype dtype) : dtype_(dtype) {}
  OARLOCK_ANYWHERE int64_t itemsize() const { return dtype_.bits / 8; }
  template <class T>
  bool is() const {
    return *this == DType(detail::kDType<T>);
  }
  bool operator==(DType other) const {
    return dtype_.code == other.dtype_.code && dtype_.bits == other.dtype_.bits;
  }
  bool operator!=(DType other) const { return !(*this == other); }

 private:
  oarlock_dtype dtype_;
};

// A `str` attribute, in UTF-8.
class Str {
 public:
  Str() = default;
  Str(const char* text, int64_t size) : text_(text), size_(size) {}
  const char* c_str() const { return text_; }
  int64_t size() const { return size_; }
  bool operator==(const char* other) const { return __builtin_strcmp(text_, other) == 0; }
  bool operator!=(const char* other) const { return !(*this == other); }

 private:
  const char* text_ = "";
  int64_t size_ = 0;
};

// An attribute that may be None.
template <class T>
class Optional {
 public:
  using value_type = T;
  Optional() = default;
  Optional(T value) : value_(value), present_(true) {}
  bool has_value() const { return present_; }
  explicit operator bool() const { return present_; }
  const T& operator*() const {
    if (!present_) detail::fail("the kernel read an attribute that is None");
    return value_;
  }
  const T* operator->() const { return &**this; }
  T value_or(T fallback) const { return present_ ? value_ : fallback; }

 private:
  T value_{};
  bool present_ = false;
};

// The dims of a tensor, without its data. An absent optional one is false.
#ifndef OARLOCK_CUDA_SOURCE
class Shape {
 public:
  Shape() = default;
  explicit Shape(const oarlock_tensor* tensor) : tensor_(tensor ? tensor : &detail::kAbsent) {}
  explicit operator bool() const { return tensor_ != &detail::kAbsent; }
  int rank() const { return tensor_->rank; }
  int64_t size() const { return tensor_->count; }
  // A negative axis counts from the end.
  int64_t dim(int64_t axis) const { return tensor_->shape[detail::wrap_axis(axis, rank())]; }
  const int64_t* dims() const { return tensor_->shape; }
  // The product of all dims but the last.
  int64_t rows() const {
    int64_t product = *this ? 1 : 0;
    for (int axis = 0; axis + 1 < rank(); ++axis) product *= tensor_->shape[axis];
    return product;
  }

 protected:
  oarlock_dtype element() const { return tensor_->dtype; }

  const oarlock_tensor* tensor_ = &detail::kAbsent;
};
#else
// This one carries copies, for a kernel to read.
class Shape {
 public:
  Shape() = default;
  explicit Shape(const oarlock_tensor* tensor) {
    if (!tensor) return;
    tensor_ = tensor, present_ = true, element_ = tensor->dtype;
    rank_ = tensor->rank, size_ = tensor->count, rows_ = 1;
    for (int axis = 0; axis + 1 < rank_; ++axis) rows_ *= tensor->shape[axis];
    dims_.keep(rank_, [&](int axis) { return tensor->shape[axis]; });
  }
  OARLOCK_ANYWHERE explicit operator bool() const { return present_; }
  OARLOCK_ANYWHERE int rank() const { return rank_; }
  OARLOCK_ANYWHERE int64_t size() const { return size_; }
  OARLOCK_ANYWHERE int64_t rows() const { return rows_; }
  // A negative axis counts from the end. A kernel knows the first four and the last four.
  OARLOCK_ANYWHERE int64_t dim(int64_t axis) const {
#ifdef OARLOCK_DEVICE_PASS
    return dims_.at(axis, rank_);
#else
    return tensor_->shape[detail::wrap_axis(axis, rank_)];
#endif
  }
  const int64_t* dims() const { return tensor_->shape; }

 protected:
  OARLOCK_ANYWHERE oarlock_dtype element() const { return element_; }

  const oarlock_tensor* tensor_ = &detail::kAbsent;

 private:
  int64_t size_ = 0, rows_ = 0;
  detail::KeptAxes dims_;
  int rank_ = 0;
  oarlock_dtype element_ = {};
  bool present_ = false;
};
#endif

namespace detail {

// What In, Out and InOut share. E is the element, const for an input.
template <class E>
class View : public Shape {
 public:
  View() = default;
  explicit View(const oarlock_tensor* tensor)
      : Shape(tensor), data_(static_cast<E*>(tensor_->data)) {
#ifdef OARLOCK_CUDA_SOURCE
    strides_.keep(rank(), [&](int axis) { return stride_of(tensor_, axis); });
#endif
  }
  OARLOCK_ANYWHERE E* data() const { return data_; }
  OARLOCK_ANYWHERE E& operator[](int64_t index) const { return data_[index]; }
  OARLOCK_ANYWHERE DType dtype() const { return DType(element()); }
  OARLOCK_ANYWHERE int64_t itemsize() const { return dtype().itemsize(); }
  // The elements from one index to the next along an axis, which is counted as for dim().
  OARLOCK_ANYWHERE int64_t stride(int64_t axis) const {
#ifdef OARLOCK_DEVICE_PASS
    return strides_.at(axis, rank());
#else
    return stride_of(tensor_, wrap_axis(axis, rank()));
#endif
  }
  // Where one of the rows() starts, whatever the strides.
  OARLOCK_ANYWHERE E* row(int64_t index) const {
    int64_t offset = 0;
    for (int axis = rank() - 2; axis > 0; index /= dim(axis--)) {
      offset += index % dim(axis) * stride(axis);
    }
    if (rank() > 1) offset += index * stride(0);
    return data_ + (sizeof(E) == 1 ? offset * itemsize() : offset);  // ol::Any counts bytes
  }

 private:
  E* data_ = nullptr;
#ifdef OARLOCK_CUDA_SOURCE
  KeptAxes strides_;
#endif
};

// A view of Any is a view of bytes.
template <class T>
struct Element {
  using type = T;
};
template <>
struct Element<Any> {
  using type = unsigned char;
};

}  // namespace detail

// Views are dense and row-major unless the schema says `strided`. They are cheap to copy, and valid
// until the kernel returns.
template <class T>
struct In : detail::View<const typename detail::Element<T>::type> {
  using detail::View<const typename detail::Element<T>::type>::View;
};

template <class T>
struct InOut : detail::View<typename detail::Element<T>::type> {
  using detail::View<typename detail::Element<T>::type>::View;
};

// Starts uninitialised, so a kernel writes all of it.
template <class T>
struct Out : detail::View<typename detail::Element<T>::type> {
  using detail::View<typename detail::Element<T>::type>::View;
  // Sets the first dim of an output declared `T[<=n]`.
  void shrink(int64_t length) const {
    if (!*this) return;
    if (length < 0 || length > this->dim(0)) {
      detail::fail("shrink(", length, ") is outside the output's bound of ", this->dim(0));
    }
    const_cast<oarlock_tensor*>(this->tensor_)->length = length;
  }
};

// A list of tensors: T is In, Out, InOut or Shape. An absent optional list is empty.
template <class T>
class List {
  using Items = const oarlock_tensor* const*;

 public:
  struct Iterator {
    Items item;
    T operator*() const { return T(*item); }
    void operator++() { ++item; }
    bool operator!=(Iterator other) const { return item != other.item; }
  };
  List() = default;
  List(Items first, Items last) : first_(first), last_(last) {}
  int64_t size() const { return last_ - first_; }
  T operator[](int64_t index) const { return T(first_[index]); }
  Iterator begin() const { return {first_}; }
  Iterator end() const { return {last_}; }

 private:
  Items first_ = nullptr, last_ = nullptr;
};

namespace detail {

template <class T>
class Numbers {
 public:
  using value_type = T;
  Numbers() = default;
  Numbers(const T* first, const T* last) : first_(first), last_(last) {}
  int64_t size() const { return last_ - first_; }
  const T* data() const { return first_; }
  T operator[](int64_t index) const { return first_[index]; }
  const T* begin() const { return first_; }
  const T* end() const { return last_; }

 private:
  const T *first_ = nullptr, *last_ = nullptr;
};

}  // namespace detail

// `list[int]` and `list[float]`.
template <>
class List<int64_t> : public detail::Numbers<int64_t> {
  using Numbers::Numbers;
};
template <>
class List<double> : public detail::Numbers<double> {
  using Numbers::Numbers;
};

// Dims that can be edited, for working out a shape. They never allocate.
class Dims {
 public:
  Dims() = default;
  Dims(const int64_t* first, const int64_t* last) {
    while (first != last) push_back(*first++);
  }
  Dims(Shape shape) : Dims(shape.dims(), shape.dims() + shape.rank()) {}
  Dims(List<int64_t> list) : Dims(list.begin(), list.end()) {}
  template <int N>
  Dims(const int64_t (&dims)[N]) : Dims(dims, dims + N) {}

  int rank() const { return rank_; }
  const int64_t* dims() const { return dims_; }
  // A negative axis counts from the end.
  int64_t& operator[](int64_t axis) { return dims_[detail::wrap_axis(axis, rank_)]; }
  int64_t operator[](int64_t axis) const { return dims_[detail::wrap_axis(axis, rank_)]; }
  void push_back(int64_t dim) {
    if (rank_ == OARLOCK_MAX_RANK) detail::fail("a shape has at most ", OARLOCK_MAX_RANK, " dims");
    dims_[rank_++] = dim;
  }
  const int64_t* begin() const { return dims_; }
  const int64_t* end() const { return dims_ + rank_; }

 private:
  int64_t dims_[OARLOCK_MAX_RANK];
  int rank_ = 0;
};

// Where a shape function puts the shape of a `T[?]` output.
class OutShape {
 public:
  explicit OutShape(oarlock_shape_sink* sink) : sink_(sink) {}
  void set(const Dims& dims) const { sink_->add(sink_, dims.dims(), dims.rank()); }

 private:
  oarlock_shape_sink* sink_;
};

// The same for a `list[T[?]]` output, which gets one tensor for each shape.
class OutShapes {
 public:
  explicit OutShapes(oarlock_shape_sink* sink) : next_(sink) {}
  void push_back(const Dims& dims) const { next_.set(dims); }

 private:
  OutShape next_;
};

}  // namespace oarlock
