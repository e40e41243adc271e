"""A real file system in a file, and what a power cut would leave of it.

The image file has only what the kernel has sent to the loop device, so a copy of the image lacks
all that is not yet synced.
"""

import os
import shutil
import subprocess
import threading
from contextlib import suppress


def make_disk(image, folder):
    """Return the shell command that mounts a new ext4 at `folder`, or None if none can be."""
    os.mkdir(folder)
    # With so long a commit interval, the kernel syncs nothing by itself for half a minute.
    mount = f"mount -o loop,commit=600 {image} {folder}"
    make = "PATH=$PATH:/usr/sbin:/sbin mkfs.ext4 -q -N 2048 -E lazy_itable_init=0"
    probe = f"truncate -s 8M {image}; {make} {image}; {mount}; umount {folder}"
    failed = subprocess.run(["unshare", "-m", "sh", "-ec", probe], capture_output=True).returncode
    return None if failed else mount


class PowerCuts:
    """Simulates power cuts, from within the process that writes to the disk.

    The files that survive cut number N are put in the folder `image-N`.
    """

    def __init__(self, image, folder):
        self._image, self._folder = image, folder
        self._count = 0
        self._lock = threading.RLock()
        self._fsync = os.fsync
        os.fsync = self._alone(os.fsync)

    def after_each_call(self, name, synced=()):
        """Simulate a power cut after each call of `os.<name>`."""
        call = getattr(os, name)

        def cutting(*arguments, **options):
            call(*arguments, **options)
            self.cut(synced)

        setattr(os, name, cutting)

    def cut(self, synced=()):
        """Simulate a power cut now, and return the folder with the files that survive it.

        The files in `synced` are flushed first, as the kernel may do by chance. ext4's own journal
        is committed too, so new files may be there and empty.
        """
        with self._lock:
            with open(os.path.join(self._folder, "commit"), "a") as file:
                print(file=file, flush=True)
                self._fsync(file.fileno())
            for path in synced:
                with suppress(FileNotFoundError), open(path) as file:
                    self._fsync(file.fileno())
            left, self._count = f"{self._image}-{self._count:03}", self._count + 1
            copy, mounted = shutil.copyfile(self._image, f"{left}.copy"), f"{left}.mounted"
            steps = f"mkdir {mounted}; mount -o loop {copy} {mounted}; cp -a {mounted} {left}"
            subprocess.run(["sh", "-ec", f"{steps}; umount {mounted}; rm {copy}"], check=True)
            return left

    def _alone(self, call):
        def locked(*arguments):
            with self._lock:
                return call(*arguments)

        return locked
