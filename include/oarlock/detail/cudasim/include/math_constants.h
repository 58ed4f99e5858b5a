// The simulator's stand-in for CUDA's header of this name.
#pragma once

#include <float.h>
#include <math.h>

#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define CUDART_PI M_PI
#define CUDART_PIO2 M_PI_2
#define CUDART_L2E M_LOG2E
#define CUDART_LN2 M_LN2
#define CUDART_SQRT_TWO M_SQRT2
#define CUDART_SQRT_HALF M_SQRT1_2
#define CUDART_SQRT_2OPI (M_2_SQRTPI * M_SQRT1_2)

#define CUDART_INF_F float(CUDART_INF)
#define CUDART_NAN_F float(CUDART_NAN)
#define CUDART_PI_F float(CUDART_PI)
#define CUDART_PIO2_F float(CUDART_PIO2)
#define CUDART_L2E_F float(CUDART_L2E)
#define CUDART_LN2_F float(CUDART_LN2)
#define CUDART_SQRT_TWO_F float(CUDART_SQRT_TWO)
#define CUDART_SQRT_HALF_F float(CUDART_SQRT_HALF)
#define CUDART_SQRT_2_OVER_PI_F float(CUDART_SQRT_2OPI)
#define CUDART_ZERO_F 0.0f
#define CUDART_ONE_F 1.0f
#define CUDART_MAX_NORMAL_F FLT_MAX
