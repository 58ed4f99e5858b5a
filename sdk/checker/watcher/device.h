// The checker's simulated device. It runs blocks one after another, and judges every access.
#pragma once

#include <oarlock/detail/cudasim/block.h>
#include <sys/time.h>

#include <cstring>
#include <set>
#include <utility>

#include "exits.h"
#include "region.h"

namespace oarlock::watcher {

using namespace detail::cudasim;

// What the checker chooses for one call of an op.
struct Settings {
  const void* library;   // any address in it
  uint64_t steps;        // after about this many accesses and switches, the call is given up
  double seconds;        // of the worker's timers, which a hang of one block runs out
  int poison;            // the byte of whatever is undefined
  bool backwards;        // blocks and threads run from the last
  std::string survives;  // the kinds of fault after which the call goes on, where it can
};

class Device : public Block<Device> {
 public:
  static inline Device* instance = nullptr;
  static Device& here() { return *instance; }

  // Undefined values that the call has used. They are a fault only if they reach its results.
  std::string unset_shared, absent_lane;
  // The kind and the text of each fault after which the call went on. A form feed ends each.
  std::string survived;

  Device() {
    for (size_t at = 0; stacks_.first() && at < stacks_.bytes(); at += Stacks::kBytesEach) {
      mprotect(stacks_.first() + at, getpagesize(), PROT_NONE);
    }
  }

  void begin_call(const Settings& settings) {
    settings_ = settings;
    module_.read(settings.library);
    fault.kind = nullptr;
    unset_shared.clear(), absent_lane.clear(), survived.clear(), reported_.clear();
    order_ = {};
    steps_ = wound_ = 0;
    thread_locals_ = nullptr;
    for (const Module::Segment& segment : module_.segments) {
      add({"a __device__ variable", segment.first, segment.bytes,
           segment.writable ? Space::kVariables : Space::kUnwatched});
    }
  }

  void end_call() {
    // A call that was cut short must not leave a lock held, or a counter half way, for the next.
    for (; fault.kind && !undo_.empty(); undo_.pop_back()) {
      undo_.back().second.copy(undo_.back().first, std::string::npos);
    }
    const auto ends = [](const Region& region) { return region.space != Space::kLasting; };
    regions_.erase(std::remove_if(regions_.begin(), regions_.end(), ends), regions_.end());
    for (Region& region : regions_) region.forget();
    shared_.clear(), undo_.clear();
  }

  void add(Region region) { regions_.insert(regions_.begin(), std::move(region)); }
  void remove(const void* data) {
    const auto is_it = [&](const Region& region) { return region.first == data; };
    const auto found = std::find_if(regions_.begin(), regions_.end(), is_it);
    if (found == regions_.end()) return;
    const auto inside = [&](const auto& change) { return found->holds(change.first, 1); };
    undo_.erase(std::remove_if(undo_.begin(), undo_.end(), inside), undo_.end());
    regions_.erase(found);
  }

  const char* launch(const Launch& launch) {
    if (fault.kind) return fault.text;
    if (check_limits(launch, fault) || check_bounds(launch)) {
      const std::string rest = fault.text + std::strlen("a launch");
      return fault.set("launch", "a launch%s%s", module_.place_of_caller().c_str(), rest.c_str());
    }
    if (module_.thread_locals.empty()) {
      return fault.set("error", "%s", "the simulator needs the library's symbols: don't strip it");
    }
    if (!begin(launch, settings_.backwards)) return fault.text;
    prepare_shared(launch);
    order_.begin_launch();
    const uint64_t blocks = volume(launch.grid), before = steps_;
    for (uint64_t done = 0; done < blocks;) {
      if (!run_block(settings_.backwards ? blocks - 1 - done : done)) return fault.text;
      ++done;
      if (steps_ > wound_ + kStepsPerWinding) wind_timers();
      // The first few blocks tell what all will cost.
      const double expected = before + double(steps_ - before) / done * (done < 3 ? done : blocks);
      if (expected > settings_.steps * (done < blocks ? 1 : 2)) {
        return fault.set("too-large", "%s", "the input is too large to simulate");
      }
    }
    return nullptr;
  }

  bool in_kernel() const { return in_kernel_; }

