"""run_in_bochs.py SOCKET PROGRAM [ARGUMENT...]: runs a program on a machine of bochs_machine.py.

The program reads and writes this process's standard streams, and this process ends as it does.
"""

import os
import signal
import socket
import sys

address, *words = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as machine:
    machine.connect(address)
    socket.send_fds(machine, [b"\0".join(map(os.fsencode, words))], [0, 1, 2])
    status = int(machine.recv(16) or sys.exit("the emulated machine has stopped"))
if status < 0:
    signal.raise_signal(-status)
sys.exit(status)
