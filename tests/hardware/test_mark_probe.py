import ctypes
import errno
import fcntl
import os
import struct
import termios

import pytest

from pytest_neuron.hardware.neuron import mark_probe


def test_the_call_has_the_driver_s_bytes(tmp_path):
    (node := tmp_path / "neuron0").touch()
    calls = []

    def driver(descriptor, request, argument):
        calls.append((fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE, request, argument.raw))
        argument[12:16] = b"\1\0\0\0" if len(calls) < 3 else b"\0\0\0\0"
        return errno.EBUSY

    assert mark_probe.Nodes(driver).marks(str(node), 2) == [False, True]
    mode, request, raw = calls[2]
    # Read and write, 80 bytes, type 'N', number 85.
    assert (mode, request) == (os.O_WRONLY, 3 << 30 | 80 << 16 | ord("N") << 8 | 85)
    assert raw[:12] == bytes.fromhex("02000000 01000000 01000000")
    assert raw[16:] == bytes(64)


def test_an_idle_device_takes_one_call_that_cannot_succeed(tmp_path):
    (node := tmp_path / "neuron0").touch()
    windows = []

    def driver(descriptor, request, argument):
        windows.append(struct.unpack_from("=3I", argument.raw))
        argument[12:16] = struct.pack("=I", 8)
        return errno.EBUSY

    assert mark_probe.Nodes(driver).marks(str(node), 8) == [False] * 8
    assert windows == [(9, 0, 7)]


@pytest.mark.parametrize(
    ("code", "free", "complaint"),
    [
        (0, 1, "success"),
        (errno.EINVAL, 1, "EINVAL"),
        (errno.EBUSY, 2, "2 free"),
        (errno.EBUSY, None, "free cores"),
    ],
)
def test_anything_odd_is_not_an_answer(tmp_path, code, free, complaint):
    (node := tmp_path / "neuron0").touch()

    def driver(descriptor, request, argument):
        if free is not None:
            argument[12:16] = struct.pack("=I", free)
        return code

    with pytest.raises(ValueError, match=complaint):
        mark_probe.Nodes(driver).marks(str(node), 1)


def test_the_real_system_call_passes_the_buffer_and_returns_the_errno():
    reading, writing = os.pipe()
    os.write(writing, b"seven b")
    buffer = ctypes.create_string_buffer(80)
    assert mark_probe.system_ioctl(reading, termios.FIONREAD, buffer) == 0
    assert buffer.raw[:4] == struct.pack("=I", 7)
    assert mark_probe.system_ioctl(reading, 0xC0504E55, buffer) == errno.ENOTTY
    os.close(reading)
    os.close(writing)