  // Most accesses end here: they are to a thread's own stack, or read what nobody may write.
  [[gnu::always_inline]] void access(const void* pointer, size_t bytes, Kind kind,
                                     const void* caller) {
    const char* address = static_cast<const char*>(pointer);
    if (size_t(address - stacks_.first()) < stacks_.bytes()) return;
    if (!in_kernel_) return host_access(address, bytes, kind);
    ++steps_;
    Region* region = find(address, bytes);
    if (!region) return stray(address, bytes, kind, caller);
    if (region->space != Space::kInput && region->space != Space::kUnwatched) {
      if (kind == Kind::kRead) return watch_read(*region, address, bytes, caller);
      return watch_any(*region, address, bytes, kind, caller);
    }
    if (kind > Kind::kVolatileRead) read_only(*region, address, bytes, caller);
  }

  [[noreturn]] void misaligned(const void* pointer, size_t alignment, const void* caller) {
    const char* address = static_cast<const char*>(pointer);
    const Region* region = find(address, 1);
    stop("misaligned", "%s needs an address that is a multiple of %zu%s, and that of %s is not",
         who(now(Kind::kRead, caller)).c_str(), alignment, place(caller).c_str(),
         region ? region->element(address, alignment).c_str() : "its data");
  }

  void fence(bool whole_device) { order_.fence(whole_device); }
  void returning(Site site) { exits_.on_return(current_, site); }

  const char* transfer(void* target, const void* source, size_t bytes, bool to_device,
                       bool from_device, Site site) {
    if (fault.kind) return fault.text;
    for (const bool writes : {true, false}) {
      const char* address = static_cast<const char*>(writes ? target : source);
      const Region* region = find_global(address, 1);
      const char* verb = writes ? "writes" : "reads";
      if (!region && (writes ? to_device : from_device)) {
        return fault.set("out-of-bounds", "the copy or fill at %s:%d %s %s", site.file, site.line,
                         verb, describe_stray(address, 1).c_str());
      }
      if (region && !region->holds(address, bytes)) {
        return fault.set(
            "out-of-bounds",
            "the copy or fill at %s:%d %s %zu bytes from byte %td of %s, which has %zu", site.file,
            site.line, verb, bytes, address - region->first, region->name.c_str(), region->bytes);
      }
    }
    return nullptr;
  }

  // What Block tells of.

  void on_switch() {
    settle();
    order_.thread = current_;
    steps_ += kStepsPerSwitch;
  }

  void on_exit() {
    settle();
    exits_.on_exit(current_);
  }

  void on_arrival(Site site, const Site* others) {
    exits_.on_work(current_);
    if (!others || (site.line == others->line && !std::strcmp(site.file, others->file))) return;
    report("barrier", site.line,
           "divergent barrier: %s waits at %s:%d, and other threads of its block at %s:%d",
           who(now(Kind::kRead, nullptr)).c_str(), site.file, site.line, others->file,
           others->line);
  }

  void on_barrier(Site site) {
    settle();
    if (const int thread = exits_.bypasser(site); thread >= 0) {
      Access other = now(Kind::kRead, nullptr);
      other.thread = thread;
      report("barrier", site.line,
             "divergent barrier: %s goes around the __syncthreads() at %s:%d, where others wait\n"
             "hint: a condition or loop around a barrier must be the same for the whole block",
             who(other).c_str(), site.file, site.line);
    }
    order_.barrier();
  }

  void on_meeting(int warp, uint32_t lanes, bool everyone, bool orders_memory) {
    order_.meeting(warp, lanes, everyone, orders_memory);
  }

  uint64_t undefined_value(const Meeting& meeting) {
    if (absent_lane.empty()) {
      absent_lane = format(
          "the shuffle at %s:%d reads lane %d, which %s", meeting.site.file, meeting.site.line,
          meeting.source,
          meeting.mask >> meeting.source & 1 ? "has exited or never was" : "is not in its mask");
    }
    return 0x0101010101010101 * settings_.poison;
  }

 private:
  static constexpr int kStepsPerSwitch = 2;  // by their times
  static constexpr int kStepsPerWinding = 1 << 20;
  static constexpr int kPollsPerYield = 16;

  // A write that races unless it turns out to change nothing, as when all threads set one flag.
  struct Suspect {
    const Region* region = nullptr;
    const char* address;
    std::string before;
    Access earlier, later;
  };

  bool survives(const char* kind) const {
    return settings_.survives.find(kind) != std::string::npos;
  }

