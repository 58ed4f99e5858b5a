/* `widths MODEL` prints the target, the vector widths that its code has, and a built-in's result.
 */
#include <oarlock/c_api.h>
#include <stdio.h>

int main(int argc, char** argv) {
  /* Padded, since qemu reads the masked-off lanes of a partial load too. */
  static const float zeros[64];
  const int64_t shape[] = {1, 4};
  const oarlock_array inputs[] = {
      {sizeof(oarlock_array), OARLOCK_FLOAT32, 2, NULL, shape, zeros, sizeof zeros},
      {sizeof(oarlock_array), OARLOCK_FLOAT32, 1, NULL, shape + 1, zeros, sizeof zeros}};
  float y[4];
  int64_t width[2];
  oarlock_buffer outputs[] = {{sizeof(oarlock_buffer), y, sizeof y},
                              {sizeof(oarlock_buffer)},
                              {sizeof(oarlock_buffer), width, sizeof width}};
  const char* target;
  oarlock_predictor* predictor;
  if (oarlock_cpu_target(&target) || oarlock_predictor_open(argv[argc - 1], NULL, &predictor) ||
      oarlock_predictor_run_into(predictor, inputs, 2, NULL, outputs, 3)) {
    return puts(oarlock_last_error()), 1;
  }
  printf("%s %d %d %.3f\n", target, (int)width[0], (int)width[1], y[0]);
}
