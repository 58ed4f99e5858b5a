// The list of dtypes. Every table of them, in C++ and in Python, is made from it.
//
// OARLOCK_DTYPES(X) expands to X(...) for each dtype, with these columns:
//
//   id          its enumerator
//   name        as a schema writes it
//   type        as a kernel writes it
//   kind        'f' for a float, 'i' or 'u' for a signed or unsigned integer, 'b' for bool
//   code, bits  its oarlock_dtype, where FLOAT stands for OARLOCK_CODE_FLOAT
//   fraction    the bits of a float's fraction, so that its epsilon is 2^-fraction
//   numpy       its name in numpy or ml_dtypes, which the frameworks use too
//   stored      its name in a safetensors file
//   onnx        its number in ONNX's TensorProto.DataType
//   xla         in XLA_FFI_DataType
//   paddle      in Paddle's VarType.Type
//
// A number is -1 where that project lacks the dtype. New rows go at the end, because the adapters
// pass a dtype as the number of its row. Take the columns that you need, and `...` for the others.
#pragma once

// clang-format off
#define OARLOCK_DTYPES(X)                                                         \
  X(kF16,  "f16",  ol::f16,  'f', FLOAT,  16, 10, "float16",  "F16",  10, 10,  4) \
  X(kBF16, "bf16", ol::bf16, 'f', BFLOAT, 16,  7, "bfloat16", "BF16", 16, 16, 22) \
  X(kF32,  "f32",  float,    'f', FLOAT,  32, 23, "float32",  "F32",   1, 11,  5) \
  X(kF64,  "f64",  double,   'f', FLOAT,  64, 52, "float64",  "F64",  11, 12,  6) \
  X(kI8,   "i8",   int8_t,   'i', INT,     8,  0, "int8",     "I8",    3,  2, 21) \
  X(kU8,   "u8",   uint8_t,  'u', UINT,    8,  0, "uint8",    "U8",    2,  6, 20) \
  X(kI16,  "i16",  int16_t,  'i', INT,    16,  0, "int16",    "I16",   5,  3,  1) \
  X(kI32,  "i32",  int32_t,  'i', INT,    32,  0, "int32",    "I32",   6,  4,  2) \
  X(kI64,  "i64",  int64_t,  'i', INT,    64,  0, "int64",    "I64",   7,  5,  3) \
  X(kBool, "bool", bool,     'b', BOOL,    8,  0, "bool",     "BOOL",  9,  1,  0)
// clang-format on
