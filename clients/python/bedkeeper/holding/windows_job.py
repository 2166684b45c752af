"""A Windows job object that holds this process and all that it starts. Windows ends them when this process ends."""

import ctypes
import sys
from ctypes import wintypes
from functools import cache

# From <winnt.h>.
_BASIC_PROCESS_ID_LIST, _EXTENDED_LIMIT_INFORMATION = 3, 9
_KILL_ON_JOB_CLOSE = 0x2000
_ERROR_MORE_DATA = 234


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_sizes", ctypes.c_size_t * 2),
        ("active_processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io_counters", ctypes.c_uint64 * 6), ("memory", ctypes.c_size_t * 4))


class _ProcessIds(ctypes.Structure):
    _fields_ = (("assigned", wintypes.DWORD), ("listed", wintypes.DWORD), ("ids", ctypes.c_size_t * 4096))


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateJobObjectW.restype = _kernel32.GetCurrentProcess.restype = wintypes.HANDLE

    @cache
    def join() -> wintypes.HANDLE:
        """No child inherits the handle, and none is allowed to break away."""
        job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
        limits = _ExtendedLimits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE))
        if not (
            job
            and _kernel32.SetInformationJobObject(
                job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            and _kernel32.AssignProcessToJobObject(job, wintypes.HANDLE(_kernel32.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())
        return job

    def members() -> list[int]:
        """The ids of the job's processes, or of as many as fit."""
        found = _ProcessIds()
        is_whole = _kernel32.QueryInformationJobObject(
            join(), _BASIC_PROCESS_ID_LIST, ctypes.byref(found), ctypes.sizeof(found), None
        )
        if not is_whole and ctypes.get_last_error() != _ERROR_MORE_DATA:
            raise ctypes.WinError(ctypes.get_last_error())
        return list(found.ids[: found.listed])
