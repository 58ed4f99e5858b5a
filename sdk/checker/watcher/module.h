// What the file of a loaded op library says: where its data lies, and what its shared variables
// are.
#pragma once

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace oarlock::watcher {

template <class... Values>
std::string format(const char* pattern, Values... values) {
  char text[512];
  std::snprintf(text, sizeof text, pattern, values...);
  return text;
}

struct Symbol {
  std::string name;
  size_t offset, bytes;
};

class Module {
 public:
  struct Segment {
    char* first;
    size_t bytes;
    bool writable;
  };

  char* base = nullptr;
  std::vector<Segment> segments;
  std::vector<Symbol> thread_locals;
  size_t thread_local_bytes = 0;

  // Reads the library that holds an address. Its symbol table is not among what is loaded.
  void read(const void* address) {
    Dl_info info;
    if (!dladdr(address, &info) || info.dli_fbase == base) return;
    *this = {};
    base = static_cast<char*>(info.dli_fbase);
    const int file = open(info.dli_fname, O_RDONLY | O_CLOEXEC);
    const off_t bytes = lseek(file, 0, SEEK_END);
    void* image = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (image == MAP_FAILED) return;
    parse(static_cast<const char*>(image));
    munmap(image, bytes);
  }

  uint32_t offset_of(const void* return_address) const {
    return static_cast<uint32_t>(static_cast<const char*>(return_address) - base - 1);
  }

  // The checker turns these into the first file and line that are the user's own.
  static std::string place(uint32_t offset) { return format("{at 0x%x}", offset); }
  std::string place_of_caller() const {
    void* frames[16];
    std::string text = "{at";
    for (int i = 0, count = backtrace(frames, 16); i < count; ++i) {
      Dl_info info;
      if (!dladdr(frames[i], &info) || info.dli_fbase != base) continue;
      text += format(" 0x%x", offset_of(frames[i]));
    }
    return text + "}";
  }

 private:
  void parse(const char* image) {
    const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
    const auto* parts = reinterpret_cast<const Elf64_Phdr*>(image + header.e_phoff);
    for (const Elf64_Phdr* part = parts; part != parts + header.e_phnum; ++part) {
      if (part->p_type == PT_TLS) thread_local_bytes = part->p_memsz;
      if (part->p_type != PT_LOAD) continue;
      segments.push_back({base + part->p_vaddr, part->p_memsz, (part->p_flags & PF_W) != 0});
    }
    const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
    for (const Elf64_Shdr* table = sections; table != sections + header.e_shnum; ++table) {
      if (table->sh_type != SHT_SYMTAB) continue;
      const char* names = image + sections[table->sh_link].sh_offset;
      const auto* symbol = reinterpret_cast<const Elf64_Sym*>(image + table->sh_offset);
      for (size_t left = table->sh_size / sizeof *symbol; left; --left, ++symbol) {
        if (ELF64_ST_TYPE(symbol->st_info) != STT_TLS || !symbol->st_size) continue;
        thread_locals.push_back({names + symbol->st_name, symbol->st_value, symbol->st_size});
      }
    }
  }
};

// `tile`, for the symbol of `kernel<float>(float*)::tile`.
inline std::string plain_name(const std::string& symbol) {
  if (symbol.compare(0, 2, "_Z")) return symbol;
  char* demangled = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  const std::string name = demangled ? demangled : symbol;
  std::free(demangled);
  return name.substr(name.rfind(':') + 1);
}

}  // namespace oarlock::watcher
