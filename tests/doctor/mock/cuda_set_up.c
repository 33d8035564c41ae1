// The mock driver, with all that set-up needs. Device memory is the host's, and no kernel runs.
// $MOCK_REFUSES may also be "export" or "import", as under a device cgroup; or for
// GPU 2 "fabric", or "fabric-import", as without an IMEX channel.
// Each window that is mapped by a fabric handle is noted in $MOCK_CALLS, and each kernel in $MOCK_LAUNCHES.

#define _GNU_SOURCE
#include "cuda.c"

#include <sys/mman.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, NOT_PERMITTED = 800 };
enum { FABRIC = 8, HANDLE_BYTES = 64 };

typedef struct {
  int type, handle_types, location[2];
} Properties;

#define DOES_NOTHING(name) \
  int name() { return SUCCESS; }
#define MAKES_HANDLE(name) \
  int name(void** handle) { return *handle = malloc(1), SUCCESS; }
#define ALLOCATES(name) \
  int name(void** memory, size_t bytes) { return *memory = calloc(1, bytes), SUCCESS; }

DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuEventDestroy_v2)
DOES_NOTHING(cuEventQuery)
DOES_NOTHING(cuEventRecord)
DOES_NOTHING(cuEventSynchronize)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuLaunchHostFunc)
DOES_NOTHING(cuMemAddressFree)
DOES_NOTHING(cuMemcpyDtoDAsync_v2)
DOES_NOTHING(cuMemFree_v2)
DOES_NOTHING(cuMemFreeAsync)
DOES_NOTHING(cuMemFreeHost)
DOES_NOTHING(cuMemHostRegister_v2)
DOES_NOTHING(cuMemHostUnregister)
DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemRelease)
DOES_NOTHING(cuMemSetAccess)
DOES_NOTHING(cuMemUnmap)
DOES_NOTHING(cuStreamDestroy_v2)
DOES_NOTHING(cuStreamQuery)
DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuStreamWaitEvent)
MAKES_HANDLE(cuEventCreate)
MAKES_HANDLE(cuStreamCreate)
MAKES_HANDLE(cuStreamCreateWithPriority)
ALLOCATES(cuMemAddressReserve)
ALLOCATES(cuMemAlloc_v2)
ALLOCATES(cuMemAllocAsync)
ALLOCATES(cuMemHostAlloc)

int cuCtxEnablePeerAccess(int* peer, unsigned flags) {
  enum { PEER_ACCESS_UNSUPPORTED = 217 };
  return *peer == *(int*)current ? SUCCESS : PEER_ACCESS_UNSUPPORTED;
}
int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, device, 16), SUCCESS; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return cuDeviceGetUuid(uuid, device); }
int cuFuncGetAttribute(int* value) { return *value = 0, SUCCESS; }
int cuStreamIsCapturing(void* stream, int* status) { return *status = 0, SUCCESS; }

int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 1, SUCCESS; }
int cuLaunchKernelEx(const unsigned* config, const char* name) {
  enum { BLOCKS = 0, SHARED_BYTES = 6 };
  FILE* file = getenv("MOCK_LAUNCHES") ? fopen(getenv("MOCK_LAUNCHES"), "a") : NULL;
  if (file) fprintf(file, "%s %u %u\n", name, config[BLOCKS], config[SHARED_BYTES]), fclose(file);
  return SUCCESS;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = 80ul << 30, SUCCESS; }
int cuMemGetAllocationGranularity(size_t* bytes) { return *bytes = 4096, SUCCESS; }
int cuMemHostGetDevicePointer_v2(void** device, void* host) { return *device = host, SUCCESS; }
int cuMemsetD8Async(void* to, char byte, size_t bytes) { return memset(to, byte, bytes), SUCCESS; }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes) {
  return memcpy(to, from, bytes), SUCCESS;
}
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes) {
  return memcpy(to, from, bytes), SUCCESS;
}

static int own_gpu(void) { return (int*)current - cards; }

int cuMemCreate(long* handle, size_t bytes, Properties* properties) {
  if (properties->handle_types == FABRIC && refuses("fabric") && own_gpu() == 2)
    return NOT_PERMITTED;
  return *handle = properties->handle_types, SUCCESS;
}
// Every byte of a fabric handle is a letter that names its GPU.
int cuMemExportToShareableHandle(int* shared, long handle, int kind) {
  if (kind != handle) return INVALID_VALUE;
  if (kind == FABRIC) return memset(shared, 'a' + own_gpu(), HANDLE_BYTES), SUCCESS;
  return *shared = memfd_create("window", MFD_CLOEXEC), SUCCESS;
}
int cuMemImportFromShareableHandle(long* handle, const char* shared, int kind) {
  *handle = kind;
  if (kind != FABRIC) return refuses("import") ? INVALID_DEVICE : SUCCESS;
  if (memcmp(shared, shared + 1, HANDLE_BYTES - 1)) return INVALID_VALUE;
  if (refuses("fabric-import") && own_gpu() == 2) return NOT_PERMITTED;
  FILE* file = fopen(getenv("MOCK_CALLS"), "a");
  fprintf(file, "GPU %d maps GPU %d\n", own_gpu(), *shared - 'a');
  return fclose(file), SUCCESS;
}
