"""Hosts on one machine: each has its own network, name, project folder and sshd. An S3 server is their mirror.

Nothing here has a route to any other network. It imports no TensorFlow, so that a benchmark can use it too.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
HOME = "10.77.0.1"
MIRROR = "s3://bucket/runs"

STEPS = """
import os
import time
from pathlib import Path

import numpy as np

import expkit
from expkit.runtime import signals


def wait_while(name):
    with open("calls.log", "a") as file:
        file.write(f"{name} {os.getpid()}\\n")
    while os.path.exists(f"hold-{name}") and not signals.received():
        time.sleep(0.02)


@expkit.register("job")
def prepare(output: Path, /, raw: Path):
    wait_while("prepare")
    rng, labels = np.random.default_rng(int(raw.read_text())), np.arange(90) % 3
    np.save(output / "points.npy", (np.eye(3, 4)[labels] + 0.6 * rng.normal(size=(90, 4))).astype("float32"))
    (output / ".hidden").write_text("It counts too.")


@expkit.register("job")
def compare(output: Path, /, runs: list[Path]):
    wait_while("compare")
    return {"bytes": sum(file.stat().st_size for run in runs for file in run.glob("checkpoints/ckpt-20/*.index"))}
"""
TRAINING = """
import os
import time
from pathlib import Path

import numpy as np

import expkit
from expkit.data import ArraySource
from steps import wait_while


@expkit.register("dataset")
def prepared(path: Path):
    return ArraySource({"point": np.load(path), "label": np.arange(90) % 3}, ["a", "b", "c"])


@expkit.register("action", "hold", operating=True)
class Hold(expkit.Action):
    def __call__(self, results, control):
        time.sleep(float(os.environ.get("LAB_PAUSE", 0)))
        if control.step == 12:
            wait_while("train")
"""
FILES = {
    "training.py": TRAINING,
    "steps.py": STEPS,
    "raw.txt": "7",
    "prepare.gin": "import steps\nJob.function = @job.prepare\njob.prepare.raw = 'raw.txt'\n",
    "train.gin": f"""include '{ROOT}/tests/toy.gin'
import training
study.after = {{'POINTS': ('prepare.gin', 'points.npy')}}
Experiment.train_data = @dataset.prepared
dataset.prepared.path = %POINTS
Experiment.actions = [@action.hold]
sweep.grid = {{'LEARNING_RATE': [0.01, 0.02]}}
""",
    "compare.gin": """import steps
study.after_all = {'RUNS': 'train.gin'}
Job.function = @job.compare
job.compare.runs = %RUNS
""",
}


def why_impossible():
    """Returns None if this process can make a lab."""
    if missing := [
        name for name in ("unshare", "nsenter", "ip", "ssh", "ssh-keygen", "sshd") if not shutil.which(name)
    ]:
        return f"needs {missing[0]}"
    probe = "ip link add one type veth peer name two && ip link add lab type bridge && mount -t tmpfs none /run"
    tried = subprocess.run(["unshare", "--net", "--mount", "--uts", "sh", "-c", probe], capture_output=True)
    return "cannot make network namespaces" if tried.returncode else None


def write_project(folder, files=FILES):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send(processes, number=signal.SIGKILL):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


class Machine:
    """Namespaces that a process of ours holds open. `folder` is what it sees as the project."""

    def __init__(self, name, address, folder, project):
        self.name, self.address, self.folder = name, address, folder
        folder.mkdir(parents=True, exist_ok=True)
        script = 'hostname "$1" && mount --bind "$2" "$3" && mount -t tmpfs none /run && mkdir /run/sshd && echo && cat'
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", script, "sh", name, folder, project],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.pid, self._network = self._holder.pid, Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", f"--wdns={project}"]
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run([*self._enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def start(self, *command, **options):
        return subprocess.Popen([*self._enter, *map(str, command)], stdin=subprocess.DEVNULL, **options)

    def processes(self, word=""):
        """Returns the live processes in this machine's network whose command line has `word`."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found += [process] if word in " ".join(process.cmdline()) and is_alive(process) else []
        return found

    def calls(self, name):
        """Returns the process id of each call of the function or action `name` here."""
        lines = (self.folder / "calls.log").read_text().splitlines() if (self.folder / "calls.log").exists() else []
        return [int(line.split()[1]) for line in lines if line.startswith(name)]

    def close(self):
        while processes := self.processes():
            send(processes)
        self._holder.communicate()


