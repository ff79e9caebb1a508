// The linker sends a standalone file's calls of the CUDA runtime here, where they are recorded.
#include <cuda_runtime_api.h>
#include <string.h>

extern "C" {

struct {
  int processors, registers, args_bytes, failure;  // The test sets these.
  int launches, grid[3], block, shared_bytes, allowed_bytes;
  void* stream;
  char args[2048];
} mock;

cudaError_t __wrap_cudaGetDevice(int* device) { return *device = 3, cudaSuccess; }

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (attribute != cudaDevAttrMultiProcessorCount || device != 3) return cudaErrorInvalidValue;
  return *value = mock.processors, cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return attributes->numRegs = mock.registers, cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  return mock.allowed_bytes = value, cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernel(const void*, dim3 grid, dim3 block, void** args, size_t bytes, void* stream) {
  if (mock.failure || int(bytes) > mock.allowed_bytes) return cudaErrorInvalidValue;
  mock.launches++, mock.grid[0] = grid.x, mock.grid[1] = grid.y, mock.grid[2] = grid.z;
  mock.block = block.x * block.y * block.z, mock.shared_bytes = bytes, mock.stream = stream;
  memcpy(mock.args, args[0], mock.args_bytes);
  return cudaSuccess;
}
}
