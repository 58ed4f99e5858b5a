/* Runs a .oarlock model from C. `oarlock export` builds the library; docs/c-api.md is the manual.
 *
 * - Every function is thread-safe, and none aborts or throws. One that can fail returns a status,
 *   and leaves a message for oarlock_last_error().
 * - Handles are independent of each other, and may be freed in any order.
 * - Every struct starts with its size, and only ever grows at its end. Zero the ones that you fill,
 *   and set `struct_size` to their sizeof: zero is the default of every other field.
 */
#ifndef OARLOCK_C_API_H_
#define OARLOCK_C_API_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define OARLOCK_API_VERSION 1
#define OARLOCK_MAX_RANK 32

/* Later versions may add errors. */
typedef int32_t oarlock_status;
enum {
  OARLOCK_OK = 0,
  OARLOCK_ERROR_ARGUMENT = 1, /* a null pointer, or a wrong count, name, type, shape or setting */
  OARLOCK_ERROR_FILE = 2,     /* a file cannot be read, or is no tuning file */
  OARLOCK_ERROR_MODEL = 3,    /* a model is damaged or invalid, or cannot replace another */
  OARLOCK_ERROR_LIBRARY = 4,  /* an op is missing, or its library cannot be loaded */
  OARLOCK_ERROR_KERNEL = 5,   /* an op failed on this data */
  OARLOCK_ERROR_MEMORY = 6,
  OARLOCK_ERROR_TIMEOUT = 7,
  OARLOCK_ERROR_CAPACITY = 8, /* an output does not fit the caller's buffer */
  OARLOCK_ERROR_INTERNAL = 9
};

/* The high byte is DLPack's type code, and the low one the number of bits. */
typedef int32_t oarlock_type;
enum {
  OARLOCK_ANY_TYPE = 0,
  OARLOCK_INT8 = 0x0008,
  OARLOCK_INT16 = 0x0010,
  OARLOCK_INT32 = 0x0020,
  OARLOCK_INT64 = 0x0040,
  OARLOCK_UINT8 = 0x0108,
  OARLOCK_UINT16 = 0x0110,
  OARLOCK_UINT32 = 0x0120,
  OARLOCK_UINT64 = 0x0140,
  OARLOCK_FLOAT16 = 0x0210,
  OARLOCK_FLOAT32 = 0x0220,
  OARLOCK_FLOAT64 = 0x0240,
  OARLOCK_BFLOAT16 = 0x0410,
  OARLOCK_COMPLEX64 = 0x0540,
  OARLOCK_COMPLEX128 = 0x0580,
  OARLOCK_BOOL = 0x0608,
  OARLOCK_FLOAT8_E4M3FN = 0x0a08,
  OARLOCK_FLOAT8_E5M2 = 0x0c08
};

typedef struct oarlock_predictor oarlock_predictor;
typedef struct oarlock_result oarlock_result;

/* What a model declares about an input or an output. */
typedef struct oarlock_spec {
  uint32_t struct_size;
  oarlock_type type; /* may be OARLOCK_ANY_TYPE */
  int32_t rank;      /* -1 for any */
  const char* name;
  const int64_t* shape;         /* -1 for a dynamic dim */
  const char* const* dim_names; /* for each dim; empty unless it is dynamic and has a name */
} oarlock_spec;

/* Dense, row-major data, which is only read. */
typedef struct oarlock_array {
  uint32_t struct_size;
  oarlock_type type;
  int32_t rank;
  const char* name; /* an input without one is the model's input at its position */
  const int64_t* shape;
  const void* data;
  size_t bytes; /* at `data`; an input may have more than its shape needs */
} oarlock_array;

/* The caller's memory for one output. A run sets the fields after `capacity`. */
typedef struct oarlock_buffer {
  uint32_t struct_size;
  void* data;
  size_t capacity; /* in bytes */
  size_t bytes;
  oarlock_type type;
  int32_t rank;
  int64_t shape[OARLOCK_MAX_RANK];
} oarlock_buffer;

/* One node of one run. */
typedef struct oarlock_event {
  uint32_t struct_size;
  int32_t index; /* of the node in the model */
  const char* node;
  const char* op;
  const char* variant;  /* such as "packed@avx2" */
  double start_seconds; /* since the run began */
  double seconds;
} oarlock_event;

