"""placing a group of up to 64 members on trn2.48xlarge at logical core size 1"""

import contextlib
import dataclasses
import functools
import random
import statistics
import time

from benchmarks.tools import scratch
from pytest_neuron.backend.local_host import select_host
from pytest_neuron.core.values import Need
from pytest_neuron.hardware.neuron.topology import want_for
from pytest_neuron.leasing.placement import Claim, fit, settle
from pytest_neuron.settings import Settings
from pytest_neuron.util.ranges import run_of, union

SLOTS = 128
PER_DEVICE = 8
CASES = 1000
USUAL_SIZES = (1, 2, 4, 8, 16, 32)
ANY_SIZES = tuple(range(1, 17))


def trn2_wants():
    """The host's own rules, as a function from a size and an alignment to a want."""
    with scratch() as folder:
        settings = Settings(sim="trn2.48xlarge", state_dir=folder)
        with contextlib.closing(select_host(settings, "benchmark", ask_tool=False)) as host:
            inventory = dataclasses.replace(host.inventory, lnc=1)
    return lambda size, align: want_for(Need(size), inventory, inventory.slots, align)


def group_that_fits(chance, want_of):
    """Members laid end to end, with most other slots taken. The tighter, the harder."""
    align = chance.random() < 0.5
    pool = chance.choice((USUAL_SIZES, ANY_SIZES))
    sizes = chance.sample(pool, chance.randint(1, len(pool)))
    gaps = chance.choice((0, 0.05, 0.2, 0.5))
    wants = []
    taken = 0
    start = 0
    while start < SLOTS:
        (size,) = chance.choices(sizes, [size**-2 for size in sizes])
        want = want_of(size, align)
        if len(wants) < 64 and want.starts >> start & 1 and chance.random() >= gaps:
            wants.append(want)
            start += size
            continue
        if chance.random() < 0.8:
            taken |= 1 << start
        start += 1
    chance.shuffle(wants)
    return wants, taken


def moved(chance, taken):
    """As many taken slots, elsewhere. Counting alone can't refuse the group."""
    return union(run_of(slot, 1) for slot in chance.sample(range(SLOTS), taken.bit_count()))


def settle_a_newcomer(wants, taken):
    """Half of what is taken is blocked, so that a place to reserve is hard to find too."""
    blocked = taken & run_of(0, SLOTS // 2)
    holder = Claim("1", "holder", 1, (), "", 0, PER_DEVICE, (taken & ~blocked,))
    settle([holder, Claim("2", "group", 2, tuple(wants), "", 0, PER_DEVICE)], blocked)


def milliseconds(action):
    """The best of three, since the worst of thousands would measure the machine's other work."""
    times = []
    for _ in range(3):
        began = time.process_time()
        action()
        times.append(time.process_time() - began)
    return min(times) * 1000


def main(options):
    chance = random.Random(0)
    want_of = trn2_wants()
    fitting = [group_that_fits(chance, want_of) for _ in range(CASES)]
    cases = fitting + [(wants, moved(chance, taken)) for wants, taken in fitting]
    fit_on_trn2 = functools.partial(fit, per_device=PER_DEVICE)
    one = milliseconds(lambda: fit_on_trn2([want_of(1, True)], 0))
    for name, action in (("fit", fit_on_trn2), ("settle", settle_a_newcomer)):
        times = [milliseconds(functools.partial(action, *case)) for case in cases]
        print(
            f"  {name}, {len(cases)} groups: median {statistics.median(times):.1f} ms, worst "
            f"{max(times):.1f} ms, which is {max(times) / one:.0f} times the fit of one core"
        )
    refused = sum(fit_on_trn2(*case) is None for case in fitting)
    print(f"  refused, of {CASES} tight groups that are known to fit: {refused}")
