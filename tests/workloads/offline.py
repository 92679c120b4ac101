"""Runs a Python program, and ends it before it can look up a host or connect to one."""

import os
import runpy
import sys


def refuse_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        print(f"the program tried {event}{arguments}", file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(refuse_network)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
