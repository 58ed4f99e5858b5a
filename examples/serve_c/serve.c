/* Serves a model from several threads, and swaps it for another while they run.
 *
 *   oarlock export model.onnx --out sdk
 *   cc serve.c $(PKG_CONFIG_PATH=sdk/lib/pkgconfig pkg-config --cflags --libs oarlock) -pthread
 *   LD_LIBRARY_PATH=sdk/lib ./a.out sdk/model.oarlock [NEXT.oarlock]
 */
#include <oarlock/c_api.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { kThreads = 4, kSwaps = 5, kRequestsPerModel = 20 };

typedef struct {
  oarlock_predictor* predictor;
  oarlock_array* inputs;
  size_t input_count;
  atomic_int served;
  atomic_int stopping;
} Server;

static void check(oarlock_status status) {
  if (status == OARLOCK_OK) return;
  fprintf(stderr, "serve: %s\n", oarlock_last_error());
  exit(EXIT_FAILURE);
}

static void* zeroed(size_t count, size_t size) {
  void* memory = calloc(count + 1, size);
  if (memory) return memory;
  perror("serve");
  exit(EXIT_FAILURE);
}

/* A stand-in for a real request: zeros, with 1 for each dynamic dim. */
static void make_request(Server* server) {
  check(oarlock_predictor_input_count(server->predictor, &server->input_count));
  server->inputs = zeroed(server->input_count, sizeof(oarlock_array));
  for (size_t i = 0; i < server->input_count; ++i) {
    const oarlock_spec* spec;
    check(oarlock_predictor_input(server->predictor, i, &spec));
    int64_t* shape = zeroed(OARLOCK_MAX_RANK, sizeof(int64_t));
    size_t bytes = (spec->type & 0xFF) / 8;
    for (int dim = 0; dim < spec->rank; ++dim) {
      shape[dim] = spec->shape[dim] < 0 ? 1 : spec->shape[dim];
      bytes *= (size_t)shape[dim];
    }
    server->inputs[i] = (oarlock_array){.struct_size = sizeof(oarlock_array),
                                        .type = spec->type,
                                        .rank = spec->rank,
                                        .shape = shape,
                                        .data = zeroed(bytes, 1),
                                        .bytes = bytes};
  }
}

static oarlock_result* answer(const Server* server, const oarlock_predictor* predictor) {
  const oarlock_run_options options = {.struct_size = sizeof options, .timeout_seconds = 60};
  oarlock_result* result;
  check(oarlock_predictor_run(predictor, server->inputs, server->input_count, &options, &result));
  return result;
}

/* All threads share the one predictor, and need no lock. */
static void* work(void* state) {
  Server* server = state;
  while (!server->stopping) {
    oarlock_result_free(answer(server, server->predictor));
    ++server->served;
  }
  return NULL;
}

/* Each request runs on its own thread alone, since there are as many requests as cores. */
static oarlock_predictor* open_model(const char* path) {
  const oarlock_options options = {.struct_size = sizeof options, .threads = 1};
  oarlock_predictor* predictor;
  check(oarlock_predictor_open(path, &options, &predictor));
  return predictor;
}

static void swap_model(Server* server, const char* path) {
  oarlock_predictor* next = open_model(path);
  oarlock_result_free(answer(server, next)); /* plans and packs before a request has to */
  check(oarlock_predictor_swap(server->predictor, next));
  oarlock_predictor_free(next);
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    fprintf(stderr, "usage: serve MODEL [NEXT_MODEL]\n");
    return EXIT_FAILURE;
  }
  Server server = {.predictor = open_model(argv[1])};
  make_request(&server);

  pthread_t threads[kThreads];
  for (int i = 0; i < kThreads; ++i) {
    if (pthread_create(&threads[i], NULL, work, &server)) return EXIT_FAILURE;
  }
  for (int swaps = 1; swaps <= kSwaps; ++swaps) {
    while (server.served < swaps * kRequestsPerModel) sched_yield();
    swap_model(&server, argv[swaps % 2 ? argc - 1 : 1]);
  }
  server.stopping = 1;
  for (int i = 0; i < kThreads; ++i) pthread_join(threads[i], NULL);
  printf("served %d requests on %d threads, with %d swaps\n", server.served, kThreads, kSwaps);

  oarlock_result* result = answer(&server, server.predictor);
  oarlock_predictor_free(server.predictor); /* the result outlives it */
  const oarlock_array* output;
  check(oarlock_result_output(result, 0, &output));
  printf("%s has %zu bytes of %s\n", output->name, output->bytes, oarlock_type_name(output->type));
  oarlock_result_free(result);

  for (size_t i = 0; i < server.input_count; ++i) {
    free((void*)server.inputs[i].shape);
    free((void*)server.inputs[i].data);
  }
  free(server.inputs);
  return EXIT_SUCCESS;
}
