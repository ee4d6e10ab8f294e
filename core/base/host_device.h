#pragma once

// Marks code that the CPU and the CUDA back end share.
#ifdef __CUDACC__
#define GRADSHARD_HOST_DEVICE __host__ __device__
#else
#define GRADSHARD_HOST_DEVICE
#endif