typedef struct oarlock_options {
  uint32_t struct_size;
  int32_t threads; /* the most of the pool's that one run uses; 0 for all */
  /* Nonzero lets oarlock_predictor_open_memory read the weights where they are. They must then stay
   * there, unchanged, for as long as a predictor has this model or is running it. */
  int32_t borrow_memory;
  /* Nonzero lets oarlock_predictor_open map the file, which is faster and shares its memory between
   * processes. Replace it only by renaming then: writing into it changes or crashes the model. */
  int32_t mmap;
} oarlock_options;

typedef struct oarlock_run_options {
  uint32_t struct_size;
  double timeout_seconds; /* no node starts after so long; 0 for no limit */
  /* If set, it is called for each node, on the caller's thread, once the last node has run. The
   * event lives until it returns. */
  void (*profile)(void* profile_state, const oarlock_event* event);
  void* profile_state;
} oarlock_run_options;

/* ---- The process ---- */

/* Why this thread's last failed call failed. Never null; the thread's next failure overwrites it.
 */
const char* oarlock_last_error(void);
/* Oarlock's version, such as "1.2.3". */
const char* oarlock_version(void);
/* numpy's name for the type, "any" for OARLOCK_ANY_TYPE, and "unknown" for what is no type. */
const char* oarlock_type_name(oarlock_type type);

/* The best target that this CPU runs and OARLOCK_MAX_ISA allows, such as "avx2". */
oarlock_status oarlock_cpu_target(const char** target);

/* The size of the one pool that all predictors share, counting the calling thread. */
oarlock_status oarlock_set_num_threads(int32_t threads);
oarlock_status oarlock_get_num_threads(int32_t* threads);

/* Loads a built op library, for the predictors that are opened afterwards: a folder that
 * `oarlock build --out` wrote, or one shared object. A null `name` keeps the library's own. */
oarlock_status oarlock_load_ops(const char* path, const char* name);

/* Makes all later runs follow this tuning file, in place of any other; or none, if it is null. */
oarlock_status oarlock_load_tuning(const char* path);

/* ---- Predictors ---- */

/* `options` may be null. On failure, `*predictor` is null. Both copy the model, unless the options
 * say otherwise. */
oarlock_status oarlock_predictor_open(const char* path, const oarlock_options* options,
                                      oarlock_predictor** predictor);
oarlock_status oarlock_predictor_open_memory(const void* data, size_t bytes,
                                             const oarlock_options* options,
                                             oarlock_predictor** predictor);

/* Null is ignored. No other thread may be using the handle. */
void oarlock_predictor_free(oarlock_predictor* predictor);

/* A spec lives as long as the handle, whatever is swapped into it. */
oarlock_status oarlock_predictor_input_count(const oarlock_predictor* predictor, size_t* count);
oarlock_status oarlock_predictor_output_count(const oarlock_predictor* predictor, size_t* count);
oarlock_status oarlock_predictor_input(const oarlock_predictor* predictor, size_t index,
                                       const oarlock_spec** spec);
oarlock_status oarlock_predictor_output(const oarlock_predictor* predictor, size_t index,
                                        const oarlock_spec** spec);

/* Runs the model on the caller's inputs, and gives outputs of whatever shapes they have. `options`
 * may be null. On failure, `*result` is null. */
oarlock_status oarlock_predictor_run(const oarlock_predictor* predictor,
                                     const oarlock_array* inputs, size_t input_count,
                                     const oarlock_run_options* options, oarlock_result** result);

/* The same, into a buffer for each of the model's outputs. No data is written unless it succeeds.
 * After OARLOCK_ERROR_CAPACITY, each buffer has the type, shape and bytes of its output. */
oarlock_status oarlock_predictor_run_into(const oarlock_predictor* predictor,
                                          const oarlock_array* inputs, size_t input_count,
                                          const oarlock_run_options* options,
                                          oarlock_buffer* outputs, size_t output_count);

/* Gives `predictor` the model and thread cap of `next`, which stays valid and has to be freed too.
 * Runs that have begun end on the old model. The new one must have the same inputs and outputs, by
 * name and in order, and take all that the old one took. */
oarlock_status oarlock_predictor_swap(oarlock_predictor* predictor, const oarlock_predictor* next);

/* ---- Results ---- */

/* An output lives as long as its result, and its data is aligned to 64 bytes. */
oarlock_status oarlock_result_count(const oarlock_result* result, size_t* count);
oarlock_status oarlock_result_output(const oarlock_result* result, size_t index,
                                     const oarlock_array** output);

/* Null is ignored. */
void oarlock_result_free(oarlock_result* result);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* OARLOCK_C_API_H_ */
