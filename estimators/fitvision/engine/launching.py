"""Forming a team: joining torchrun's processes, or starting one for each further device.

The calling process is its machine's first. The others are new interpreters that get their job
through a pipe, so a script needs no main guard and a notebook's classes work. They end when that
pipe closes, which it does however the caller ends.
"""

from __future__ import annotations

import atexit
import functools
import ipaddress
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import IO, Any
from urllib.parse import urlsplit

import torch
from torch import distributed as dist

from fitvision.engine.runtime import resolve_device
from fitvision.engine.team import Team

Job = Callable[[Team, torch.device], None]
_MEETING_TIME, _WAITING_TIME = timedelta(minutes=10), timedelta(hours=2)
_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from fitvision.engine.launching import follow; follow()"
)
_ONE_AT_A_TIME = threading.Lock()  # a process has one default group


class RankFailedError(RuntimeError):
    """Another process of a distributed run failed."""


@dataclass(frozen=True)
class Machines:
    """Launchers with equally many devices, which meet at the first one's ``tcp://`` address."""

    count: int = 1
    rank: int = 0
    url: str = "auto"

    @property
    def address(self) -> tuple[str, int]:
        with suppress(ValueError):
            parts = urlsplit(self.url)
            if parts.scheme == "tcp" and parts.hostname and parts.port:
                return parts.hostname, parts.port
        raise ValueError(
            f"Several machines need an address to meet at, and {self.url!r} is none. Give the "
            "first machine's, with a free port: --dist-url tcp://HOST:PORT."
        )


_MACHINES: ContextVar[Machines | None] = ContextVar("machines", default=None)


@contextmanager
def across(machines: Machines) -> Iterator[None]:
    """Have the fits inside the block train together with other machines' launchers."""
    token = _MACHINES.set(machines)
    try:
        yield
    finally:
        _MACHINES.reset(token)


def under_torchrun() -> bool:
    """Tell whether this is one of several processes that torchrun started, and not their worker."""
    started = all(name in os.environ for name in _OF_TORCHRUN) and os.environ["WORLD_SIZE"] != "1"
    in_main = threading.current_thread() is threading.main_thread()
    return started and in_main and multiprocessing.parent_process() is None


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _team() -> Team:
    on_host = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
    return Team(dist.get_rank(), dist.get_world_size(), on_host)