class Lab(contextlib.ExitStack):
    """The commands run at `home`. Each of `hosts` has the project's data, and none of its code or configs."""

    def __init__(self, root, names=("alpha", "beta"), files=FILES):
        super().__init__()
        self.root, self.project, self._names, self._files, self._commands = root, root / "project", names, files, 0
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
            **{"AWS_ENDPOINT_URL": f"http://{HOME}:9000", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"},
            **{"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"},
            **{"TF_NUM_INTRAOP_THREADS": "1", "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(root / "cache")},
        }

    def __enter__(self):
        with contextlib.ExitStack() as unless_ready:
            unless_ready.push(self)
            write_project(self.project, self._files)
            self.home = self._machine("home", HOME, self.project)
            self.home.ip("link add lab type bridge", f"addr add {HOME}/24 dev lab", "link set lab up")
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": self.environment}
            self.home.start(sys.executable, "-m", "moto.server", "-H", HOME, "-p", "9000", **quiet)
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.root / "key"], check=True)
            (self.root / "known_hosts").write_text(f"* {(self.root / 'key.pub').read_text()}")
            self.hosts = [self._host(name, f"10.77.0.{number}") for number, name in enumerate(self._names, 2)]
            (self.root / "ssh_config").write_text(
                "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in self.hosts)
                + f"Host *\n  IdentityFile {self.root}/key\n  UserKnownHostsFile {self.root}/known_hosts\n"
            )
            bucket = f"import urllib.request as r; r.urlopen(r.Request('http://{HOME}:9000/bucket', method='PUT'))"
            until(lambda: time.sleep(0.3) or not self.home.start(sys.executable, "-Sc", bucket, **quiet).wait())
            unless_ready.pop_all()
        return self

    def _machine(self, name, address, folder):
        return self.enter_context(contextlib.closing(Machine(name, address, folder, self.project)))

    def _host(self, name, address):
        host = self._machine(name, address, self.root / name)
        write_project(host.folder, {name: text for name, text in self._files.items() if name.endswith(".txt")})
        self.home.ip(
            f"link add name {name} type veth peer name wire netns {host.pid}", f"link set dev {name} master lab up"
        )
        host.ip(f"addr add {address}/24 dev wire", "link set wire up")
        options = [f"ListenAddress={address}", f"HostKey={self.root}/key", f"AuthorizedKeysFile={self.root}/key.pub"]
        options += ["StrictModes=no", "PidFile=none", f"SetEnv=HOME={self.project} OPENBLAS_NUM_THREADS=1"]
        host.start(shutil.which("sshd"), "-D", "-f", os.devnull, *(f"-o{option}" for option in options))
        return host

    def start(self, *flags, timeout=10, is_local=False):
        """Starts expkit at home. The process has what it prints in the file `log`."""
        bindings = [
            f"dask.hosts={json.dumps([host.name for host in self.hosts])}",
            f"dask.ssh_options=['-F', '{self.root}/ssh_config']",
            f"dask.timeout={timeout}",
            "dask.environment=['AWS_*', 'NO_GCE_CHECK', 'TF_*', 'LAB_*']",
        ]
        flags += () if is_local else ("--gin_file=dask.gin", *(f"--gin_bindings={own}" for own in bindings))
        self._commands += 1
        with (log := self.root / f"command-{self._commands}.log").open("w") as file:
            command = [sys.executable, ROOT / "run.py", *flags]
            process = self.home.start(*command, stdout=file, stderr=file, env=self.environment)
        process.log = log
        return process

    def connect(self, host, is_connected=True):
        self.home.ip(f"link set dev {host.name} {'up' if is_connected else 'down'}")

    def scheduler(self):
        """Returns Dask's, which is the only node at home that is no ssh."""
        return [own for own in self.home.processes("expkit.engines.dask.node") if own.name() != "ssh"]

    def leftovers(self):
        return [own for machine in (self.home, *self.hosts) for own in machine.processes("expkit.engines.dask")]
