"""A GPU driver whose readings and faults a test sets. The `driver` fixture installs it."""

from types import SimpleNamespace

import pynvml


class Driver:
    """Stands in for pynvml's functions. `errors` makes those that it names fail with a code."""

    def __init__(self):
        self.free = {"GPU-0": 5, "GPU-1": 9, "GPU-2": 7}
        self.xids, self.ecc_errors, self.errors, self.open = [], 3, {}, 0

    def __getattribute__(self, name):
        if name.startswith("nvml") and name in self.errors:
            code = self.errors[name]

            def fail(*_):
                raise pynvml.NVMLError(code)

            return fail
        return super().__getattribute__(name)

    def __getattr__(self, name):
        return getattr(pynvml, name)

    def nvmlInit(self):
        self.open += 1

    def nvmlShutdown(self):
        self.open -= 1

    def nvmlEventSetCreate(self):
        self.open += 1
        return object()

    def nvmlEventSetFree(self, events):
        self.open -= 1

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        assert kinds == pynvml.nvmlEventTypeXidCriticalError

    def nvmlEventSetWait_v2(self, events, milliseconds):
        assert milliseconds == 0
        if not self.xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=self.xids.pop(0))

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return uuid

    def nvmlDeviceGetUUID(self, handle):
        return handle

    def nvmlDeviceGetName(self, handle):
        return "H100"

    def nvmlDeviceGetMemoryInfo(self, handle):
        return SimpleNamespace(free=self.free[handle], used=10 - self.free[handle], total=10)

    def nvmlDeviceGetUtilizationRates(self, handle):
        return SimpleNamespace(gpu=0)

    def nvmlDeviceGetTemperature(self, handle, sensor):
        return 61

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, since):
        return self.ecc_errors
