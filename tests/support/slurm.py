"""A real Slurm with one node, on loopback, that runs as the current user."""

import contextlib
import getpass
import itertools
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import environment, free_port, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
FirstJobId={first_job}
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits for its old credential to expire.
AuthInfo=socket={home}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=usual Nodes=localhost Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=requeues Nodes=localhost PriorityTier=1 PreemptMode=REQUEUE
PartitionName=cancels Nodes=localhost PriorityTier=1 PreemptMode=CANCEL
PartitionName=graceful Nodes=localhost PriorityTier=1 PreemptMode=CANCEL GraceTime=120
"""
_FIRST_JOBS = itertools.count(1000, 10)
"""Jobs of several clusters run at once, and the recipe takes their ports from their IDs."""


class Slurm:
    def __init__(self, home):
        self.variables = {**environment(), "SLURM_CONF": f"{home}/slurm.conf"}

    def __call__(self, *command, **options):
        done = subprocess.run(
            list(map(str, command)), env=self.variables, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))


@contextlib.contextmanager
def running():
    # Not in pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        values = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
        values |= {"home": home, "ports": [free_port(), free_port()]}
        values["first_job"] = next(_FIRST_JOBS)
        Path(home, "slurm.conf").write_text(CONFIGURATION.format(**values))
        Path(home, "munge.key").write_bytes(os.urandom(64))
        slurm = Slurm(home)

        def start(*command):
            log = stack.enter_context(Path(home, f"{command[0]}.log").open("w"))
            daemon = subprocess.Popen(command, env=slurm.variables, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until(Path(home, "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: slurm("sinfo", "-h", "-p", "usual", "-o", "%T") == "idle", 60)
        try:
            yield slurm
        finally:
            for job in slurm("squeue", "-h", "-o", "%i").split():
                subprocess.run(["scancel", "--full", "--signal=KILL", job], env=slurm.variables)
            wait_until(lambda: not slurm("squeue", "-h"))
