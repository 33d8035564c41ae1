// A driver that runs nothing. $MOCK_GPUS lists its cards, such as "90,80"; equal cards are peers.
// It takes the mock NVRTC's images, and a fatbin unless $MOCK_REFUSES is "module" or "function".

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, INVALID_IMAGE = 200, NO_BINARY_FOR_GPU = 209 };
enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR };
enum { SHARED_MEMORY = 97, CAN_EXPORT = 103 };

static int cards[4], count, fatbin, compiled;
static __thread void* current;

static int refuses(const char* step) {
  const char* refused = getenv("MOCK_REFUSES");
  return refused && !strcmp(refused, step);
}

int cuInit(unsigned flags) {
  count = sscanf(getenv("MOCK_GPUS"), "%d,%d,%d,%d", cards, cards + 1, cards + 2, cards + 3);
  return SUCCESS;
}
int cuDriverGetVersion(int* version) { return *version = atoi(getenv("MOCK_DRIVER")), SUCCESS; }
int cuGetErrorString(int error, const char** text) { return *text = "refused", SUCCESS; }

int cuDeviceGetCount(int* gpus) { return *gpus = count < 0 ? 0 : count, SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceGetName(char* name, int room, int device) { return strcpy(name, "Mock"), SUCCESS; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 80ul << 30, SUCCESS; }
int cuDeviceCanAccessPeer(int* can, int a, int b) { return *can = cards[a] == cards[b], SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == CAPABILITY_MAJOR       ? cards[device] / 10
           : attribute == CAPABILITY_MINOR     ? cards[device] % 10
           : attribute == MULTIPROCESSOR_COUNT ? 132
           : attribute == SHARED_MEMORY        ? 227 << 10
           : attribute == CAN_EXPORT           ? !refuses("export")
                                               : 0;
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return *context = cards + device, SUCCESS;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return SUCCESS; }
int cuCtxGetCurrent(void** context) { return *context = current, SUCCESS; }
int cuCtxGetId(int* context, unsigned long long* id) { return *id = context - cards, SUCCESS; }
int cuCtxSetCurrent(void* context) { return current = context, SUCCESS; }

int cuModuleLoadData(void** module, const char* image) {
  if (!strncmp(image, "sm_", 3) || !strncmp(image, "compute_", 8))
    return *module = &compiled, SUCCESS;
  if (strncmp(image, "\x50\xed\x55\xba", 4) || refuses("module")) return INVALID_IMAGE;
  return *module = &fatbin, SUCCESS;
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  if (module == &fatbin && refuses("function")) return NO_BINARY_FOR_GPU;
  return *function = strdup(name), SUCCESS;
}
int cuModuleUnload(void* module) { return SUCCESS; }
