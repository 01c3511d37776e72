"""A network and mounts of this process's own, which the kernel removes however it ends.

The process first leaves the machine's network and mount namespaces. Everything after that, the
bridge included, is made inside its new ones, from which no route leads out.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack

CLIENTS = "clients"
"""The host that this process is. It holds the bridge."""

_CLONE_NEWNS = 0x00020000
_CLONE_NEWNET = 0x40000000
_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"

# Packets are dropped where they arrive, so that their sender gets no error, as on a real network.
_RULES = """
table ip chaos {
    set unheard { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @unheard drop; }
}
"""


def obstacle():
    """Why namespaces cannot be made here, or `None` if they can."""
    if os.geteuid():
        return "network namespaces need root"
    for tool in ("ip", "nft", "unshare", "nsenter", "mkfs.ext4"):
        if not shutil.which(tool, path=_PATH):
            return f"{tool} is not installed"
    if not os.path.exists("/dev/loop-control"):
        return "there are no loop devices"
    try:
        run_tool("unshare", "--net", "--mount", "nft", "-f", "-", feed=_RULES)
    except OSError as error:
        return str(error)
    return None


class Namespaces:
    """A context manager with a network namespace for each of `hosts`.

    The process never returns to the machine's network, so it must be one made for the purpose.
    """

    def __init__(self, folder, hosts):
        self._folder = folder
        self.addresses = {host: f"10.77.0.{n}" for n, host in enumerate([CLIENTS, *hosts], 1)}
        self._deafened = set()
        self._mounts = ExitStack()

    def __enter__(self):
        assert len(os.listdir("/proc/self/task")) == 1, "other threads would stay outside"
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "cannot make namespaces")
        run_tool("mount", "--make-rprivate", "/")
        with ExitStack() as on_failure:
            on_failure.push(self)
            for host, address in self.addresses.items():
                if host == CLIENTS:
                    run_tool("ip", "link", "add", "name", "lan", "type", "bridge")
                else:
                    self._plug_in(host)
                commands = f"link set lo up\naddr add {address}/24 dev lan\nlink set lan up\n"
                run_tool(*self.prefix(host), "ip", "-batch", "-", feed=commands)
                run_tool(*self.prefix(host), "nft", "-f", "-", feed=_RULES)
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        self._mounts.close()

    def prefix(self, host):
        """The command that runs another on a host."""
        return () if host == CLIENTS else ("nsenter", f"--net={self._handle(host)}")

    def drop(self, senders, receivers):
        """Lose every packet from any of `senders` to any of `receivers`."""
        unheard = ", ".join(self.addresses[sender] for sender in senders)
        for receiver in receivers:
            self._deafened.add(receiver)
            run_tool(*self.prefix(receiver), "nft", f"add element ip chaos unheard {{ {unheard} }}")

    def mend(self):
        while self._deafened:
            run_tool(*self.prefix(self._deafened.pop()), "nft", "flush set ip chaos unheard")

    def _handle(self, host):
        return self._folder / f"{host}.net"

    def _plug_in(self, host):
        handle = self._handle(host)
        handle.touch()
        self._mounts.callback(handle.unlink)
        run_tool("unshare", f"--net={handle}", "true")
        self._mounts.callback(run_tool, "umount", "--lazy", handle)
        run_tool("ip", "link", "add", "name", host, "type", "veth", "peer", "lan", "netns", handle)
        run_tool("ip", "link", "set", "dev", host, "master", "lan", "up")


def run_tool(*command, feed=""):
    environment = {**os.environ, "PATH": _PATH}
    done = subprocess.run(command, input=feed, text=True, capture_output=True, env=environment)
    if done.returncode:
        raise OSError(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip()}")
