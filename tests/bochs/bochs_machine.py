"""Linux on a CPU that Bochs emulates, which runs this machine's programs as qemu-user would.

qemu has no AVX-512, and Bochs emulates only whole PCs. So this boots one, with init.cc for its
first process, and talks to that through its disk. The PC has no network. Between requests it stands
still in Bochs's debugger, which Debian's build has.
"""

import contextlib
import enum
import os
import platform
import re
import select
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
KERNEL = HERE.parents[1] / "build/bochs/vmlinuz"
PACKAGES = "bochs bochs-term bochsbios vgabios cpio genisoimage isolinux syslinux-common"
LOADER = ["/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32"]

CPUS = {"avx512vnni": "corei7_icelake_u", "avx512": "corei7_skylake_x"}
"""For each target, a CPU of Bochs's for which it is the best."""

KERNEL_OPTIONS = [
    "console=ttyS0 quiet",
    # With xsavec, xsaves or pku, Linux finds Bochs's sizes of the saved registers wrong, and
    # silently turns AVX-512 off. With fsrm it hangs.
    "clearcpuid=xsavec,xsaves,pku,fsrm,erms",
    "LD_BIND_NOW=1",  # Lazy binding uses xsavec too, and crashes once a zmm register is in use.
    # The rest is for speed. Bochs runs erms's `rep movsb` and `rep stosb` one byte at a time.
    "GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x7fffffff"
    ":glibc.cpu.x86_rep_stosb_threshold=0x7fffffff",
    "mitigations=off cryptomgr.notests nokaslr init_on_alloc=0",
    "tsc_early_khz=50000",  # as `ips` below
]
CONFIGURATION = """
cpu: model={cpu}, ips=50000000, ignore_bad_msrs=1, reset_on_triple_fault=0
memory: guest=1024, host=1024
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/vgabios/vgabios.bin
display_library: term
clock: sync=none
speaker: enabled=0
sound: driver=dummy
ata0-master: type=disk, mode=flat, path=disk
ata1-master: type=cdrom, status=inserted, path=boot.iso
boot: cdrom
com1: enabled=1, mode=file, dev=console.txt
magic_break: enabled=1
log: bochs.txt
info: action=ignore
error: action=ignore
panic: action=fatal
"""
DISK_BYTES = 512 * 16 * 63 * 512  # whole cylinders
MOST_SECONDS = 900  # for the boot, or for one request
PROMPT = re.compile(rb"<bochs:\d+> $")

# As in init.cc.
Kind = enum.IntEnum("Kind", "PUT_FILE START FEED END_INPUT KILL", start=0)
REQUEST, REPLY = struct.Struct("3i"), struct.Struct("4i")
RUNNING = -1


class Reply(NamedTuple):
    pid: int
    status: int
    output: bytes
    errors: bytes


def missing():
    """Why no machine can start here, or None."""
    if platform.machine() != "x86_64":
        return "Bochs runs x86-64 programs, and this machine builds others"
    programs = map(shutil.which, ["bochs", "cpio", "genisoimage"])
    if not (all(programs) and all(map(os.path.exists, LOADER))):
        return f"needs Bochs: apt install {PACKAGES}"
    if not KERNEL.exists():
        return "needs a Linux kernel for Bochs: make build/bochs/vmlinuz"
    return None


class Machine:
    """A running Bochs. It boots as this is made."""

    def __init__(self, folder, process, disk):
        self._folder, self._process, self._disk = folder, process, disk
        self._lock = threading.Lock()
        self._copied = {}
        self._wait_for_prompt()
        self._continue()

    def _continue(self):
        self._process.stdin.write(b"continue\n")
        self._wait_for_prompt()

    def _wait_for_prompt(self):
        debugger, said = self._process.stdout, b""
        deadline = time.monotonic() + MOST_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if select.select([debugger], [], [], 1)[0]:
                said += debugger.read(1 << 16)
                if PROMPT.search(said):
                    return
            elif "Kernel panic" in self._logs():
                break
        self._process.kill()
        raise RuntimeError(f"Bochs gave no answer:\n{self._logs()}")

    def _logs(self):
        paths = sorted(self._folder.glob("*.txt"))
        return "\n".join(path.read_text(errors="replace")[-3000:] for path in paths)

    def ask(self, kind, pid=0, data=b""):
        """Runs the machine for one request."""
        with self._lock:
            os.pwrite(self._disk, REQUEST.pack(kind, pid, len(data)) + data, 0)
            self._continue()
            pid, status, output, errors = REPLY.unpack(os.pread(self._disk, REPLY.size, 0))
            data = os.pread(self._disk, output + errors, REPLY.size)
        return Reply(pid, status, data[:output], data[output:])

    def start(self, words):
        """Starts a program. The files that its words name go in first, with their libraries."""
        for path in filter(os.path.isfile, (word.rpartition("=")[2] for word in words)):
            if self._copy(path):
                needed = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
                for library in re.findall(r"(/.*) \(0x", needed):
                    self._copy(library)
        return self.ask(Kind.START, data=b"".join(os.fsencode(word) + b"\0" for word in words))

    def _copy(self, path):
        """Says whether the machine lacked the file as it is."""
        changed = os.stat(path).st_mtime_ns
        if self._copied.get(path) == changed:
            return False
        self.ask(Kind.PUT_FILE, data=os.fsencode(path) + b"\0" + Path(path).read_bytes())
        self._copied[path] = changed
        return True


