"""torchrun with its store on loopback only: `python -m tests.parallel.loopback PORT ARGS`."""

import socket
import sys

from torch.distributed import TCPStore
from torch.distributed.run import main


def store_on_loopback(port):
    """torch would listen on every interface, but it reuses this server while it exists."""
    listener = socket.create_server(("127.0.0.1", port))
    port, descriptor = listener.getsockname()[1], listener.detach()
    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": descriptor}
    return TCPStore("127.0.0.1", port, is_master=True, **options)


if __name__ == "__main__":
    port, *arguments = sys.argv[1:]
    server = store_on_loopback(int(port)) if "--node-rank=0" in arguments else None
    main(["--master-addr=127.0.0.1", f"--master-port={port}", *arguments])
