//% include "standalone/declaration.h"
${""}
#ifndef QGEN_DECLARATION_ONLY
// ---- What the kernel needs of the compiler (standalone/cuda.cu)

#if !defined(__CUDACC__) || __cplusplus < 201703L
#error "Build this file with nvcc as C++17 or later, or define QGEN_DECLARATION_ONLY"
#endif
//% if module.has_wgmma
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "Build this file with -gencode=arch=compute_90a,code=sm_90a, and for no other architecture"
#endif
#if defined(__CUDACC_DEBUG__) || defined(__CUDACC_RDC__)
#error "The kernel's warpgroups trade registers: build this file without -G and -rdc"
#endif
//% else
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < ${target.capability}0
#error "Build this file for sm_${target.capability} or later"
#endif
//% endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "The checks need IEEE arithmetic: do not give the host's compiler -ffast-math or -Ofast"
#endif

#include <cuda_runtime.h>

#pragma nv_diag_suppress 128  // A loop may follow an `if constexpr` that returns.

//% set needs_tanh = spec.softcap and module.name == "general"
//% if needs_tanh
extern "C" __device__ float __nv_tanhf(float);
${""}
//% endif
namespace {

//% if needs_tanh
namespace qgen {
// No macro shows --use_fast_math, whose tanhf has only 11 bits.
__device__ __forceinline__ float tanhf(float x) { return __nv_tanhf(x); }
}
//% endif
#ifndef __CUDA_ARCH__
namespace qgen {
__device__ float __int_as_float(int) { return 0; }  // The host's compiler parses, but never runs, what names it.
}
#endif

${kernel_source}
namespace qgen::host {

//% include "standalone/arguments.h"
//% include "standalone/plan.h"
// ---- The call (standalone/cuda.cu)

qgen_status attend(const Call* call, void* workspace, size_t* workspace_bytes, cudaStream_t stream) {
  if (!call || !workspace_bytes) return QGEN_NULL_POINTER;
  Args args = {};
  if (const qgen_status status = take_scalars(*call, args)) return status;
  int device, processors;
  if (cudaGetDevice(&device) || cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device))
    return QGEN_CUDA_ERROR;
  const Plan plan = plan_launch(args, ${"call->cu_seqlens_q, " if packs_queries else ""}processors);
  const size_t needed = sizeof(Workspace) + plan.partials * sizeof(Partial);  // It is never 0, which cannot be had.
  if (!workspace) return *workspace_bytes = needed, QGEN_OK;
  if (*workspace_bytes < needed) return QGEN_SMALL_WORKSPACE;

  Checks checks;
  take_arrays(*call, args, checks);
  checks.require_aligned(uint64(workspace), alignof(Workspace));
  checks.claim(workspace, 0, needed, true);
  if (checks.status != QGEN_OK || is_empty(args)) return checks.status;
  args.workspace = {static_cast<char*>(workspace), {1}, Type::UINT8};

  const void* kernel = reinterpret_cast<const void*>(qgen::${module.name});
//% if module.has_wgmma
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, kernel)) return QGEN_CUDA_ERROR;
  if (attributes.numRegs < ${registers}) return QGEN_CANNOT_RUN;  // A warpgroup would wait forever for its share.
//% endif
  // Above 48 KiB a kernel must opt in, on each device.
  if (cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES)) return QGEN_CUDA_ERROR;
  void* parameters[] = {&args};
  return cudaLaunchKernel(kernel, plan.grid, dim3(THREADS), parameters, SHARED_BYTES, stream) ? QGEN_CUDA_ERROR
                                                                                              : QGEN_OK;
}

}  // namespace qgen::host
}  // namespace

extern "C" qgen_status ${name}(const ${name}_args* args,
    void* workspace, size_t* workspace_bytes, cudaStream_t stream) {
  return qgen::host::attend(args, workspace, workspace_bytes, stream);
}
#endif