  // Ends the launch, unless the call survives this kind. Then each `place` is noted once.
  template <class... Values>
  void report(const char* kind, uint64_t place, const char* pattern, Values... values) {
    if (!survives(kind)) stop(kind, pattern, values...);
    if (!reported_.emplace(kind, place).second) return;
    survived += std::string(kind) + '\f' + Fault().set(kind, pattern, values...) + '\f';
  }

  // See __launch_bounds__ in cudasim.h. A few bytes of padding may look like no-ops too.
  const char* check_bounds(const Launch& launch) {
#ifdef __x86_64__
    constexpr uint8_t kNoOp = 0x90;
#else
    constexpr uint32_t kNoOp = 0xd503201f;
#endif
    unsigned bound = 0;
    for (auto* code = static_cast<decltype(kNoOp)*>(launch.kernel); *--code == kNoOp;) ++bound;
    if (bound < kLanes || volume(launch.block) <= bound) return nullptr;
    return fault.set("launch", "a launch has %u threads per block, beyond its __launch_bounds__",
                     unsigned(volume(launch.block)));
  }

  void wind_timers() {
    wound_ = steps_;
    for (const auto& [timer, factor] : {std::pair{ITIMER_PROF, 1}, {ITIMER_REAL, 10}}) {
      const auto microseconds = static_cast<long>(settings_.seconds * factor * 1e6);
      const itimerval value{{}, {microseconds / 1000000, microseconds % 1000000}};
      setitimer(timer, &value, nullptr);
    }
  }

  void prepare_shared(const Launch& launch) {
    closure_ = static_cast<const char*>(launch.closure);
    if (!thread_locals_) map_shared(launch);
    dynamic_->bytes = shared_bytes_ = launch.shared_bytes;
    dynamic_->forget();
    in_use_.clear();
    for (Region& region : shared_) {
      region.used = false;
      if (region.space == Space::kShared) poison(region);
    }
  }

  void map_shared(const Launch& launch) {
    const auto is_dynamic = [](const Symbol& symbol) { return symbol.bytes == kMostShared; };
    const std::vector<Symbol>& symbols = module_.thread_locals;
    const auto dynamic = std::find_if(symbols.begin(), symbols.end(), is_dynamic);
    thread_locals_ = static_cast<char*>(launch.dynamic_shared) - dynamic->offset;
    slots_.assign(module_.thread_local_bytes / kSharedSpacing + 1, nullptr);
    shared_.reserve(symbols.size());
    for (const Symbol& symbol : symbols) {
      if (is_dynamic(symbol) && &symbol != &*dynamic) continue;
      if (symbol.name.find("_ZN7oarlock6detail15current_context") == 0) continue;
      char* data = thread_locals_ + symbol.offset;
      const std::initializer_list<const void*> built_in = {
          registers_.thread_index, registers_.block_index, registers_.block_size,
          registers_.grid_size};
      const bool is_guard = symbol.name.find("_ZGV") == 0 || symbol.offset % kSharedSpacing;
      const bool watched = !is_guard && !std::count(built_in.begin(), built_in.end(), data);
      Region& region =
          shared_.emplace_back(is_dynamic(symbol) ? "dynamic memory" : symbol.name, data,
                               symbol.bytes, watched ? Space::kShared : Space::kUnwatched);
      if (is_dynamic(symbol)) dynamic_ = &region;
      for (size_t at = 0; !is_guard && at < symbol.bytes; at += kSharedSpacing) {
        slots_[(symbol.offset + at) / kSharedSpacing] = &region;
      }
    }
  }

  void poison(const Region& region) const {
    std::memset(region.first, settings_.poison, region.bytes);
  }

  bool run_block(uint64_t block) {
    for (const Region* region : in_use_) poison(*region);
    order_.begin_block(static_cast<uint32_t>(block));
    exits_.begin_block(count_);
    suspect_.region = nullptr;
    in_kernel_ = true;
    const bool ended = run(block);
    in_kernel_ = false;
    return ended;
  }

  Region* find_global(const char* address, size_t bytes) {
    for (Region& region : regions_) {
      if (region.holds(address, bytes)) return &region;
    }
    return nullptr;
  }

  [[gnu::always_inline]] Region* find(const char* address, size_t bytes) {
    const size_t offset = address - thread_locals_;
    if (offset >= module_.thread_local_bytes) return find_global(address, bytes);
    Region* region = slots_[offset / kSharedSpacing];
    return region && region->holds(address, bytes) ? region : nullptr;
  }

