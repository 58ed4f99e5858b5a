/* The C ABI between a host and an op library. Op authors use <oarlock/op.h>, which is built on it.
 *
 * A library links to nothing of the host's. It exports one function, which returns constant
 * records; everything that a kernel needs at run time comes through its context.
 *
 * Every struct but the dtype starts with its size and only ever grows at its end, and collections
 * of structs are arrays of pointers. A host therefore loads libraries that were built against older
 * copies of this file. The version changes when a library needs more than an older host offers.
 */
#ifndef OARLOCK_ABI_H_
#define OARLOCK_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* 2 adds a tensor's strides, and the dtypes after bool in <oarlock/dtypes.h>. */
#define OARLOCK_ABI_VERSION 2
#define OARLOCK_MAX_RANK 32
#define OARLOCK_SCRATCH_ALIGNMENT 64

/* DLPack's DLDataTypeCode. */
enum {
  OARLOCK_CODE_INT = 0,
  OARLOCK_CODE_UINT = 1,
  OARLOCK_CODE_FLOAT = 2,
  OARLOCK_CODE_BFLOAT = 4,
  OARLOCK_CODE_COMPLEX = 5,
  OARLOCK_CODE_BOOL = 6,
  OARLOCK_CODE_E4M3FN = 10,
  OARLOCK_CODE_E5M2 = 12
};

/* DLPack's DLDeviceType. */
enum { OARLOCK_DEVICE_CPU = 1, OARLOCK_DEVICE_CUDA = 2 };

/* DLPack's DLDataType. In a parameter's description, zero bits mean any dtype. */
typedef struct oarlock_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} oarlock_dtype;

/* Aligned to its element. It is dense and row-major, unless its parameter is declared `strided`. */
typedef struct oarlock_tensor {
  uint32_t struct_size;
  oarlock_dtype dtype;
  void* data; /* null where only the shape is known */
  const int64_t* shape;
  int64_t count;  /* the product of the shape */
  int64_t length; /* -1, until a kernel sets the first dim of a bounded output */
  int32_t rank;
  const int64_t* strides; /* in elements, and never negative; null for a dense tensor */
} oarlock_tensor;

typedef struct oarlock_list {
  uint32_t struct_size;
  const void* items;
  int64_t count;
} oarlock_list;

/* Where a shape function reports an output. A list's is called once for each of its tensors. */
typedef struct oarlock_shape_sink {
  uint32_t struct_size;
  void (*add)(struct oarlock_shape_sink* self, const int64_t* dims, int32_t rank);
} oarlock_shape_sink;

/* The kinds of parameter, and what the argument of each points to. An absent one is null. */
enum {
  OARLOCK_PARAM_UNKNOWN = 0,   /* a type that cannot be passed; the host refuses the library */
  OARLOCK_PARAM_IN = 1,        /* oarlock_tensor */
  OARLOCK_PARAM_OUT = 2,       /* oarlock_tensor */
  OARLOCK_PARAM_INOUT = 3,     /* oarlock_tensor */
  OARLOCK_PARAM_SHAPE = 4,     /* oarlock_tensor, whose data must not be read */
  OARLOCK_PARAM_OUT_SHAPE = 5, /* oarlock_shape_sink */
  OARLOCK_PARAM_INT = 6,       /* int64_t */
  OARLOCK_PARAM_FLOAT = 7,     /* double */
  OARLOCK_PARAM_BOOL = 8,      /* int64_t, 0 or 1 */
  OARLOCK_PARAM_STR = 9,       /* oarlock_list of UTF-8 bytes, with a zero after them */
  OARLOCK_PARAM_DTYPE = 10     /* oarlock_dtype */
};

enum {
  OARLOCK_PARAM_IS_LIST = 1,    /* an oarlock_list: of numbers, or of pointers to tensors */
  OARLOCK_PARAM_IS_OPTIONAL = 2 /* an attribute that may be null; a tensor always may */
};

typedef struct oarlock_param {
  uint32_t struct_size;
  uint16_t kind;
  uint16_t flags;
  oarlock_dtype dtype;
} oarlock_param;

typedef struct oarlock_context oarlock_context;

/* Runs the items begin..end. The context is the one to use on the thread that runs it. */
typedef void (*oarlock_chunk)(const oarlock_context* context, void* closure, int64_t begin,
                              int64_t end);

/* What a host does for a kernel. None of these unwinds; one that fails has failed the call. */
typedef struct oarlock_host {
  uint32_t struct_size;
  /* Fails the call. The first message is kept, as a copy. */
  void (*fail)(const oarlock_context* context, const char* message);
  /* Returns once every chunk has ended: 0, or 1 if the call has failed. */
  int32_t (*parallel_for)(const oarlock_context* context, int64_t n, int64_t grain,
                          oarlock_chunk chunk, void* closure);
  /* Temporary memory on the host or on the call's device. Null is a failure. */
  void* (*allocate)(const oarlock_context* context, int32_t device_type, int64_t bytes);
  void (*release)(const oarlock_context* context, int32_t device_type, void* data);
  /* The memory that a prepare function fills, once a call. The host owns it. */
  void* (*allocate_prepared)(const oarlock_context* context, int64_t bytes);
} oarlock_host;

struct oarlock_context {
  uint32_t struct_size;
  int32_t threads; /* the most that parallel_for uses */
  const oarlock_host* host;
  int32_t device_type;
  int32_t device_id;
  void* stream;
  const char* const* knob_names;
  const int64_t* knob_values;
  int64_t knob_count;
  const void* prepared; /* null without a prepare function */
  int64_t prepared_bytes;
};

typedef void (*oarlock_invoke)(const oarlock_context* context, void* const* arguments);

typedef struct oarlock_function {
  uint32_t struct_size;
  uint32_t param_count;
  const oarlock_param* const* params;
  oarlock_invoke invoke;
} oarlock_function;

/* The kinds of record, and what the text of each holds. */
enum {
  OARLOCK_RECORD_OP = 1,      /* the schema */
  OARLOCK_RECORD_GRAD = 2,    /* what the gradient picks and yields */
  OARLOCK_RECORD_VARIANT = 3, /* the condition, or null */
  OARLOCK_RECORD_KNOB = 4,    /* the knob's name; a null variant stands for all of them */
  OARLOCK_RECORD_PREPARE = 5, /* what it picks */
  OARLOCK_RECORD_SHAPE = 6    /* null */
};

typedef struct oarlock_record {
  uint32_t struct_size;
  int32_t kind;
  int32_t device_type;
  int32_t order; /* rises through a translation unit: compilers emit records in any order */
  const char* unit;
  const char* file;
  int64_t line;
  const char* op;
  const char* variant;
  const char* text;
  const oarlock_function* const* functions;
  int64_t function_count;
  const int64_t* values;
  int64_t value_count;
} oarlock_record;

typedef struct oarlock_library {
  uint32_t struct_size;
  uint32_t abi_version;
  const oarlock_record* const* records_begin;
  const oarlock_record* const* records_end;
} oarlock_library;

/* The one symbol that a library exports. */
const oarlock_library* oarlock_library_entry(void);

#ifdef __cplusplus
}
#endif

#endif /* OARLOCK_ABI_H_ */
