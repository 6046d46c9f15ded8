// The functions of libnvidia-ml.so.1 that the backend calls, with fixed readings.
#include <cstdint>
#include <cstring>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

static char first, second;

extern "C" {
int nvmlInitWithFlags(unsigned) { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, char **handle) {
    *handle = !strcmp(id, "0000:00:00.0") ? &first : !strcmp(id, "0000:01:00.0") ? &second : nullptr;
    return *handle ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(char *, uint64_t *memory) {
    memory[0] = 8ULL << 30, memory[1] = 5ULL << 30, memory[2] = 3ULL << 30;  // total, free, used
    return SUCCESS;
}

int nvmlDeviceGetTemperature(char *, int, unsigned *celsius) { return *celsius = 61, SUCCESS; }
int nvmlDeviceGetUtilizationRates(char *, unsigned *percent) { return percent[0] = 40, SUCCESS; }

// The second GPU has no power meter.
int nvmlDeviceGetPowerUsage(char *handle, unsigned *milliwatts) {
    *milliwatts = 123500;
    return handle == &first ? SUCCESS : NOT_SUPPORTED;
}
}
