"""Fetching compiled blocks in the background: from the cache, or else from a compiling process."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch

from stages.errors import one_line
from stages.features.compiling.cache import CompiledCache
from stages.features.compiling.convolutions import load_library
from stages.features.compiling.requests import CannotCompile, CompileRequest
from stages.runtime.private import load_compiled

CompiledBlock = Callable[[list[torch.Tensor]], list[torch.Tensor]]
"""It takes a block's weights and then a call's tensors, and gives the tensors of the result."""

NICENESS = 2
LOOK_SECONDS = 1
MAX_BUILDS = 32
"""A block whose plain arguments differ at every call must not keep the compiler busy for ever."""


class Builder:
    """Owns the queue of compile requests, the compiling process and the loaded compiled blocks.

    The model's thread makes requests. The builder's own thread sets their futures, while a further
    one waits for the cache's lock and for the compiling process.
    """

    def __init__(self, cache: CompiledCache) -> None:
        self._cache = cache
        self._requests: queue.Queue[tuple[CompileRequest, Future[CompiledBlock]]] = queue.Queue()
        self._waiting: list[tuple[CompileRequest, Future[CompiledBlock]]] = []
        self._loaded: dict[Path, CompiledBlock] = {}
        self._failures: dict[str, str] = {}
        self._builds = 0
        threading.Thread(target=self._serve, name="builder", daemon=True).start()

    @property
    def busy(self) -> bool:
        return bool(self._requests.unfinished_tasks)

    def wait(self) -> None:
        self._requests.join()

    def request(self, request: CompileRequest) -> Future[CompiledBlock]:
        future: Future[CompiledBlock] = Future()
        self._requests.put((request, future))
        return future

    def _serve(self) -> None:
        """Hand each block over as soon as the cache has it, whichever worker has built it."""
        building: threading.Thread | None = None
        while True:
            with contextlib.suppress(queue.Empty):
                timeout = LOOK_SECONDS if self._waiting else None
                self._waiting.append(self._requests.get(timeout=timeout))
                while True:
                    self._waiting.append(self._requests.get_nowait())
            self._waiting = [pair for pair in self._waiting if not self._settle(*pair)]
            if self._waiting and not (building and building.is_alive()):
                building = threading.Thread(target=self._build, name="compiler", daemon=True)
                building.start()

    def _settle(self, request: CompileRequest, future: Future[CompiledBlock]) -> bool:
        """Give False if the request must go on waiting."""
        failure = self._failures.get(request.kind)
        try:
            if code := self._cache.find(request):
                future.set_result(self._load(code, request))
            elif failure:
                future.set_exception(CannotCompile(failure))
            else:
                return False
        except Exception as error:
            future.set_exception(CannotCompile(one_line(error)))
        self._requests.task_done()
        return True

    def _build(self) -> None:
        """Build all that is missing once the lock is free, as the process is slow to start."""
        try:
            with self._cache.locked():
                untried = (r for r, _ in list(self._waiting) if r.kind not in self._failures)
                if missing := [request for request in untried if not self._cache.find(request)]:
                    reason = self._run_compiler(missing)
                    self._failures |= {r.kind: reason for r in missing if not self._cache.find(r)}
        except Exception as error:
            self._failures |= {request.kind: one_line(error) for request, _ in list(self._waiting)}

    def _run_compiler(self, requests: list[CompileRequest]) -> str:
        """Run the compiling process, and give the reason for any request that it leaves unbuilt."""
        self._builds += 1
        if self._builds > MAX_BUILDS:
            return "it was compiled for too many kinds of call already"
        with subprocess.Popen(
            [sys.executable, "-m", "stages.features.compiling.build"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # A model's own code is found through the path, too.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        ) as process:
            # It runs a little below the workers. At idle priority, it would never finish on a busy
            # server.
            os.setpriority(os.PRIO_PROCESS, process.pid, min(os.nice(0) + NICENESS, 19))
            printed = process.communicate(pickle.dumps((self._cache, requests)))[0]
        lines = printed.decode(errors="replace").splitlines()
        return lines[-1] if lines else f"the compiler exited with status {process.returncode}"

    def _load(self, code: Path, request: CompileRequest) -> CompiledBlock:
        if code not in self._loaded:
            if self._cache.convolutions.exists():
                load_library(self._cache.convolutions)
            index = request.outlines[0].device.index
            self._loaded[code] = load_compiled(str(code), -1 if index is None else index)
        return self._loaded[code]
