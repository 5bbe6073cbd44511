"""A small cluster on one machine: a MooseFS server, and nodes that each have their own mount.

Every machine is a set of namespaces with its own host name, process ids and network. Their only
links go to the file server, so nothing outside can be reached. It needs root and /dev/fuse.
"""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil

from support.clusters import with_system_programs
from support.watching import wait_until

SERVER_ADDRESS = "10.0.0.1"  # inside the namespaces; MooseFS refuses to serve on loopback
CACHE_SECONDS = 30  # as NFS's acdirmin
_CACHE_OPTIONS = [f"mfs{kind}cacheto" for kind in ("attr", "entry", "direntry", "negentry")]
_NAMESPACES = "--net", "--mount", "--uts", "--pid"


class Machine:
    def __init__(self, host_name):
        unshare = ["unshare", *_NAMESPACES, "--mount-proc", "--kill-child"]
        # The first process of a namespace must reap the orphans, which bash does while it waits.
        # It ends when its input closes, so no machine outlives a test that is killed.
        command = [*unshare, "bash", "-c", "cat; true"]
        self._outer = subprocess.Popen(command, stdin=subprocess.PIPE)
        self._started = []
        wait_until(lambda: psutil.Process(self._outer.pid).children(recursive=True)[1:])
        self.pid = psutil.Process(self._outer.pid).children()[0].pid
        self.run("hostname", host_name)
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *command, **options):
        # nsenter stops itself when its child is stopped, so a shell stands between them.
        shell = "sh", "-c", '"$@"; exit $?', "sh"
        words = ["nsenter", "--target", self.pid, *_NAMESPACES, "--", *shell, *command]
        process = subprocess.Popen(list(map(str, words)), env=with_system_programs(), **options)
        self._started.append(process)
        return process

    def run(self, *command):
        """Return the output of a command that must succeed."""
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output, _ = process.communicate()
        assert process.returncode == 0, f"{command} failed:\n{output}"
        return output

    def sees(self, path):
        """Give the path by which this process reaches that machine's `path`."""
        return Path(f"/proc/{self.pid}/root") / path.relative_to("/")

    def switch_off(self):
        """The kernel ends all of a namespace's processes and mounts with its first process."""
        self._outer.stdin.close()
        for process in *self._started, self._outer:
            process.wait(60)


def family_of(process):
    """Find the command that `Machine.start` has started, and all its descendants."""
    return psutil.Process(process.pid).children(recursive=True)[1:]


def send_signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Cluster:
    """Its machines have the file system at `shared`. For other processes that folder is empty."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._links = folder / "server", stack, {}
        self.shared = folder / "shared"
        self.shared.mkdir()
        self.server = self._machine("files")  # its own mount has no caches
        self.server.run("ip", "address", "add", SERVER_ADDRESS, "dev", "lo")
        self._daemons = self._start_daemons()
        self._mount(self.server, dict.fromkeys(_CACHE_OPTIONS, 0))
        wait_until(self._stores_bytes, every=0.2)

    def add_node(self, host_name, *, is_soft):
        """While its server is away, calls on a soft mount fail with EIO. On others they hang."""
        node, number = self._machine(host_name), len(self._links) + 2
        link, address = f"link{number}", f"10.0.0.{number}"
        ends = [link, "netns", self.server.pid, "type", "veth", "peer", "eth0", "netns", node.pid]
        subprocess.run(
            ["ip", "link", "add", *map(str, ends)], check=True, env=with_system_programs()
        )
        for machine, device, own, other in [
            (self.server, link, SERVER_ADDRESS, address),
            (node, "eth0", address, SERVER_ADDRESS),
        ]:
            machine.run("ip", "address", "add", own, "peer", other, "dev", device)
            machine.run("ip", "link", "set", device, "up")
        self._links[node] = link
        soft = {"mfstimeout": 2, "mfsioretries": 2} if is_soft else {}
        self._mount(node, dict.fromkeys(_CACHE_OPTIONS, CACHE_SECONDS) | soft)
        return node

    @contextlib.contextmanager
    def cutting_off(self, node):
        self.server.run("ip", "link", "set", self._links[node], "down")
        yield
        self.server.run("ip", "link", "set", self._links[node], "up")

    @contextlib.contextmanager
    def stalling(self):
        """The file server keeps its connections, and answers nothing."""
        daemons = [process for daemon in self._daemons for process in family_of(daemon)]
        send_signal(daemons, signal.SIGSTOP)
        yield
        send_signal(daemons, signal.SIGCONT)

    def _machine(self, host_name):
        machine = Machine(host_name)
        self._stack.callback(machine.switch_off)
        return machine

    def _start_daemons(self):
        folder = self._folder
        (folder / "disk").mkdir(parents=True)
        (folder / "metadata.mfs").write_text("MFSM NEW")
        (folder / "exports").write_text("* / rw,maproot=0:0\n")
        (folder / "disks").write_text(f"{folder / 'disk'}\n")
        common = {"WORKING_USER": "root", "NICE_LEVEL": 0, "DATA_PATH": folder}
        own = {
            "mfsmaster": {"EXPORTS_FILENAME": folder / "exports"},
            "mfschunkserver": {
                "HDD_CONF_FILENAME": folder / "disks",
                "MASTER_HOST": SERVER_ADDRESS,
                "MASTER_RECONNECTION_DELAY": 1,
            },
        }
        daemons = []
        for name, settings in own.items():
            config = folder / f"{name}.cfg"
            config.write_text("".join(f"{k} = {v}\n" for k, v in (common | settings).items()))
            with (folder / f"{name}.log").open("w") as log:
                daemons.append(self.server.start(name, "-f", "-c", config, stdout=log, stderr=log))
        wait_until(lambda: ":9421 " in self.server.run("ss", "--listening", "--tcp", "--numeric"))
        return daemons

    def _mount(self, machine, options):
        text = ",".join(f"{name}={value}" for name, value in (options | {"mfsnice": 0}).items())
        machine.run("mfsmount", self.shared, "-H", SERVER_ADDRESS, "-o", text)

    def _stores_bytes(self):
        return os.statvfs(self.server.sees(self.shared)).f_bavail > 0


@contextlib.contextmanager
def netfs_cluster(folder):
    assert os.geteuid() == 0 and Path("/dev/fuse").exists(), "this needs root and /dev/fuse"
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, stack)
