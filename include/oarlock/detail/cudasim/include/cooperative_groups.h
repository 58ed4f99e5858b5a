// The simulator's stand-in for CUDA's header of this name: blocks, tiles of a warp and coalesced
// lanes. A grid has its indices but no sync(), which takes a cooperative launch.
#pragma once

#include <oarlock/detail/cudasim/cudasim.h>

namespace cooperative_groups {

using Site = oarlock_sim::Site;

// Some lanes of a warp, or without any, the whole block.
class thread_group {
 public:
  explicit thread_group(unsigned lanes = 0) : lanes_(lanes) {}
  unsigned size() const { return lanes_ ? __popc(lanes_) : blockDim.x * blockDim.y * blockDim.z; }
  unsigned num_threads() const { return size(); }
  unsigned thread_rank() const {
    return lanes_ ? __popc(lanes_ & ((1u << oarlock_sim::lane()) - 1)) : oarlock_sim::thread_rank();
  }
  void sync(Site site = {}) const { lanes_ ? __syncwarp(lanes_, site) : __syncthreads(site); }

 protected:
  unsigned lanes_;
};

struct thread_block : thread_group {
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

struct grid_group {
  static uint64_t num_blocks() { return uint64_t{gridDim.x} * gridDim.y * gridDim.z; }
  static uint64_t block_rank() {
    return (uint64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static uint64_t size() { return num_blocks() * thread_group().size(); }
  static uint64_t num_threads() { return size(); }
  static uint64_t thread_rank() {
    return block_rank() * thread_group().size() + oarlock_sim::thread_rank();
  }
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
};

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned lanes, unsigned place = 0, unsigned siblings = 1)
      : thread_group(lanes), place_(place), siblings_(siblings) {}
  unsigned meta_group_rank() const { return place_; }
  unsigned meta_group_size() const { return siblings_; }

  template <class T>
  T shfl(T value, unsigned rank, Site site = {}) const {
    unsigned rest = lanes_;
    for (rank %= size(); rank; --rank) rest &= rest - 1;
    unsigned words[(sizeof(T) + 3) / 4] = {};
    __builtin_memcpy(words, &value, sizeof value);
    for (unsigned& word : words) word = __shfl_sync(lanes_, word, __ffs(rest) - 1, warpSize, site);
    __builtin_memcpy(static_cast<void*>(&value), words, sizeof value);
    return value;
  }
  template <class T>
  T shfl_up(T value, unsigned delta, Site site = {}) const {
    return shfl_or_own(value, thread_rank() - delta, site);
  }
  template <class T>
  T shfl_down(T value, unsigned delta, Site site = {}) const {
    return shfl_or_own(value, thread_rank() + delta, site);
  }
  template <class T>
  T shfl_xor(T value, unsigned bits, Site site = {}) const {
    return shfl_or_own(value, thread_rank() ^ bits, site);
  }
  int any(int predicate, Site site = {}) const { return __any_sync(lanes_, predicate, site); }
  int all(int predicate, Site site = {}) const { return __all_sync(lanes_, predicate, site); }
  unsigned ballot(int predicate, Site site = {}) const {
    return ranks_of(__ballot_sync(lanes_, predicate, site));
  }
  template <class T>
  unsigned match_any(T value, Site site = {}) const {
    return ranks_of(__match_any_sync(lanes_, value, site));
  }

 private:
  template <class T>
  T shfl_or_own(T value, unsigned rank, Site site) const {
    return shfl(value, rank < size() ? rank : thread_rank(), site);
  }
  unsigned ranks_of(unsigned lanes) const {
    unsigned ranks = 0, rank = 0;
    for (unsigned rest = lanes_; rest; rest &= rest - 1)
      ranks |= !!(lanes & rest & -rest) << rank++;
    return ranks;
  }

  unsigned place_, siblings_;
};

template <unsigned kSize, class Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(kSize <= 32, "the simulator has no tiles of more than a warp");
  thread_block_tile(const coalesced_group& group) : coalesced_group(group) {}
  static constexpr unsigned size() { return kSize; }
  static constexpr unsigned num_threads() { return kSize; }
};

inline thread_block this_thread_block() { return thread_block{thread_group()}; }
inline grid_group this_grid() { return {}; }
inline coalesced_group coalesced_threads(Site site = {}) {
  return coalesced_group(__activemask(site));
}
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  return coalesced_group(~0u >> (32 - size) << (oarlock_sim::lane() & -size),
                         parent.thread_rank() / size, (parent.size() + size - 1) / size);
}
template <unsigned kSize, class Parent>
thread_block_tile<kSize> tiled_partition(const Parent& parent) {
  return tiled_partition(parent, kSize);
}
inline void sync(const thread_group& group, Site site = {}) { group.sync(site); }

}  // namespace cooperative_groups
