// Reads words of a, of b and of the sums, and writes the three kinds of widening_dot of them.
#include <oarlock/vec.h>

#include <cstdio>

constexpr int kWords = 4096;
using Words = ol::Vec<int32_t>;

template <class A, class B>
void write_dots(const int32_t (&input)[3][kWords]) {
  static int32_t output[kWords];
  for (int i = 0; i < kWords; i += Words::size) {
    const Words a = Words::load(input[0] + i), b = Words::load(input[1] + i);
    widening_dot(ol::bit_cast<A>(a), ol::bit_cast<B>(b), Words::load(input[2] + i))
        .store(output + i);
  }
  std::fwrite(output, sizeof output, 1, stdout);
}

int main() {
  static int32_t input[3][kWords];
  if (std::fread(input, sizeof input, 1, stdin) != 1) return 1;
  write_dots<uint8_t, int8_t>(input);
  write_dots<int8_t, int8_t>(input);
  write_dots<int16_t, int16_t>(input);
}
