"""Fetching kernels on a thread of its own: from the cache, or else from a compiling process."""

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
"""From a block's weights and then a call's tensors, to the tensors of its result."""

NICENESS = 2
MAX_BUILDS = 32
"""A block whose plain arguments differ at every call must not keep the compiler busy for ever."""


class Builder:
    def __init__(self, cache: CompiledCache) -> None:
        self._cache = cache
        self._requests: queue.Queue[tuple[CompileRequest, Future[CompiledBlock]]] = queue.Queue()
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
        while True:
            waiting = [self._requests.get()]
            try:
                if not self._cache.find(waiting[0][0]):
                    self._build_missing(waiting)
                for request, future in waiting:
                    if code := self._cache.find(request):
                        future.set_result(self._load(code, request))
                    else:
                        future.set_exception(CannotCompile(self._failures[request.kind]))
            except Exception as error:
                for _, future in waiting:
                    if not future.done():
                        future.set_exception(CannotCompile(one_line(error)))
            for _ in waiting:
                self._requests.task_done()

    def _build_missing(self, waiting: list[tuple[CompileRequest, Future[CompiledBlock]]]) -> None:
        """Also for the orders that come meanwhile, since the process takes long to start."""
        with self._cache.locked():
            while not self._requests.empty():
                waiting.append(self._requests.get())
            untried = (request for request, _ in waiting if request.kind not in self._failures)
            if missing := [request for request in untried if not self._cache.find(request)]:
                reason = self._run_compiler(missing)
                self._failures |= {r.kind: reason for r in missing if not self._cache.find(r)}

    def _run_compiler(self, requests: list[CompileRequest]) -> str:
        """Give the reason why an order that is still missing would be."""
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
            # A little below the workers. With only idle time, a busy server would never be done.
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