@contextmanager
def _on_loopback(wanted: bool) -> Iterator[None]:
    """Have the backends listen on the loopback interface alone."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")] if wanted else []
    unset = [v for v in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if v not in os.environ]
    os.environ.update(dict.fromkeys(unset, names[0]) if names else {})
    try:
        yield
    finally:
        for variable in unset:
            os.environ.pop(variable, None)


@functools.cache
def _torchrun_team(device: torch.device) -> Team:
    if not dist.is_initialized():
        with _on_loopback(os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]):
            dist.init_process_group(_backend(device), timeout=_WAITING_TIME)
            atexit.register(_leave)
            return _team()
    return _team()


@dataclass(frozen=True)
class _Seat:
    """All that a process needs to join. One machine meets in a ``file``, not at a port."""

    rank: int
    size: int
    device: torch.device
    threads: int
    machines: Machines
    file: str

    def _store(self) -> Any:
        if self.machines.count == 1:
            return dist.FileStore(self.file, self.size)
        host, port = self.machines.address
        listener = None
        if self.rank == 0:  # left to itself, the store would listen on every interface
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family).detach()
        return dist.TCPStore(
            host, port, self.size, self.rank == 0, _MEETING_TIME, master_listen_fd=listener
        )

    def _is_local(self) -> bool:
        if self.machines.count == 1:
            return True
        found = socket.getaddrinfo(*self.machines.address, type=socket.SOCK_STREAM)
        local, host = ipaddress.ip_address(found[0][4][0]).is_loopback, self.machines.address[0]
        if local and host not in ("localhost", found[0][4][0]):
            raise ValueError(
                f"{host} is a loopback address here, which other machines cannot reach. Put this "
                "machine's IP address in --dist-url."
            )
        return local

    @contextmanager
    def taken(self, ready: Callable[[], object] = bool) -> Iterator[Team]:
        """Join the team for one block. ``ready`` is called when only the meeting is left to do."""
        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            if self.device.type == "cuda":
                undo.enter_context(torch.cuda.device(self.device))
            undo.enter_context(_on_loopback(self._is_local()))
            undo.callback(setattr, sys, "excepthook", sys.excepthook)  # which joining replaces
            ready()
            dist.init_process_group(
                _backend(self.device),
                store=self._store(),
                rank=self.rank,
                world_size=self.size,
                timeout=_WAITING_TIME,
            )
            undo.callback(_leave)
            yield _team()


class _Follower:
    """A started process, as its launcher sees it."""

    def __init__(self, seat: _Seat, log: IO[bytes]) -> None:
        self.seat, self.log = seat, log
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, "OMP_NUM_THREADS": str(seat.threads)},
            start_new_session=True,  # Ctrl-C is for the launcher, which then stops the team
        )

    def brief(self, job: bytes) -> None:
        """Hand over the job, and wait until the process is ready to meet."""
        import cloudpickle

        assert self.process.stdin is not None and self.process.stdout is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(cloudpickle.dumps(self.seat))
            self.process.stdin.write(job)
            self.process.stdin.flush()
        if not self.process.stdout.read(1):
            raise self.failure()

    def failure(self) -> RankFailedError:
        code = self.process.wait()
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - 8000, 0))
        said = self.log.read().decode(errors="replace").strip()
        how = (
            f"was killed by signal {-code}"
            if code < 0
            else f"failed: {said.rpartition(chr(10))[2]}"
        )
        error = RankFailedError(f"Rank {self.seat.rank} on {self.seat.device} {how}")
        error.add_note(said)
        return error

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                assert pipe is not None
                pipe.close()


def follow() -> None:
    """Be a started process: read the job, join the team, and do it."""
    import cloudpickle

    reply = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")  # the launcher gives the same ones

    def end_with_launcher() -> None:
        os.read(0, 1)
        os._exit(1)

    with ExitStack() as seated:
        try:
            seat, job = (cloudpickle.load(sys.stdin.buffer) for _ in range(2))
            threading.Thread(target=end_with_launcher, daemon=True).start()
            job(seated.enter_context(seat.taken(lambda: reply.write(b"."))), seat.device)
        except BaseException:
            # Without leaving the team first, so that this process is gone before others notice.
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
    os._exit(0)


@contextmanager
def _watched(followers: Sequence[_Follower], on_gpus: bool) -> Iterator[None]:
    """Turn the lost connection that a follower's death causes into that follower's own error."""
    failed: list[_Follower] = []
    noticed, over = threading.Event(), threading.Event()

    def watch(follower: _Follower) -> None:
        if follower.process.wait() and not over.is_set():
            failed.append(follower)
            for other in followers:
                other.process.kill()
            noticed.set()
            if on_gpus:  # NCCL would wait for the dead one until its time is up
                with suppress(Exception):
                    dist.distributed_c10d._abort_process_group()

    for follower in followers:
        threading.Thread(target=watch, args=[follower], daemon=True).start()
    try:
        yield
    except RuntimeError as error:
        place = traceback.extract_tb(error.__traceback__)[-1].filename
        in_exchange = "distributed" in place or "autograd" in place
        if in_exchange and followers and noticed.wait(5):
            raise failed[0].failure() from None
        raise
    finally:
        over.set()


def _launch(devices: Sequence[torch.device], machines: Machines, job: Job) -> None:
    import cloudpickle

    gpus = [device for device in devices if device.type == "cuda"]
    if len(set(gpus)) != len(devices) and {device.type for device in devices} != {"cpu"}:
        raise ValueError(
            f"device lists {', '.join(map(str, devices))}. Give different CUDA devices, or 'cpu' "
            "once for each process."
        )
    if dist.is_initialized():
        raise ValueError("This process is already in a process group, so give it one device.")
    if sys.modules["__main__"].__name__ == "__mp_main__":  # a script, in a process that it spawned
        cloudpickle.register_pickle_by_value(sys.modules["__main__"])
    try:
        packed = cloudpickle.dumps(job) if len(devices) > 1 else b""
    except Exception as error:  # each object refuses in its own way
        raise TypeError(
            f"Several devices need a copy of the estimator and the data, which cannot be pickled "
            f"({error}). Use one device, or start the script with torchrun."
        ) from error
    first, size = machines.rank * len(devices), machines.count * len(devices)
    threads = max(1, torch.get_num_threads() // len(devices))
    with ExitStack() as stack:
        file = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
        own, *others = (
            _Seat(rank, size, device, threads, machines, file)
            for rank, device in enumerate(devices, first)
        )
        followers = []
        for seat in others:
            followers.append(_Follower(seat, stack.enter_context(tempfile.TemporaryFile())))
            stack.callback(followers[-1].end)
        for follower in followers:
            follower.brief(packed)
        team = stack.enter_context(own.taken())
        with _watched(followers, bool(gpus)):
            job(team, own.device)


def run(device: Any, job: Job) -> None:
    """Do ``job`` in each process that the ``device`` parameter and the launcher call for."""
    listed, machines = isinstance(device, list | tuple), _MACHINES.get() or Machines()
    if not listed and machines.count == 1 and under_torchrun():
        on_gpu = str(device) == "cuda" or (device == "auto" and torch.cuda.is_available())
        own = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else device)
        if own.type == "cuda":
            torch.cuda.set_device(own)
        job(_torchrun_team(own), own)
        return
    devices = [resolve_device(entry) for entry in (device if listed else [device])]
    if len(devices) == machines.count == 1:
        job(Team(), devices[0])
        return
    with _ONE_AT_A_TIME:
        _launch(devices, machines, job)
