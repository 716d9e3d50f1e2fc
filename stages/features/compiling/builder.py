"""Fetching compiled blocks in the background: from the cache, or else from a compiling process."""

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
MAX_BUILDS = 32
"""A block whose plain arguments differ at every call must not keep the compiler busy for ever."""


class Builder:
    """Owns the queue of compile requests, the compiling process and the loaded compiled blocks.

    The model's thread makes requests. The builder's own thread serves them and sets their futures.
    """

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
        """Build what is missing. New requests join in, as the process is slow to start."""
        with self._cache.locked():
            while not self._requests.empty():
                waiting.append(self._requests.get())
            untried = (request for request, _ in waiting if request.kind not in self._failures)
            if missing := [request for request in untried if not self._cache.find(request)]:
                reason = self._run_compiler(missing)
                self._failures |= {r.kind: reason for r in missing if not self._cache.find(r)}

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
