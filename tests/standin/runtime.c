// The CUDA calls under CuPy. Each is counted here, and what needs judgement goes on to `handler`, in Python.
// While launches are dropped and no stream captures, the common calls never leave C, so they add nothing to host time.
// Python's stable ABI is declared below, so that this builds without Python's headers. CuPy holds the GIL in each call.
#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct Python* Object;
typedef struct { const char* name; Object (*call)(Object, Object); int flags; const char* doc; } Method;
extern struct Python _Py_NoneStruct;
extern void Py_IncRef(Object), Py_DecRef(Object);
extern Object PyObject_CallMethod(Object, const char*, const char*, ...), PyCFunction_NewEx(Method*, Object, Object);
extern Object PyLong_FromLong(long), PyBool_FromLong(long), PyErr_Occurred(void);
extern long PyLong_AsLong(Object);
extern double PyFloat_AsDouble(Object);
enum { METH_NOARGS = 4, METH_O = 8 };

enum { LAUNCHES, UPLOADS, DOWNLOADS, COPIES, MEMSETS, SYNCS, MALLOCS, REPLAYS, KINDS };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
Object handler;  // null once Python has begun to exit
long counts[KINDS];
int devices, selected;  // `selected` has a bit for each GPU
int is_quick, captures;
static __thread int device;

static Object none(void) { return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct; }
static Object as_Object(Object result) { return result; }

static intptr_t as_intptr_t(Object result) {
  long value = result ? PyLong_AsLong(result) : 0;
  return Py_DecRef(result), value;
}

static int as_int(Object result) { return result ? as_intptr_t(result) : -1; }

static float as_float(Object result) {
  float value = result ? PyFloat_AsDouble(result) : 0;
  return Py_DecRef(result), value;
}

#define CALL(name, format, ...) (handler ? PyObject_CallMethod(handler, #name, "(" format ")", ##__VA_ARGS__) : none())
#define FORWARD(type, name, parameters, format, ...) \
  type hook_##name parameters { return as_##type(CALL(name, format, ##__VA_ARGS__)); }
#define FORWARD_HANDLE(type, name) FORWARD(type, name, (intptr_t handle), "n", handle)

// ---- Devices

int hook_getDevice(void) { return devices ? device : as_int(CALL(getDevice, "")); }
int hook_getDeviceCount(void) { return devices ? devices : as_int(CALL(getDeviceCount, "")); }
Object hook__ensure_context(void) { return devices ? none() : CALL(_ensure_context, ""); }

Object hook_setDevice(int number) {
  if (number < 0 || number >= devices) return CALL(setDevice, "i", number);
  selected |= 1 << (device = number);
  return none();
}

FORWARD(int, driverGetVersion, (void), "")
FORWARD(int, deviceGetAttribute, (int attribute, int number), "ii", attribute, number)
FORWARD(int, deviceCanAccessPeer, (int number, int peer), "ii", number, peer)
FORWARD(Object, getDeviceProperties, (int number), "i", number)
FORWARD(Object, memGetInfo, (void), "")

Object hook_deviceSynchronize(void) { return counts[SYNCS]++, CALL(deviceSynchronize, ""); }

// ---- Memory

enum { PAGE = 4096, JUNK_BYTES = 4 << 20 };

