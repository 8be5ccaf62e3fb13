"""A backend that lives in a worker process, and is restarted when that process is lost."""

from dataclasses import asdict
from typing import Any

import torch

from parity.backends import launch
from parity.backends.base import Job, Outcome, Partial, misfit
from parity.backends.calls import describe_call
from parity.backends.mailbox import Mailbox
from parity.backends.process import Message, WorkerProcess
from parity.backends.target import Target
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.errors import SetupError
from parity.core.formats import FP32
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.cublas import log as cublas_log
from parity.numerics.tensors import bits, torch_dtype

START_SECONDS = 300


class FrameworkBackend:
    def __init__(self, spec: BackendSpec, target: Target, timeout: float) -> None:
        self.spec, self.device, self.timeout = spec, target.device, timeout
        self.info: dict[str, Any] = {"kind": spec.kind, "fidelity": target.fidelity(spec)}
        self._mailbox = Mailbox(self.device)
        self._process: WorkerProcess | None = None
        self._job: Job | None = None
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

    def submit(self, job: Job | Partial, *, verbose: bool = False) -> None:
        assert isinstance(job, Job)
        if self._job is not None:  # an earlier job was abandoned, and its reply is still due
            self.collect()
        if self._process is None:
            self._spawn()
            self._expect_ok()
        request = describe_call(job.case, self.spec.transpose)
        request.update(do="compute", verbose=verbose)
        self._mailbox.reserve(request["result"]["at"] + request["result"]["bytes"])
        self._slots = {
            role: self._mailbox.slot(slot["at"], slot["bytes"], job.buffers[role].dtype)
            for role, slot in request["operands"].items()
        }
        for role, slot in self._slots.items():
            slot.copy_(job.buffers[role])
        if self.device == "cuda":
            torch.cuda.synchronize()
        if self._opened is not self._mailbox.shared:
            request["shared"] = self._opened = self._mailbox.shared
        self._job, self._request = job, request
        self._send(request)

    def collect(self) -> Outcome:
        assert self._process is not None and self._job is not None
        reply, job, self._job = self._process.receive(self.timeout), self._job, None
        detail = Detail(*reply.get("detail", ()))
        out_of_memory = "memory" in str(detail).lower()
        if reply["status"] in ("crash", "timeout") or (
            reply["status"] == "error" and out_of_memory
        ):
            self._process.kill()
            self._process = None
        self._mailbox.free_outgrown()
        if detail:
            return Outcome(reply["status"], detail)
        if role := reply.get("reshaped"):
            return Outcome("ok", defect=Detail(Label.OPERAND_CHANGED, f"the call reshaped {role}"))

        self.log: str = reply["log"]
        # A gradient's product is the second in the log, and an addend's gradient has none.
        gemms = cublas_log.read_gemms(self.log)[bool(job.case.grad) :]
        observed = gemms[-1] if gemms else None
        if why := misfit(job.case, reply["shape"], reply["dtype"]):
            return Outcome("ok", defect=why, observed=observed)
        wanted = self._request["result"]
        output = self._mailbox.slot(wanted["at"], wanted["bytes"], torch_dtype(job.case.out_dtype))
        changed = [
            role
            for role, slot in self._slots.items()
            if not torch.equal(bits(slot), bits(job.buffers[role]))
        ]
        defect = NO_DETAIL
        if changed:
            defect = Detail(Label.OPERAND_CHANGED, f"the call wrote to {' and '.join(changed)}")
        return Outcome("ok", output=output.view(job.whole), observed=observed, defect=defect)

    def close(self) -> None:
        if self._process:
            self._process.kill()
        self._slots = {}
        self._mailbox.close()

    def _spawn(self) -> None:
        python, env = launch.interpreter(self.spec), launch.environment(self.spec)
        try:
            self._process = WorkerProcess(python, env, self._mailbox.file)
        except OSError as error:
            raise self._cannot_start(error.strerror or str(error)) from None
        self._opened = None
        self._send({"kind": self.spec.kind, "device": self.device, "settings": asdict(self.spec)})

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
        return SetupError(
            f"backend {self.spec.name!r} cannot start under {launch.interpreter(self.spec)}: "
            f"{why.rstrip('.')}.\n{self.spec.traits.how_to_mend}, or leave it out with --backends."
        )

    def _measure_settings(self) -> dict[str, Any]:
        """The settings in effect, shown by a product whose operand TF32 cannot hold."""
        a = torch.full((256, 256), 1 + 2**-13, device=self.device)
        job = Job.of(Case(256, 256, 256, FP32, FP32), {"a": a, "b": torch.eye(256).to(a)})
        timeout, self.timeout = self.timeout, START_SECONDS
        for verbose in (False, True)[: 1 + a.is_cuda]:  # the first call may be what loads cuBLAS
            self.submit(job, verbose=verbose)
            outcome = self.collect()
            if outcome.output is None:
                raise self._cannot_start(f"a small fp32 product failed: {outcome.detail}")
        self.timeout = timeout
        assert outcome.output is not None
        if not a.is_cuda:
            return {}
        workspace = cublas_log.read_workspace_limit(self.log)
        return {"workspace": workspace, "tf32": bool((outcome.output == 1).all())}
