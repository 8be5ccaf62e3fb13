"""A backend that lives in a worker process, and is restarted when that process is lost."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from parity.backends import guards, launch
from parity.backends.base import Job, Outcome, Partial, misfit
from parity.backends.batch import Answers, Batch
from parity.backends.calls import describe_call, source_of
from parity.backends.mailbox import Mailbox
from parity.backends.process import Message, WorkerProcess
from parity.backends.target import Target
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.errors import SetupError
from parity.core.formats import FP32
from parity.core.labels import Detail, Label
from parity.cublas import log as cublas_log
from parity.numerics.tensors import torch_dtype
from parity.ops import OPS
from parity.ops.matmul.case import Matmul
from parity.sweep.functions import Pickled
from parity.worker.source import CONTEXT_LOST

START_SECONDS = 300
_USUAL_OPTIONS = {
    "verbose": False,
    "one_by_one": False,
    "marks": 0,  # where the worker sets a byte for each call that has ended, if anywhere
    "seconds": math.inf,
}


class FrameworkBackend:
    def __init__(
        self, spec: BackendSpec, target: Target, timeout: float, before_waiting: Callable[[], None]
    ) -> None:
        """`before_waiting` is called before it waits for a lost worker's successor."""
        self.spec, self.device, self.timeout = spec, target.device, timeout
        self._before_waiting = before_waiting
        self.restart_seconds = 0.0  # spent so far on waiting for such successors
        self.info: dict[str, Any] = {"kind": spec.kind, "fidelity": target.fidelity(spec)}
        self._mailbox = Mailbox(self.device)
        self._process: WorkerProcess | None = None
        self._unanswered = False
        self._opened: Message | None = None  # the mailbox as this process knows it
        self._spawn()

    def wait_until_ready(self) -> None:
        self._expect_ok()
        # A user's function need not take fp32, so only the frameworks are measured.
        measured = self._measure_settings() if self.spec.traits.is_framework else {}
        self._send({"do": "describe"})
        described = self._expect_ok()
        described["settings"] |= measured
        if self.spec.transpose:
            described["settings"]["transpose"] = self.spec.transpose
        self.info |= described | {"variables": launch.numeric_variables(self.spec)}

    def sources(self) -> dict[str, str]:
        """Digests of the files that a user's function runs."""
        self._send({"do": "sources"})
        return dict(self._expect_ok()["sources"])

    def submit(self, job: Job | Partial, *, verbose: bool = False) -> None:
        assert isinstance(job, Job)
        call = describe_call(job.case, self.spec, self.device)
        self._make_room(call["bytes"])
        self._job = job
        guards.lay_out(call, self._mailbox.bytes, job.buffers)
        self._request([call], verbose=verbose)

    def collect(self) -> Outcome:
        job, reply = self._job, self._replies()[0]
        del self._job
        outcome = _outcome(job.case, reply)
        outcome = with_observed(job.case, outcome)
        if outcome.status != "ok" or outcome.defect:
            return outcome
        wanted = self._calls[0]["result"]
        output = self._mailbox.slot(wanted["at"], wanted["bytes"], torch_dtype(job.case.out_dtype))
        left = job.case, self._calls[0], self._mailbox.bytes, job.buffers
        guards.undo_output(*left)
        return replace(outcome, output=output.view(job.whole), defect=guards.damage(*left))

    def submit_batch(self, batch: Batch, *, one_by_one: bool = False) -> None:
        self._make_room(len(batch.memory) + len(batch.calls))
        self._mailbox.bytes[: len(batch.memory)] = batch.memory
        marks = len(batch.memory) if self.device == "cuda" else 0
        if marks:
            self._marks(batch).zero_()
        calls: list[Message] = []
        for index, (case, call) in enumerate(zip(batch.cases, batch.calls, strict=True)):
            if not index or case is not batch.cases[index - 1]:
                source = source_of(case, self.spec, self.device)
            calls.append({**call, "source": source})
        self._request(calls, one_by_one=one_by_one, marks=marks, seconds=batch.seconds)

    def collect_batch(self, batch: Batch) -> Answers:
        replies = self._replies()
        crash = next((each for each in replies.values() if each["status"] == "crash"), None)
        if crash and self.device == "cuda" and len(batch.calls) > 1:
            replies = self._with_culprit(batch, crash)
        outcomes = {index: _outcome(batch.cases[index], each) for index, each in replies.items()}
        for index, defect in batch.damage(self._mailbox.bytes).items():
            if (outcome := outcomes.get(index)) and outcome.status == "ok":
                outcomes[index] = replace(outcome, defect=outcome.defect or defect)
        return Answers(outcomes, self._mailbox.bytes)

    def _with_culprit(self, batch: Batch, crash: Message) -> dict[int, Message]:
        """A GPU reports a fault late, so the batch runs again, with a wait after each call.

        A read out of bounds may not crash twice. Then it was the first call that left no mark.
        """
        culprit = crash["reached"]
        if crash["detail"][0] == CONTEXT_LOST:
            culprit = min(culprit, int(self._marks(batch).count_nonzero()))
        self.submit_batch(batch, one_by_one=True)
        again = self._replies()
        return again if self._process is None else again | {culprit: crash}

    def _marks(self, batch: Batch) -> torch.Tensor:
        return self._mailbox.bytes[len(batch.memory) :][: len(batch.calls)]

    @property
    def is_busy(self) -> bool:
        return bool(self._process and self._process.is_busy)

    def _make_room(self, size: int) -> None:
        if self._unanswered:  # an earlier request was abandoned, and its reply is still due
            self._replies()
        if self._process is None:
            began = time.monotonic()
            self._spawn()
            self._before_waiting()
            self._expect_ok()
            self.restart_seconds += time.monotonic() - began
        self._mailbox.reserve(size)

    def _request(self, calls: list[Message], **options: object) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        request = {"do": "compute", "calls": calls, **_USUAL_OPTIONS, **options}
        if self._opened is not self._mailbox.shared:
            request["shared"] = self._opened = self._mailbox.shared
        self._calls, self._unanswered = calls, True
        self._send(request)

    def _replies(self) -> dict[int, Message]:
        """By the call's index. If the request failed as a whole, one call takes the blame."""
        assert self._process is not None
        reply = self._process.receive(self.timeout)
        self._unanswered = False
        replies = (
            dict(enumerate(reply["replies"])) if "replies" in reply else {reply["reached"]: reply}
        )
        if any(map(_spoils_worker, replies.values())):
            self._process.kill()
            self._process = None
        self._mailbox.free_outgrown()
        return replies

    def close(self) -> None:
        if self._process:
            self._process.kill()
        self._mailbox.close()

    def _spawn(self) -> None:
        python, env = launch.interpreter(self.spec), launch.environment(self.spec)
        try:
            self._process = WorkerProcess(python, env, self._mailbox.file)
        except OSError as error:
            raise self._cannot_start(error.strerror or str(error)) from None
        self._opened = None
        settings = asdict(self.spec) | {"signatures": [op.signature for op in OPS.values()]}
        if isinstance(self.spec.function, Pickled):
            settings |= {"pickled": self.spec.function.code.hex(), "path": list(map(str, sys.path))}
        self._send({"kind": self.spec.kind, "device": self.device, "settings": settings})

    def _send(self, message: Message) -> None:
        assert self._process is not None
        self._process.send(message)

    def _expect_ok(self) -> Message:
        assert self._process is not None
        reply = self._process.receive(START_SECONDS)
        if reply.pop("status") != "ok":
            raise self._cannot_start(str(Detail(*reply["detail"])))
        return reply

    def _cannot_start(self, why: str) -> SetupError:
        sentence = why if why.endswith((".", "?")) else f"{why}."
        is_full = self.device == "cuda" and "out of memory" in why
        advice = "Check nvidia-smi for other programs" if is_full else self.spec.traits.how_to_mend
        return SetupError(
            f"backend {self.spec.name!r} cannot start under {launch.interpreter(self.spec)}: "
            f"{sentence}\n{advice}."
        )

    def _measure_settings(self) -> dict[str, Any]:
        """The settings in effect, shown by a product whose operand TF32 cannot hold."""
        a = torch.full((256, 256), 1 + 2**-13, device=self.device)
        job = Job.of(Matmul(256, 256, 256, FP32, FP32), {"a": a, "b": torch.eye(256).to(a)})
        timeout, self.timeout = self.timeout, START_SECONDS
        outcome, settings = self._small_product(job), {}  # this call may be what loads cuBLAS
        if a.is_cuda:
            # It goes to cuBLASLt, which has a workspace of its own. Not every build can make it.
            biased = Matmul(256, 256, 256, FP32, FP32, "linear", addend=(256,))
            self.submit(Job.of(biased, {"a": a, "b": a, "c": a[0]}), verbose=True)
            settings["bias_workspace"] = cublas_log.read_workspace_limit(self.collect().log)
            outcome = self._small_product(job, verbose=True)
            assert outcome.output is not None
            settings["workspace"] = cublas_log.read_workspace_limit(outcome.log)
            settings["tf32"] = bool((outcome.output == 1).all())
        self.timeout = timeout
        return settings

    def _small_product(self, job: Job, *, verbose: bool = False) -> Outcome:
        self.submit(job, verbose=verbose)
        if (outcome := self.collect()).output is None:
            raise self._cannot_start(f"a small fp32 product failed: {outcome.detail}")
        return outcome


def with_observed(case: Case, outcome: Outcome) -> Outcome:
    if outcome.kernel:  # cuBLAS did only a part of that
        return outcome
    # A gradient's product is the second in the log, and an addend's gradient has none.
    gemms = cublas_log.read_gemms(outcome.log)[bool(case.grad) :]
    return replace(outcome, observed=gemms[-1]) if gemms else outcome


def _spoils_worker(reply: Message) -> bool:
    if reply["status"] == "error":
        return "memory" in " ".join(reply["detail"]).lower()
    return reply["status"] in ("crash", "timeout")


def _outcome(case: Case, reply: Message) -> Outcome:
    """All but the output."""
    seconds = reply.get("seconds", 0.0)
    if "detail" in reply:
        refused = reply.get("refused", False)
        return Outcome(reply["status"], Detail(*reply["detail"]), refused=refused, seconds=seconds)
    if role := reply.get("reshaped"):
        return Outcome("ok", defect=Detail(Label.OPERAND_CHANGED, f"the call reshaped {role}"))
    defect = misfit(case, reply["shape"], reply["dtype"])
    return Outcome("ok", defect=defect, log=reply["log"], kernel=reply["kernel"], seconds=seconds)
