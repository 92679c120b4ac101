"""The far end of a job's TCP connection, outside the job. Usage: peer.py send|receive|ask|idle"""

import os
import socket
import sys
import time

with socket.socket(socket.AF_UNIX) as server:
    server.bind("peer.sock")
    server.listen()
    connection = socket.socket(fileno=socket.recv_fds(server.accept()[0], 1, 1)[1][0])

role, end = sys.argv[1], time.monotonic() + float(os.environ["QUIET_SECONDS"])
while time.monotonic() < end:
    if role == "send":
        connection.sendall(bytes(100_000))
    if role == "ask":
        connection.sendall(b"?")
        connection.recv(20_000, socket.MSG_WAITALL)
    if role == "receive":
        connection.recv(100_000)
    time.sleep(0.1)
while role == "receive" and connection.recv(1 << 20):
    pass
