"""Hosts as network namespaces on one bridge, and partitions as nftables rules. None of them has a route out."""

import ctypes
import functools
import os
import shutil
import subprocess
from pathlib import Path

from support.harness import DEADLINE

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


@functools.cache
def obstacle():
    """Why these tests cannot run here, if they cannot."""
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool, path=_PATH)]:
        return f"needs {', '.join(missing)}: install iproute2, nftables and util-linux"
    probe = "ip link add br0 type bridge && ip link add type veth && nft add table inet elf"
    result = subprocess.run(
        ["unshare", "--net", "--mount", "sh", "-c", probe], capture_output=True, text=True, env={"PATH": _PATH}
    )
    return f"cannot make a network namespace, which takes root: {result.stderr.strip()}" if result.returncode else None


class Namespace:
    """It lasts as long as a process that ends with ours, so nothing is ever left behind."""

    def __init__(self):
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "unshare failed"
        self.pid = self._holder.pid

    def run(self, command, lines):
        arguments = ["nsenter", f"--net=/proc/{self.pid}/ns/net", *command.split()]
        subprocess.run(arguments, input="\n".join(lines), text=True, check=True, timeout=DEADLINE, env={"PATH": _PATH})

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Network:
    """Each host also has an interface that leads nowhere, as Docker leaves one."""

    def __init__(self, folder, names, ipv6=False):
        self._family, self._hosts_file = "ip6" if ipv6 else "ip", folder / "hosts"
        self.addresses = {name: f"fd00::{n}" if ipv6 else f"10.0.0.{n}" for n, name in enumerate(names, 1)}
        self._switch, self._hosts = Namespace(), {name: Namespace() for name in names}
        wiring = ["link add br0 up type bridge mcast_snooping 0"]
        for n, host in enumerate(self._hosts.values()):
            wiring += [f"link add p{n} up master br0 type veth peer name eth1 netns {host.pid}"]
        self._switch.run("ip -batch -", wiring)
        for name, host in self._hosts.items():
            own = f"{self.addresses[name]}/64 nodad" if ipv6 else f"{self.addresses[name]}/24"
            decoy = ["link add eth0 up type bridge", "address add 172.17.0.1/16 dev eth0"]
            host.run("ip -batch -", ["link set lo up", *decoy, f"address add {own} dev eth1", "link set eth1 up"])
        lines = [f"{address} {name}.test" for name, address in self.addresses.items()]
        self._hosts_file.write_text("\n".join(["127.0.0.1 localhost", "127.0.1.1 myself.test", *lines, ""]))

    def entrance(self, name):
        """An action that moves its process to that host."""
        return functools.partial(_enter, self._hosts[name].pid, self._hosts_file)

    def cut(self, these, those):
        """From now on packets between the two sets vanish on arrival, so that no sender gets an error."""
        for side, other in ((these, those), (those, these)):
            sources = ", ".join(self.addresses[name] for name in other)
            rule = f"type filter hook input priority 0; {self._family} saddr {{ {sources} }} drop;"
            for name in side:
                self._hosts[name].run("nft -f -", [f"table inet elf {{ chain input {{ {rule} }}; }}"])

    def heal(self):
        for host in self._hosts.values():
            host.run("nft -f -", ["flush ruleset"])

    def close(self):
        for namespace in (*self._hosts.values(), self._switch):
            namespace.close()


def _enter(pid, hosts_file, actor):
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result):
        assert result == 0, os.strerror(ctypes.get_errno())

    with Path(f"/proc/{pid}/ns/net").open() as namespace:
        check(libc.setns(namespace.fileno(), _CLONE_NEWNET))
    check(libc.unshare(_CLONE_NEWNS))
    check(libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))
    check(libc.mount(os.fsencode(hosts_file), b"/etc/hosts", None, _MS_BIND, None))
