"""Reboots of test nodes, by a `RebootProgram` that slurmd really runs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

# slurmd runs it under the node's host name. Like `reboot`, it returns before the node goes down.
REBOOT_PROGRAM = 'echo >>{folder}/"$(/bin/hostname)"/reboots'


class Power:
    """Shuts one node down and boots it, each time that its `RebootProgram` has run.

    A thread of the test does that, so that the daemons stay the test's own children.
    """

    def __init__(self, folder, shut_down, boot):
        self._requests, self._shut_down, self._boot = folder / "reboots", shut_down, boot
        self._lock, self._watcher = threading.Lock(), None
        self._forget()

    @property
    def reboots(self):
        """How often Slurm has run the node's `RebootProgram` since the reset."""
        if self._watcher and self._watcher.done():
            self._watcher.result()  # raises what broke a boot
        return self._requests.stat().st_size

    def hold(self):
        """Keep the node down after its next shutdown, until `release`."""
        self._is_held = True

    def release(self):
        """End the hold. If the node is down, boot it and wait for that."""
        with self._lock:
            self._is_held = False
            self._boot_unless_held()

    def cycle(self):
        """Reboot the node without Slurm, as an administrator or a BMC would."""
        with self._lock:
            self._cycle()

    def reset(self, restore):
        """Forget reboots, holds and `on_boot`. Call `restore` if the node has been down."""
        with self._lock:
            if self.reboots or self.boots or self.is_down:
                restore()
            self._forget()

    @contextlib.contextmanager
    def watching(self):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            self._watcher = thread.submit(self._watch, stop)
            try:
                yield
            finally:
                stop.set()
        self._watcher.result()

    def _watch(self, stop):
        while not stop.wait(0.1):
            with self._lock:
                if (reboots := self.reboots) > self._handled:
                    self._handled = reboots
                    self._cycle()

    def _cycle(self):
        self._shut_down()
        self.is_down = True
        self._boot_unless_held()

    def _boot_unless_held(self):
        if self.is_down and not self._is_held:
            self.on_boot()
            self._boot()
            self.is_down = False
            self.boots += 1

    def _forget(self):
        self._requests.write_text("")
        self.boots = self._handled = 0  # `boots` counts those that are complete, whoever asked
        self.is_down = self._is_held = False
        self.on_boot = lambda: None  # what a boot does to the hardware, before any daemon starts
