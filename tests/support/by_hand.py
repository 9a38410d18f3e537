"""A driver on a hand-written tree, whose evidence a test sets piece by piece."""

from pytest_neuron.hardware.inventory import Span
from pytest_neuron.hardware.neuron.discovery import discover
from pytest_neuron.hardware.neuron.driver import Driver
from pytest_neuron.hardware.neuron.release import CoreMonitor
from support.trees import make_tree, set_listing, write

# Too new for its marks to be trusted unseen.
UNKNOWN_DRIVER = "2.99.0.0"
# A driver whose node holds a digit for each core: 1 is marked. It stalls while a file is there.
IOCTL = """
import errno, os, struct, time

def ioctl(descriptor, request, argument):
    while os.path.exists(os.path.dirname(__file__) + "/stall"):
        time.sleep(0.01)
    marks = open(f"/proc/self/fd/{descriptor}").read().ljust(8, "0")
    _, first, last = struct.unpack_from("=3I", argument.raw)
    longest_free = max(map(len, marks[first : last + 1].split("1")))
    argument[12:16] = struct.pack("=I", longest_free)
    return errno.EBUSY
"""


class Host:
    def __init__(
        self,
        root,
        instance="trn1.32xlarge",
        cores=2,
        marks=False,
        tool=True,
        counters=True,
        ignore=(),
        driver=UNKNOWN_DRIVER,
    ):
        self.root = make_tree(root, instance, cores=cores, counters=counters, driver=driver)
        self.warnings = []
        self._shape = {"cores": 4, "logical_neuroncore_config": 2} if cores == 8 else {}
        if tool:
            self.attach({})
        ioctl = write(root, "by_hand.py", IOCTL) if marks else None
        self.driver = Driver(discover(root, {}), ioctl, ignore, self.warnings.append)

    def attach(self, pids, **shape):
        set_listing(self.root, pids, **self._shape | shape)

    def mark(self, digits):
        write(self.root, "dev/neuron0", digits)

    def watch(self, *cores):
        inventory = self.driver.inventory
        return CoreMonitor(
            self.driver, Span(inventory, inventory.slots_of_cores(cores), inventory.lnc)
        )