class Relay(socketserver.BaseRequestHandler):
    """Runs the program of one run_in_bochs.py, on that process's descriptors."""

    def handle(self):
        words, descriptors, *_ = socket.recv_fds(self.request, 1 << 16, 3)
        with contextlib.ExitStack() as stack:
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            self.reply = self.server.machine.start(os.fsdecode(words).split("\0"))
            with contextlib.suppress(ConnectionError):
                self.relay(*descriptors)
            if self.reply.status == RUNNING:
                self.server.machine.ask(Kind.KILL, self.reply.pid)

    def relay(self, source, output, errors):
        """Returns when the program or the client has ended, or the program never will."""
        machine, client = self.server.machine, self.request
        has_input = True
        while True:
            for descriptor, data in [(errors, self.reply.errors), (output, self.reply.output)]:
                while data:
                    data = data[os.write(descriptor, data) :]
            if self.reply.status != RUNNING:
                client.send(b"%d" % os.waitstatus_to_exitcode(self.reply.status))
                return
            if not has_input:  # The machine's clock stands still, so only input wakes a program.
                os.write(errors, b"the program is asleep or deadlocked, and its input has ended\n")
                client.send(b"1")
                return
            if client in select.select([client, source], [], [])[0]:
                return
            data = os.read(source, 1 << 20)
            has_input = bool(data)
            self.reply = machine.ask(Kind.FEED if data else Kind.END_INPUT, self.reply.pid, data)


def _make_boot_cd(folder):
    cd = folder / "cd"
    cd.mkdir()
    for path in [KERNEL, *LOADER]:
        shutil.copy(path, cd)
    entry = f"kernel {KERNEL.name}\nappend initrd=initrd {' '.join(KERNEL_OPTIONS)}"
    (cd / "isolinux.cfg").write_text(f"default linux\nlabel linux\n{entry}\n")
    subprocess.run(["g++", "-O2", "-static", "-s", HERE / "init.cc", "-o", cd / "init"], check=True)
    for command in [
        "echo init | cpio --quiet --create --format=newc > initrd",
        "genisoimage -quiet -o ../boot.iso -b isolinux.bin -c boot.cat "
        "-no-emul-boot -boot-load-size 4 -boot-info-table .",
    ]:
        subprocess.run(command, shell=True, cwd=cd, check=True)


def _serve(target):
    """Boots, prints the socket's address, and serves until the standard input ends."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bochs-")))
        _make_boot_cd(folder)
        (folder / "bochsrc").write_text(CONFIGURATION.format(cpu=CPUS[target]))
        disk = stack.enter_context(open(folder / "disk", "w+b"))
        disk.truncate(DISK_BYTES)
        process = subprocess.Popen(
            ["bochs", "-q", "-f", "bochsrc"],
            cwd=folder,
            env={**os.environ, "TERM": "vt100"},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(open(folder / "stderr.txt", "w")),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        machine = Machine(folder, process, disk.fileno())
        server = socketserver.ThreadingUnixStreamServer(str(folder / "socket"), Relay)
        server.machine, server.daemon_threads = machine, True
        stack.enter_context(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        print(server.server_address, flush=True)
        sys.stdin.read()


@contextlib.contextmanager
def boot(target):
    """A machine whose best target is this one. Gives the words that run a program on it."""
    # Not a thread: opening an emulated library holds the GIL while it waits for the machine.
    command = [sys.executable, __file__, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        address = os.fsdecode(server.stdout.readline()).rstrip("\n")
        assert address, "the machine did not boot; its error is on stderr"
        yield [sys.executable, "-IS", str(HERE / "run_in_bochs.py"), address]


if __name__ == "__main__":
    _serve(sys.argv[1])
