// The tuning file: its format, which docs/tuning.md gives, and the one that this process follows.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace oarlock::core {

inline constexpr std::string_view kTuningHeader = "# oarlock tuning 1";
inline constexpr std::string_view kFieldSeparator = " | ";
inline constexpr size_t kKeyFields = 5;  // op, source, device, thread cap, call
inline constexpr size_t kMaxTuningBytes = size_t{64} << 20;

// A choice. Its names are escaped, as in the file.
struct Record {
  std::string variant;  // name@target
  std::vector<std::pair<std::string, int64_t>> knobs;
  int threads = 1;
  std::string gain;  // over the untuned call, such as "2.31x"

  std::string text() const;  // what follows the key on its line
};
using Records = std::map<std::string, Record>;

struct TuningFile {
  Records records;  // of the lines that are whole
  std::vector<std::string> comments;
  std::string problem;   // empty, or why the file as a whole is not to be followed
  bool damaged = false;  // as opposed to unreadable, or of another version
};

TuningFile parse_tuning(std::string_view text);
std::string format_tuning(const TuningFile& file);
// A missing file has no records and no problem.
TuningFile read_tuning(const std::string& path);
// Printable ASCII, with %XX for every other byte and for those that the format gives a meaning.
std::string escape(std::string_view text, bool keep_spaces = false);

// OARLOCK_TUNING, or tuning.txt in the cache. Empty if tuning is off.
std::string tuning_path();

// What calls follow. It never changes; a refresh makes another.
struct Tuning {
  std::string path;
  std::string problem;
  Records records;
};
std::shared_ptr<const Tuning> current_tuning();

// Grows whenever current_tuning() changes, and is never 0.
extern std::atomic<uint64_t> tuning_generation;

// Reads the file again if it or its path has changed. Gives a warning, once for each state of a
// file that cannot be followed, and otherwise nothing.
std::string refresh_tuning();

// Follows this file in place of tuning_path()'s: none if it is empty, and that again for nullopt.
void choose_tuning_file(std::optional<std::string> path);

// Follows records that could not be saved, until the path changes or the file gets their keys.
void remember_tuning(const Records& records);

}  // namespace oarlock::core
