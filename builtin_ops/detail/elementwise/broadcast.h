// Walks N dense operands that broadcast to one shape, as in numpy.
#pragma once

#include "../dims.h"

namespace builtin {

// Nested loops, with a stride in elements for each of N operands. There is none for a dim of size
// 1, and dims are merged wherever every operand allows it.
template <int N>
struct Loops {
  int rank = 0;
  int64_t dims[OARLOCK_MAX_RANK];
  int64_t strides[OARLOCK_MAX_RANK][N];

  // Appends a dim, or merges it into the one before.
  void add(int64_t dim, const int64_t (&steps)[N]) {
    if (dim == 1) return;
    bool merges = rank > 0;
    for (int k = 0; k < N; ++k) merges = merges && strides[rank - 1][k] == steps[k] * dim;
    if (!merges) dims[rank++] = 1;
    dims[rank - 1] *= dim;
    for (int k = 0; k < N; ++k) strides[rank - 1][k] = steps[k];
  }

  int64_t size() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= dims[axis];
    return product;
  }
};

// The loops over a result, of which there is always one. A stride is 0 where an operand is
// repeated.
template <int N>
struct Broadcast : Loops<N> {
  // The operands must broadcast to `result`, which is not empty: a schema has seen to both.
  Broadcast(const ol::Dims& result, const ol::Dims (&operands)[N]) {
    int64_t rest[N], steps[N];
    for (int k = 0; k < N; ++k) rest[k] = count_of(operands[k]);
    for (int axis = -result.rank(); axis < 0; ++axis) {
      for (int k = 0; k < N; ++k) {
        const bool moves = -axis <= operands[k].rank() && operands[k][axis] != 1;
        steps[k] = moves ? rest[k] /= result[axis] : 0;
      }
      this->add(result[axis], steps);
    }
    if (this->rank == 0) {
      this->dims[this->rank++] = 1;
      for (int k = 0; k < N; ++k) this->strides[0][k] = 0;
    }
  }
};

// A place in a Broadcast's result, and the offset of each operand's element there.
template <int N>
class Cursor {
 public:
  Cursor(const Broadcast<N>& walk, int64_t flat_index) : walk_(walk) {
    for (int axis = walk.rank - 1; axis >= 0; --axis) {
      index_[axis] = flat_index % walk.dims[axis];
      flat_index /= walk.dims[axis];
      move(axis, index_[axis]);
    }
  }

  int64_t offset(int operand) const { return offsets_[operand]; }
  int64_t index(int axis) const { return index_[axis]; }

  // Steps to the next element in row-major order, and from the last to the first.
  void next() {
    for (int axis = walk_.rank - 1; axis >= 0; --axis) {
      if (++index_[axis] < walk_.dims[axis]) return move(axis, 1);
      move(axis, 1 - walk_.dims[axis]);
      index_[axis] = 0;
    }
  }

 private:
  void move(int axis, int64_t steps) {
    for (int k = 0; k < N; ++k) offsets_[k] += steps * walk_.strides[axis][k];
  }

  const Broadcast<N>& walk_;
  int64_t index_[OARLOCK_MAX_RANK];
  int64_t offsets_[N] = {};
};

}  // namespace builtin
