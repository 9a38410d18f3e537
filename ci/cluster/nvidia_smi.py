#!/usr/bin/python3
"""A stand-in for `nvidia-smi -q -x` in a pod, with the elements that tell what is in use."""

import sys
import time

import chip

GPU = """\
<gpu id="{address}">
    <mig_mode><current_mig>Disabled</current_mig></mig_mode>
    <uuid>{uuid}</uuid>
    <minor_number>{minor}</minor_number>
    <fb_memory_usage>
        <total>81559 MiB</total>
        <reserved>480 MiB</reserved>
        <used>{used} MiB</used>
    </fb_memory_usage>
    <processes></processes>
</gpu>"""

if sys.argv[1:] != ["-q", "-x"]:
    sys.exit("Invalid combination of input arguments.")
print('<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">')
print("<nvidia_smi_log>")
for path in chip.gpu_nodes():
    uuid, address, *events = chip.gpu_words(path)
    leaks = [event for event in events if float(event.removeprefix("held_until=")) > time.time()]
    used = 1 + sum(size for _, size in chip.gpu_users(path)) + 520 * len(leaks)
    print(GPU.format(address=address, uuid=uuid, minor=path.rpartition("nvidia")[2], used=used))
print("</nvidia_smi_log>")
