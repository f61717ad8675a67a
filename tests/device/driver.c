// Stands in for NVIDIA's driver, with the signatures of cuda.h. CUDA_VISIBLE_DEVICES has one digit for each GPU.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES"); }

int cuInit(unsigned flags) { return getenv("DRIVER_ERROR") ? atoi(getenv("DRIVER_ERROR")) : *visible() ? flags : 100; }
int cuDeviceGetCount(int *count) { return *count = (strlen(visible()) + 1) / 2, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = visible()[2 * ordinal] - '0', 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Card %d", device), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (size_t)(80 + device) << 30, 0; }

// Card 7 is an old one.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  if (attribute != 75 && attribute != 76) return 1;
  return *value = device == 7 ? (attribute == 75 ? 7 : 5) : (attribute == 75 ? 9 : 0), 0;
}
