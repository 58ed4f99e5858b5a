// The list of dtypes. Every table of them, in C++ and in Python, is made from it.
//
// OARLOCK_DTYPES(X) expands to X(...) for each dtype, with these columns:
//
//   id          its enumerator
//   name        as a schema writes it
//   type        as a kernel writes it, but a plain pair stands for std::complex
//   kind        'f' float, 'c' complex, 'i' signed integer, 'u' unsigned integer, 'b' bool
//   code, bits  its oarlock_dtype, where FLOAT stands for OARLOCK_CODE_FLOAT
//   fraction    the bits of the fraction of a float or of a complex part: epsilon is 2^-fraction
//   numpy       its name in numpy or ml_dtypes, which the frameworks use too
//   stored      its name in a safetensors file
//   onnx        its number in ONNX's TensorProto.DataType
//   xla         in XLA_FFI_DataType
//   paddle      in Paddle's VarType.Type
//
// A number is -1, and a name is empty, where that project lacks the dtype. New rows go at the end,
// because the adapters pass a dtype as the number of its row. Take the columns that you need, and
// `...` for the others.
#pragma once

namespace oarlock::detail {

// The layout of std::complex, for code that would rather not wait for <complex> to compile.
template <class Real>
struct Complex {
  Real real, imag;
};
using c64 = Complex<float>;
using c128 = Complex<double>;

}  // namespace oarlock::detail

// clang-format off
#define OARLOCK_DTYPES(X)                                                                               \
  X(kF16,    "f16",    ol::f16,          'f', FLOAT,    16, 10, "float16",       "F16",     10, 10,  4) \
  X(kBF16,   "bf16",   ol::bf16,         'f', BFLOAT,   16,  7, "bfloat16",      "BF16",    16, 16, 22) \
  X(kF32,    "f32",    float,            'f', FLOAT,    32, 23, "float32",       "F32",      1, 11,  5) \
  X(kF64,    "f64",    double,           'f', FLOAT,    64, 52, "float64",       "F64",     11, 12,  6) \
  X(kI8,     "i8",     int8_t,           'i', INT,       8,  0, "int8",          "I8",       3,  2, 21) \
  X(kU8,     "u8",     uint8_t,          'u', UINT,      8,  0, "uint8",         "U8",       2,  6, 20) \
  X(kI16,    "i16",    int16_t,          'i', INT,      16,  0, "int16",         "I16",      5,  3,  1) \
  X(kI32,    "i32",    int32_t,          'i', INT,      32,  0, "int32",         "I32",      6,  4,  2) \
  X(kI64,    "i64",    int64_t,          'i', INT,      64,  0, "int64",         "I64",      7,  5,  3) \
  X(kBool,   "bool",   bool,             'b', BOOL,      8,  0, "bool",          "BOOL",     9,  1,  0) \
  X(kU16,    "u16",    uint16_t,         'u', UINT,     16,  0, "uint16",        "U16",      4,  7, 36) \
  X(kU32,    "u32",    uint32_t,         'u', UINT,     32,  0, "uint32",        "U32",     12,  8, 37) \
  X(kU64,    "u64",    uint64_t,         'u', UINT,     64,  0, "uint64",        "U64",     13,  9, 38) \
  X(kF8E4M3, "f8e4m3", ol::f8e4m3,       'f', E4M3FN,    8,  3, "float8_e4m3fn", "F8_E4M3", 17, 20, 32) \
  X(kF8E5M2, "f8e5m2", ol::f8e5m2,       'f', E5M2,      8,  2, "float8_e5m2",   "F8_E5M2", 19, 19, 33) \
  X(kC64,    "c64",    ol::detail::c64,  'c', COMPLEX,  64, 23, "complex64",     "C64",     14, 15, 23) \
  X(kC128,   "c128",   ol::detail::c128, 'c', COMPLEX, 128, 52, "complex128",    "",        15, 18, 24)
// clang-format on
