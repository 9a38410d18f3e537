"""Four runs at once on one simulated host, killed at random. Exits 1 if anything was lost."""

import argparse
import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.tools import engine_or_none, environment, scratch
from pytest_neuron.leasing.ledger import Ledger


class Soak:
    def __init__(self, folder, seed, image, on_gpus):
        instance = "p5.48xlarge" if on_gpus else "trn1.32xlarge"
        self.family, self.width = ("nvidia", 8) if on_gpus else ("trn1", 16)
        self.folder, self.chance, self.image = folder, random.Random(seed), image
        self.host = folder / f"state/simulated-{instance}"
        self.kills, self.owners = collections.Counter(), set()
        self.env = environment() | {"TMPDIR": str(folder), "SOAK_NOTES": str(folder / "notes")}
        self.env |= {
            "PYTEST_NEURON_SIM": instance,
            "SOAK_FAMILY": self.family,
            "PYTEST_NEURON_STATE_DIR": str(folder / "state"),
        }
        shutil.copy(Path(__file__).with_name("soak_suite.py"), folder / "test_soak.py")
        (folder / "notes").touch()

    def start(self, lane):
        env, flags = self.env | {"SOAK_SEED": str(self.chance.random())}, ["--neuron-devices=0-7"]
        if lane == 0 and self.image:
            env["SOAK_IMAGE"] = self.image
            flags.append("--neuron-runtime=docker")
        if lane == 2:
            env["PYTEST_NEURON_KEEP"] = "true"
        return subprocess.Popen(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "-p",
                "no:cacheprovider",
                *flags,
                *["-n2"] * (lane == 1),
            ],
            cwd=self.folder,
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    def kill(self, run):
        """Only a run that is in the ledger counts, waiting or holding."""
        with contextlib.suppress(OSError):
            leasing = [o for o in self.ledger().owners.values() if _group_of(o.pid) == run.pid]
            if not leasing:
                return
            owner = self.chance.choice(leasing).pid
            how = self.chance.choice(
                ["SIGKILL", "SIGTERM", "SIGINT", "one process", "with its watchdog"]
            )
            for child in Path(f"/proc/{owner}/task/{owner}/children").read_text().split():
                if (
                    how == "with its watchdog"
                    and b"watchdog" in Path(f"/proc/{child}/cmdline").read_bytes()
                ):
                    os.kill(int(child), signal.SIGKILL)
            if how.startswith("SIG"):
                os.killpg(run.pid, getattr(signal, how))
            else:
                os.kill(owner, signal.SIGKILL)
            self.kills[how] += 1

    def kill_a_keeper(self):
        """Whether it is loading, in use or idle."""
        for owner in self.ledger().owners.values():
            if (self.host / f"state/{owner.id}.serves").exists() and self.chance.random() < 0.05:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(owner.pid, signal.SIGKILL)
                    self.kills["a keeper"] += 1

    def ledger(self):
        state = Ledger(self.host / "state").peek()
        self.owners |= state.owners.keys()
        return state

    def notes(self):
        return collections.Counter((self.folder / "notes").read_text().splitlines())

    def run(self, leases, kills):
        runs, next_kill = [self.start(lane) for lane in range(4)], 0
        done, last_progress = 0, time.monotonic()
        while done < leases or self.kills.total() < kills:
            time.sleep(self.chance.uniform(0, 0.2))
            self.kill_a_keeper()
            runs = [
                run if run.poll() is None else self.start(lane) for lane, run in enumerate(runs)
            ]
            if (now := self.notes()["lease"] + self.notes()["lease-docker"]) > done:
                done, last_progress = now, time.monotonic()
            if time.monotonic() - last_progress > 120:
                print("no lease was granted for two minutes")
                break
            if done >= next_kill:
                self.kill(self.chance.choice(runs))
                next_kill = (self.kills.total() + 1) * leases / kills * 0.95
        for run in runs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
            run.wait()
        return done >= leases

    def damage(self, engine):
        """What is left once one more run has had every core."""
        from support.images import left_under
        from support.waiting import locked_slots

        self.ledger()
        (self.folder / "test_last.py").write_text(
            f"import pytest\n@pytest.mark.neuron(cores={self.width}, family={self.family!r})\n"
            "def test_all(): pass"
        )
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "test_last.py",
            "--neuron-devices=0-7",
            "--neuron-require",
        ]
        last = subprocess.run(
            [*command, "--neuron-lease-timeout=60"],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
        )
        deadline = time.monotonic() + 60
        while self.ledger().owners and time.monotonic() < deadline:  # watchdogs at work
            time.sleep(0.1)
        containers = []
        if engine:
            containers = [left for owner in self.owners for left in left_under(engine, owner)]
        servers = [pid for pid in os.listdir("/proc") if pid.isdigit() and self._is_server(pid)]
        state = self.ledger()
        return {
            "overlaps": self.notes()["overlap"],
            "other failed starts": sum(
                n for note, n in self.notes().items() if note.startswith("failed")
            ),
            "orphans": len(containers) + len(servers) + len(locked_slots(self.host / "root")),
            "lost cores": (state.leased | state.blocked).bit_count()
            or self.width * bool(last.returncode),
        }

    def _is_server(self, pid):
        with contextlib.suppress(OSError):
            env = Path(f"/proc/{pid}/environ").read_bytes()
            return b"PYTEST_NEURON_TAG=" in env and str(self.folder).encode() in env
        return False


def _group_of(pid):
    with contextlib.suppress(OSError):
        return os.getpgid(pid)


def _image(images, on_gpus):
    if on_gpus:
        return images.for_gpus(images.imitation("upstream"))
    return images.imitation("neuron")


def main():
    from support.images import Images

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leases", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--no-docker", action="store_true", help="otherwise one of the four uses it"
    )
    parser.add_argument("--gpus", action="store_true", help="lease GPUs in the place of cores")
    options = parser.parse_args()
    engine = None if options.no_docker else engine_or_none()
    with scratch() as folder:
        image = engine and _image(Images(engine.client), options.gpus)
        soak = Soak(folder, options.seed, image, options.gpus)
        finished = soak.run(options.leases, options.kills)
        damage, notes = soak.damage(engine), soak.notes()
    print(
        f"{notes['lease'] + notes['lease-docker']} leases, {notes['lease-docker']} of them by the "
        "run in Docker"
    )
    print(f"{notes['group']} groups, and {notes['kept']} uses of a kept server")
    print(f"{soak.kills.total()} kills: {dict(soak.kills)}")
    print(", ".join(f"{number} {name}" for name, number in damage.items()))
    return int(not finished or any(damage.values()))


if __name__ == "__main__":
    sys.exit(main())
