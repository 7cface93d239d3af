"""Two real processes, four CPU devices each, on one mesh."""

import re
import socket

from tests.dispatch.children import output_of, start_python
from tests.dispatch.distributed_process import LAYOUTS


def free_loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


def test_two_processes_run_the_kernels_under_both_kinds_of_mesh():
    module, address = "tests.dispatch.distributed_process", free_loopback_address()
    processes = [
        start_python("-m", module, address, process_id, JAX_PLATFORMS="cpu", no_proxy="127.0.0.1")
        for process_id in "01"
    ]
    for output in output_of(*processes):
        checked = re.findall(r"checked (\w+)", output)
        assert checked == 2 * list(LAYOUTS) + 2 * ["experts"]
