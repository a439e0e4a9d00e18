"""Runs notebooks with papermill, in kernels of this very Python."""

import logging
import math
import os
import pickle
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from nbclient.exceptions import DeadKernelError
from papermill.exceptions import PapermillExecutionError

from audit_lib.errors import AuditError
from audit_lib.private import redact

logging.getLogger("papermill").setLevel(logging.ERROR)

_T = TypeVar("_T")
_START_S = 300
# A kernel waits while papermill's thread waits for its turn, which it does at every message.
_SWITCH_S = 0.0002
_JUPYTER = "__import__('audit_lib.engagement.jupyter', fromlist=['*'])."
_FORGET = "get_ipython().reset(); __import__('gc').collect()"


class _Manager(KernelManager):
    """A `python3` kernel that the user has registered may be another environment."""

    connected: Any = None

    @property
    def kernel_spec(self) -> KernelSpec:
        launch = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]
        launch.append("--log-level=CRITICAL")  # it logs its own shutdown as an error
        launch.append("--HistoryManager.hist_file=:memory:")
        return KernelSpec(argv=[sys.executable, *launch], language="python")

    def client(self, **options: Any) -> Any:
        """Papermill leaves its client open on a kernel that it did not start."""
        self.disconnect()
        self.connected = super().client(**options)
        return self.connected

    def disconnect(self) -> None:
        if self.connected:
            self.connected.stop_channels()
            self.connected = None


class Kernel:
    """It starts at once, in `folder`. Each notebook finds it without variables or history.

    Starting and importing take longer than most notebooks do, so those that leave nothing else
    behind can share one. With `warm`, it does the imports while it waits for the first.
    """

    def __init__(self, folder: Path, warm: bool = False) -> None:
        self._sockets = tempfile.TemporaryDirectory()
        self._used = False
        self._manager = _Manager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
        if os.name == "posix":  # no ports for parallel kernels to race for
            self._manager.transport = "ipc"
            self._manager.ip = str(Path(self._sockets.name, "kernel"))
        # ipykernel can hang in its last flush. It gets SIGTERM after half of this time.
        self._manager.shutdown_wait_time = 0.1 if warm else 1.5
        first = [f"--IPKernelApp.exec_lines={_JUPYTER}warm_up()"] if warm else []
        self._manager.start_kernel(cwd=str(folder), extra_arguments=first)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.disconnect()
        if self._manager.has_kernel:
            self._manager.shutdown_kernel()
        self._sockets.cleanup()

    def execute(self, notebook: Path, target: Path, parameters: Mapping[str, Any]) -> None:
        """The executed copy is kept at `target`, also when it fails."""
        if self._used:
            self._run(_FORGET, limit_s=_START_S)
        self._used = True
        try:
            papermill.execute_notebook(
                notebook,
                target,
                dict(parameters),
                kernel_name="python3",
                language="python",
                km=self._manager,
                progress_bar=False,
                request_save_on_cell_execute=False,
                start_timeout=_START_S,
            )
        except PapermillExecutionError as error:
            ours = error.ename in ("AuditError", "ParamsError")
            cause = redact(error.evalue if ours else f"{error.ename}: {error.evalue}")
            raise AuditError(
                f"{notebook.name} failed in cell {error.exec_count}. {cause}\n"
                f"The failed notebook is {target}"
            ) from None
        except DeadKernelError:
            raise AuditError(
                f"{notebook.name} failed: its kernel died, as it does when memory runs out.\n"
                f"The failed notebook is {target}"
            ) from None

    def call(self, work: Callable[[], _T]) -> _T | None:
        """What `work` gives in the kernel, or None if it fails there. Both must pickle."""
        path = Path(self._sockets.name, "call")
        path.write_bytes(pickle.dumps(work))
        answered = self._run(_JUPYTER + f"answer({str(path)!r})")
        return pickle.loads(path.read_bytes()) if answered else None

    def _run(self, code: str, limit_s: float = math.inf) -> bool:
        deadline = time.monotonic() + limit_s
        self._manager.disconnect()
        client = self._manager.blocking_client()
        try:
            client.execute(code, silent=True, allow_stdin=False, stop_on_error=False)
            while self._manager.is_alive():
                with suppress(Empty):
                    return bool(client.get_shell_msg(timeout=1)["content"]["status"] == "ok")
                if time.monotonic() > deadline:
                    raise TimeoutError("Timeout waiting for reply")
            return False
        finally:
            client.stop_channels()


@contextmanager
def side_by_side(
    kernels: Sequence[Kernel], tasks: Sequence[Callable[[Kernel], _T]]
) -> Iterator[Iterator[_T]]:
    """Does the tasks in the background, and gives their results as they come.

    The first kernel takes them from the start, and the others from the end. After a failure or an
    interrupt, none is begun.
    """
    waiting = deque(tasks)
    done: SimpleQueue[Any] = SimpleQueue()

    def work(kernel: Kernel) -> None:
        try:
            while task := next_for(kernel):
                done.put(task(kernel))
        finally:
            waiting.clear()
            done.put(done)

    def next_for(kernel: Kernel) -> Callable[[Kernel], _T] | None:
        with suppress(IndexError):
            return waiting.popleft() if kernel is kernels[0] else waiting.pop()
        return None

    usual = sys.getswitchinterval()
    with ThreadPoolExecutor(len(kernels) or 1) as pool:
        try:
            sys.setswitchinterval(_SWITCH_S)
            working = [pool.submit(work, kernel) for kernel in kernels]
            yield (result for _ in kernels for result in iter(done.get, done))
            for future in working:
                future.result()
        finally:
            waiting.clear()
            sys.setswitchinterval(usual)
