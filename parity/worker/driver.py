"""The few CUDA driver calls that move raw bits and launch kernels, with no framework involved."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache


class DriverError(RuntimeError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{name}: {(text.value or b'unknown error').decode()}")


def attach() -> None:
    """Joins the first GPU's primary context, which is the one that frameworks use."""
    context = ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)


def version() -> str:
    number = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(number))
    return f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"


def allocate(size: int) -> int:
    address = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    return address.value


def free(address: int) -> None:
    _call("cuMemFree_v2", ctypes.c_uint64(address))


def export(address: int) -> str:
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(address))
    return bytes(handle).hex()


def open_exported(handle: str) -> int:
    address, lazy_peer_access = ctypes.c_uint64(), 1
    raw = _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), raw, lazy_peer_access)
    return address.value


def close_exported(address: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def copy(to: int, source: int, size: int) -> None:
    _call("cuMemcpyDtoD_v2", ctypes.c_uint64(to), ctypes.c_uint64(source), ctypes.c_size_t(size))


def fill(address: int, byte: int, size: int) -> None:
    _call("cuMemsetD8_v2", ctypes.c_uint64(address), byte, ctypes.c_size_t(size))


def synchronize() -> None:
    _call("cuCtxSynchronize")


class Module:
    """Kernels in a GPU's primary context, which the calling thread need not have joined."""

    def __init__(self, cubin: bytes, device: int, names: Sequence[str]) -> None:
        self._context, module = ctypes.c_void_p(), ctypes.c_void_p()
        self._kernels = [ctypes.c_void_p() for _ in names]
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call("cuModuleLoadData", ctypes.byref(module), cubin)
            for kernel, name in zip(self._kernels, names):  # noqa: B905
                _call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def launch(self, blocks: Sequence[int], threads: int, stream: int, argument: bytes) -> None:
        """Each kernel in turn, with its count of blocks."""
        rest = threads, 1, 1, 0, ctypes.c_void_p(stream), ctypes.byref(ctypes.c_char_p(argument))
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            for kernel, count in zip(self._kernels, blocks):  # noqa: B905
                _call("cuLaunchKernel", kernel, count, 1, 1, *rest, None)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