  Access now(Kind kind, const void* caller) const {
    return {order_.now, order_.block, module_.offset_of(caller), uint16_t(current_), kind};
  }

  // Reads are the most, and get code of their own.
  [[gnu::noinline]] void watch_read(Region& region, const char* address, size_t bytes,
                                    const void* caller) {
    watch(region, address, bytes, Kind::kRead, caller);
  }
  [[gnu::noinline]] void watch_any(Region& region, const char* address, size_t bytes, Kind kind,
                                   const void* caller) {
    watch(region, address, bytes, kind, caller);
  }

  [[gnu::always_inline]] void watch(Region& region, const char* address, size_t bytes, Kind kind,
                                    const void* caller) {
    // Every store has happened by the time that the next one is announced; a load may come between.
    if (kind >= Kind::kWrite) settle();
    if (kind == Kind::kVolatileRead && ++polls_ % kPollsPerYield == 0) yield();
    if (kind == Kind::kVolatileWrite) kind = order_.has_fenced() ? Kind::kExchange : Kind::kWrite;
    if (region.space == Space::kShared && !region.used) claim(region);
    exits_.on_work(current_);

    const Access access = now(kind, caller);
    auto [cell, end] = region.cells(address, bytes);
    if (!cell) stop("too-large", "%s", "the input is too large to watch");
    if (region.space == Space::kShared && kind != Kind::kWrite && unset_shared.empty() &&
        std::max(cell->write.time, cell->atomic.time) < order_.block_start &&
        *address == char(settings_.poison)) {
      note_unset(region, address, bytes, access);
    }
    const bool lasts = region.space == Space::kVariables || region.space == Space::kLasting;
    if (lasts && kind >= Kind::kWrite && !cell->write.time && !cell->atomic.time) {
      undo_.emplace_back(const_cast<char*>(address), std::string(address, bytes));
    }
    for (; cell != end; ++cell) {
      if (region.space == Space::kShared && latest(*cell) < order_.block_start) *cell = {};
      if (const Access* earlier = cell->conflict(kind, order_)) {
        if (kind == Kind::kWrite) {
          suspect_ = {&region, address, std::string(address, bytes), *earlier, access};
        } else {
          race(region, address, bytes, *earlier, access);
        }
      }
      cell->record(access, order_);
    }
    if (kind >= Kind::kAccumulate) order_.signal();
    if (kind >= Kind::kAccumulate || kind == Kind::kVolatileRead) order_.acquire();
  }

  [[gnu::cold, gnu::noinline]] void note_unset(const Region& region, const char* address,
                                               size_t bytes, Access access) {
    unset_shared =
        format("%s reads %s%s before anything is written there", who(access).c_str(),
               region.element(address, bytes).c_str(), Module::place(access.place).c_str());
  }

  static Time latest(const Cell& cell) {
    return std::max({cell.write.time, cell.atomic.time, cell.read.time});
  }

  // Only a use shows that a shared variable is this kernel's.
  [[gnu::noinline]] void claim(Region& region) {
    region.used = true;
    in_use_.push_back(&region);
    if (&region == dynamic_) return;
    region.name = plain_name(region.name);
    shared_bytes_ += region.bytes;
    const size_t fixed = shared_bytes_ - dynamic_->bytes;
    if (fixed <= kMostStaticShared && shared_bytes_ <= kMostShared) return;
    stop("launch",
         "with %s, a block has %zu bytes of shared memory, %zu of them static; a device allows %zu "
         "and %zu",
         region.name.c_str(), shared_bytes_, fixed, kMostShared, kMostStaticShared);
  }

  void settle() {
    if (!suspect_.region) return;
    const Region& region = *std::exchange(suspect_.region, nullptr);
    const size_t bytes = suspect_.before.size();
    if (std::memcmp(suspect_.before.data(), suspect_.address, bytes) == 0) return;
    race(region, suspect_.address, bytes, suspect_.earlier, suspect_.later);
  }

  std::string place(const void* caller) const { return Module::place(module_.offset_of(caller)); }

  std::string who(const Access& access) const {
    return format("thread %s of block %s", Triple(unravel(access.thread, launch_->block)).text,
                  Triple(unravel(access.block, launch_->grid)).text);
  }

  static const char* verb(Kind kind) {
    if (kind >= Kind::kAccumulate) return "atomically updates";
    return kind >= Kind::kWrite ? "writes" : "reads";
  }

