"""A file system of its own for each host, which can be made full. Only the chaos run's own processes see them."""

import os
import shutil
import subprocess
import sys

_INSIDE = "CHAOS_HAS_NAMESPACE"
_ROOMY_BYTES = 2 << 30  # a tmpfs takes only the memory that its files need


def enter_namespace():
    """Start this program again in a mount namespace of its own, so that no mount outlives it, even if it is killed."""
    if not os.environ.pop(_INSIDE, None):
        unshare = ["unshare", "--map-root-user", "--mount"]
        if subprocess.run([*unshare, "true"], check=False).returncode:
            sys.exit("a disk cannot be filled without user namespaces; name the other faults with --only")
        os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


class Disk:
    """A tmpfs at `folder`. It is filled by shrinking it to what it holds, so the kernel itself refuses the writes."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        self._mount(f"mode=700,size={_ROOMY_BYTES}").check_returncode()

    def fill(self, room):
        """Leave so many bytes free. What is deleted afterwards makes room again, as on any disk."""
        for _ in range(100):  # it is refused if the files have grown past the new size meanwhile
            size = max(shutil.disk_usage(self._folder).used + room, 1)  # 0 would mean no limit
            if not (done := self._mount(f"remount,size={size}")).returncode:
                break
        done.check_returncode()

    def free(self):
        self._mount(f"remount,size={_ROOMY_BYTES}").check_returncode()

    def unmount(self, keep):
        """With `keep`, what it holds stays in the folder."""
        copy = self._folder.with_suffix(".kept")
        try:
            if keep:
                subprocess.run(["cp", "--archive", self._folder, copy], check=True)
        finally:
            subprocess.run(["umount", "--lazy", self._folder], check=True)
        if keep:
            copy.replace(self._folder)

    def _mount(self, options):
        command = ["mount", "--options-mode=ignore", "-t", "tmpfs", "-o", options, "chaos", self._folder]
        return subprocess.run(command, capture_output=True, check=False)
