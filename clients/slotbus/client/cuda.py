"""Whether this process has already chosen its cards. Loads and starts nothing to find out."""

import contextlib
import ctypes
import os
import sys

_CUDA_SUCCESS = 0


def is_initialised() -> bool:
    """CUDA reads CUDA_VISIBLE_DEVICES once. PyTorch's answer covers ROCm too."""
    with contextlib.suppress(AttributeError, KeyError):
        if sys.modules["torch"].cuda.is_initialized():
            return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        # Before cuInit, this fails with CUDA_ERROR_NOT_INITIALIZED.
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)
    except (OSError, AttributeError):
        return False