  [[gnu::cold, gnu::noinline]] void race(const Region& region, const char* address, size_t bytes,
                                         const Access& earlier, const Access& later) {
    const uint64_t places = uint64_t{earlier.place} << 32 | later.place;
    if (reported_.count({"race", places})) return;
    const char* hint = "no __syncthreads() comes between them";
    if (earlier.block != later.block) {
      hint = "between blocks, only another launch or a __threadfence() and an atomic make an order";
    } else if (earlier.thread / kLanes == later.thread / kLanes) {
      hint = "no __syncthreads() or __syncwarp() comes between them; a warp is not in lockstep";
    }
    report("race", places, "data race on %s: %s %s it%s, and %s %s it%s\nhint: %s",
           region.element(address, bytes).c_str(), who(earlier).c_str(), verb(earlier.kind),
           Module::place(earlier.place).c_str(), who(later).c_str(), verb(later.kind),
           Module::place(later.place).c_str(), hint);
  }

  [[gnu::cold]] std::string describe_stray(const char* address, size_t bytes) const {
    // The probe leaves this much room on each side of a tensor.
    constexpr size_t kNear = 1 << 20;
    if (reinterpret_cast<uintptr_t>(address) < kNear) return "through a null pointer";
    const Region* nearest = nullptr;
    for (const std::vector<Region>* regions : {&regions_, &shared_}) {
      for (const Region& region : *regions) {
        if (region.space == Space::kUnwatched || region.space == Space::kVariables) continue;
        const size_t reach = region.space == Space::kShared ? kSharedSpacing : kNear;
        if (region.gap(address) >= reach) continue;
        if (!nearest || region.gap(address) < nearest->gap(address)) nearest = &region;
      }
    }
    if (!nearest) return "far from all device memory: through a host pointer, or a wild index";
    Region shown(plain_name(nearest->name), nearest->first, 0, nearest->space, nearest->itemsize);
    const size_t size = nearest->itemsize ? nearest->itemsize : bytes;
    const std::string wide = bytes > size ? format("%zu bytes from ", bytes) : "";
    return wide + shown.element(address, bytes) +
           format(", and there is room for %zu (%zu bytes)", nearest->bytes / size, nearest->bytes);
  }

  [[gnu::cold, gnu::noinline]] void read_only(const Region& region, const char* address,
                                              size_t bytes, const void* caller) {
    report("input-changed", module_.offset_of(caller), "%s writes %s%s, which is not mut",
           who(now(Kind::kWrite, caller)).c_str(), region.element(address, bytes).c_str(),
           place(caller).c_str());
  }

  [[gnu::cold, gnu::noinline]] void stray(const char* address, size_t bytes, Kind kind,
                                          const void* caller) {
    // A kernel may copy its arguments, and test the guard of a shared object's constructor.
    if (size_t(address - closure_) < launch_->closure_bytes) return;
    for (const Region& guard : shared_) {
      if (guard.space == Space::kUnwatched && guard.first == address && bytes == 1) return;
    }
    report("out-of-bounds", module_.offset_of(caller), "out of bounds%s: %s %s %s",
           place(caller).c_str(), who(now(kind, caller)).c_str(), verb(kind),
           describe_stray(address, bytes).c_str());
  }

  // The call goes on, since a hook cannot throw, but it launches nothing more.
  [[gnu::noinline]] void host_access(const char* address, size_t bytes, Kind kind) {
    const Region* region = find_global(address, bytes);
    if (fault.kind || !region || region->space > Space::kLasting) return;
    fault.set("host-access",
              "the host function %s %s%s, which is device memory\n"
              "hint: use a kernel or cudaMemcpyAsync, or declare an input `host`",
              verb(kind), region->element(address, bytes).c_str(),
              module_.place_of_caller().c_str());
  }

  Settings settings_;
  Module module_;
  Order order_;
  std::vector<Region> regions_, shared_;
  std::vector<Region*> slots_, in_use_;  // of shared_: by address, and those that a launch has used
  Region* dynamic_;
  char* thread_locals_;
  const char* closure_;
  size_t shared_bytes_;
  uint64_t steps_, wound_;
  unsigned polls_ = 0;
  bool in_kernel_ = false;
  Exits exits_;
  std::vector<std::pair<char*, std::string>> undo_;  // what memory that outlives the call held
  Suspect suspect_;
  std::set<std::pair<std::string_view, uint64_t>> reported_;
};

}  // namespace oarlock::watcher
