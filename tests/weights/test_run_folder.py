import logging
import os
import signal
import subprocess
import sys

import pytest

from frcnn.utils.errors import UserError
from frcnn.weights.run_folder import RunFolder, require_free
from tests.helpers import ROOT

HOLDER = """
import os, pathlib, sys
from frcnn.weights.run_folder import RunFolder
with RunFolder(pathlib.Path(sys.argv[1])).claimed():
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_that_outlives_a_killed_run_does_not_keep_it_locked(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        worker = int(holder.stdout.readline())
        with pytest.raises(UserError, match="Another training is using"), RunFolder(tmp_path).claimed():
            pass
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        with RunFolder(tmp_path).claimed():
            os.kill(worker, 0)  # raises if it has ended


def test_one_process_cannot_hold_a_folder_twice_and_a_failed_start_leaves_it_free(tmp_path):
    with RunFolder.create(tmp_path, "run") as run, pytest.raises(UserError, match="Another"), run.claimed():
        pass
    require_free(tmp_path)


def test_the_log_spells_out_control_codes(tmp_path):
    with RunFolder(tmp_path).claimed() as run:
        logging.getLogger("frcnn.data").info("Classes:\n%s", "\x1b[2J猫\r\x9b\udcff")
    assert run.log.read_bytes().decode().splitlines()[1] == r"\x1b[2J猫\r\x9b\udcff"
