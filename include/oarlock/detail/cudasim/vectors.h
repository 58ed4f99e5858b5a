// CUDA's vector types, with the alignments of the programming guide.
#pragma once

#define OARLOCK_SIM_VECTORS(name, T)                                            \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

OARLOCK_SIM_VECTORS(char, signed char)
OARLOCK_SIM_VECTORS(uchar, unsigned char)
OARLOCK_SIM_VECTORS(short, short)
OARLOCK_SIM_VECTORS(ushort, unsigned short)
OARLOCK_SIM_VECTORS(int, int)
OARLOCK_SIM_VECTORS(uint, unsigned)
OARLOCK_SIM_VECTORS(long, long)
OARLOCK_SIM_VECTORS(ulong, unsigned long)
OARLOCK_SIM_VECTORS(longlong, long long)
OARLOCK_SIM_VECTORS(ulonglong, unsigned long long)
OARLOCK_SIM_VECTORS(float, float)
OARLOCK_SIM_VECTORS(double, double)
#undef OARLOCK_SIM_VECTORS

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
  unsigned x, y, z;
};
