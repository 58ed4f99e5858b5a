// What a source is being compiled for. Include <oarlock/op.h>, not this file.
#pragma once

// The name goes into an ELF note, for a loader to read before it opens a file.
#if defined(__CUDACC__)
#define OARLOCK_TARGET "cuda"
#elif defined(OARLOCK_CUDASIM)
#define OARLOCK_TARGET "cudasim"
#elif defined(__AVX512VNNI__)
#define OARLOCK_TARGET "avx512vnni"
#elif defined(__AVX512F__)
#define OARLOCK_TARGET "avx512"
#elif defined(__AVX__)
#define OARLOCK_TARGET "avx2"
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define OARLOCK_TARGET "neondot"
#else
#define OARLOCK_TARGET "baseline"
#endif

#if defined(__CUDACC__) || defined(OARLOCK_CUDASIM)
#define OARLOCK_CUDA_SOURCE
#define OARLOCK_RECORD_DEVICE OARLOCK_DEVICE_CUDA
#else
#define OARLOCK_RECORD_DEVICE OARLOCK_DEVICE_CPU
#endif

// nvcc's pass over the device code. The simulator defines __CUDA_ARCH__ too.
#if defined(__CUDACC__) && defined(__CUDA_ARCH__)
#define OARLOCK_DEVICE_PASS
#endif

// Marks what a CUDA kernel may call too.
#ifdef __CUDACC__
#define OARLOCK_ANYWHERE __host__ __device__
#else
#define OARLOCK_ANYWHERE
#endif