// Private mappings of one file of 0xFF bytes are junk that costs nothing until it is written. A guard page follows.
intptr_t map_junk(size_t bytes) {
  static int file = -1;
  if (file < 0) {
    if ((file = memfd_create("junk", MFD_CLOEXEC)) < 0 || ftruncate(file, JUNK_BYTES)) return 0;
    munmap(memset(mmap(0, JUNK_BYTES, PROT_WRITE, MAP_SHARED, file, 0), 0xFF, JUNK_BYTES), JUNK_BYTES);
  }
  char* start = mmap(0, bytes + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return 0;
  for (size_t done = 0; done < bytes; done += JUNK_BYTES) {
    size_t size = bytes - done < JUNK_BYTES ? bytes - done : JUNK_BYTES;
    if (mmap(start + done, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0) == MAP_FAILED)
      return munmap(start, bytes + PAGE), 0;
  }
  return (intptr_t)start;
}

void unmap(intptr_t start, size_t bytes) { munmap((void*)start, bytes + PAGE); }

intptr_t hook_malloc(size_t bytes) { return counts[MALLOCS]++, as_intptr_t(CALL(malloc, "n", bytes)); }

FORWARD_HANDLE(Object, free)
FORWARD_HANDLE(intptr_t, hostAlloc)
FORWARD_HANDLE(Object, freeHost)
FORWARD_HANDLE(Object, pointerGetAttributes)
FORWARD_HANDLE(int, pointerGetMemoryType)

Object hook_memcpyAsync(intptr_t to, intptr_t from, size_t bytes, int kind, intptr_t stream) {
  counts[kind == HOST_TO_DEVICE ? UPLOADS : kind == DEVICE_TO_HOST ? DOWNLOADS : COPIES]++;
  if (!is_quick) return CALL(memcpyAsync, "nnnin", to, from, bytes, kind, stream);
  return memmove((void*)to, (void*)from, bytes), none();
}

Object hook_streamSynchronize(intptr_t stream) {
  return counts[SYNCS]++, is_quick ? none() : CALL(streamSynchronize, "n", stream);
}

Object hook_memcpy(intptr_t to, intptr_t from, size_t bytes, int kind) {
  Object result = hook_memcpyAsync(to, from, bytes, kind, 0);
  return result ? (Py_DecRef(result), hook_streamSynchronize(0)) : 0;
}

Object hook_memsetAsync(intptr_t to, int value, size_t bytes, intptr_t stream) {
  counts[MEMSETS]++;
  if (!is_quick) return CALL(memsetAsync, "ninn", to, value, bytes, stream);
  return memset((void*)to, value, bytes), none();
}

Object hook_memset(intptr_t to, int value, size_t bytes) { return hook_memsetAsync(to, value, bytes, 0); }

// ---- Streams, events and graphs

FORWARD(intptr_t, streamCreateWithPriority, (unsigned flags, int priority), "Ii", flags, priority)
FORWARD_HANDLE(Object, streamDestroy)
FORWARD_HANDLE(Object, streamQuery)
FORWARD_HANDLE(int, streamGetFlags)
FORWARD_HANDLE(Object, streamBeginCapture)
FORWARD_HANDLE(intptr_t, streamEndCapture)
FORWARD_HANDLE(intptr_t, graphInstantiate)
FORWARD_HANDLE(Object, graphDestroy)
FORWARD_HANDLE(Object, graphExecDestroy)
FORWARD(float, eventElapsedTime, (intptr_t start, intptr_t end), "nn", start, end)

int hook_streamIsCapturing(intptr_t stream) {
  return devices && !captures ? 0 : as_int(CALL(streamIsCapturing, "n", stream));
}

intptr_t hook_eventCreateWithFlags(void) {
  static intptr_t last = 0x1000;
  return devices ? last += 16 : as_intptr_t(CALL(eventCreateWithFlags, ""));
}

Object hook_eventDestroy(void) { return none(); }
Object hook_eventQuery(intptr_t event) { return captures ? CALL(eventQuery, "n", event) : PyLong_FromLong(0); }
Object hook_eventRecord(intptr_t event, intptr_t stream) { return is_quick ? none() : CALL(eventRecord, "nn", event, stream); }
Object hook_eventSynchronize(intptr_t event) { return counts[SYNCS]++, CALL(eventSynchronize, "n", event); }

Object hook_streamWaitEvent(intptr_t stream, intptr_t event) {
  return is_quick ? none() : CALL(streamWaitEvent, "nn", stream, event);
}

Object hook_graphLaunch(intptr_t graph, intptr_t stream) {
  return counts[REPLAYS]++, is_quick ? none() : CALL(graphLaunch, "nn", graph, stream);
}

// ---- Kernels

FORWARD(intptr_t, moduleLoadData, (Object image), "O", image)
FORWARD(intptr_t, moduleGetFunction, (intptr_t module, Object name), "nO", module, name)
FORWARD_HANDLE(Object, moduleUnload)
FORWARD(int, funcGetAttribute, (int attribute, intptr_t function), "in", attribute, function)
FORWARD(Object, funcSetAttribute, (intptr_t function, int attribute, int value), "nii", function, attribute, value)

Object hook_launchKernel(intptr_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                         unsigned shared, intptr_t stream, intptr_t parameters) {
  counts[LAUNCHES]++;
  if (is_quick) return none();
  return CALL(launchKernel, "n(III)(III)Inn", function, gx, gy, gz, bx, by, bz, shared, stream, parameters);
}

// ---- The calls that Python makes on each launch. Through ctypes they would cost several times what CuPy's own do.

static Object get_device(Object self, Object unused) {
  int number = hook_getDevice();
  return number < 0 ? 0 : PyLong_FromLong(number);
}

static Object set_device(Object self, Object number) {
  long value = PyLong_AsLong(number);
  return PyErr_Occurred() ? 0 : hook_setDevice(value);
}

static Object stream_is_capturing(Object self, Object stream) {
  long handle = PyLong_AsLong(stream);
  int answer = PyErr_Occurred() ? -1 : hook_streamIsCapturing(handle);
  return answer < 0 ? 0 : PyBool_FromLong(answer);
}

Object builtin(int index) {
  static Method methods[] = {
      {"getDevice", get_device, METH_NOARGS}, {"setDevice", set_device, METH_O}, {"streamIsCapturing", stream_is_capturing, METH_O}};
  return PyCFunction_NewEx(&methods[index], 0, 0);
}
