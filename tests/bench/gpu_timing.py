"""GPU timers. Each takes a list of calls, and returns the seconds per call."""

import re
import statistics
import time
from collections import Counter

import torch

SAMPLE_COUNT = 5


def measure_wall_time(calls, repeat_count=5):
    """Times consecutive calls, so the slower of the host and the GPU determines the result."""
    samples = []
    for _ in range(SAMPLE_COUNT):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls * repeat_count:
            call()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / (len(calls) * repeat_count))
    return statistics.median(samples)


def measure_gpu_time(calls):
    """From the first kernel's start to the last one's end, with all of them queued beforehand."""
    samples, delay_cycles = [], 1 << 22
    while len(samples) < SAMPLE_COUNT:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(delay_cycles)
        start.record()
        for call in calls:
            call()
        end.record()
        was_host_ahead = not start.query()
        end.synchronize()
        if was_host_ahead:
            samples.append(start.elapsed_time(end) / 1e3 / len(calls))
        else:
            delay_cycles *= 2
            assert delay_cycles < 1 << 30, "a call waits for the GPU"
    return statistics.median(samples)


def describe_kernels(calls):
    """Returns the launch count per call, and the microseconds of the slowest kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    times, counts = Counter(), Counter()
    for event in profile.key_averages():
        if event.device_time_total > 0:
            path = re.split(r"[<(]", event.key.replace("(anonymous namespace)", ""))[0]
            name = path.split("::")[-1].strip()[-32:]
            times[name] += event.device_time_total / len(calls)
            counts[name] += event.count / len(calls)
    slowest_kernels = "; ".join(
        f"{name} x{counts[name]:g} {us:.0f}" for name, us in times.most_common(9)
    )
    return f"{counts.total():g} launches, {times.total():.0f} us: {slowest_kernels}"
