"""Receives a program's calls from its recorders, and writes the trace as they come."""

import json
import math
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch

from parity.backends import Target
from parity.backends.launch import numeric_variables
from parity.core.arch import DEFAULT_ARCH
from parity.core.config import BackendSpec
from parity.core.errors import InputError, ParityError
from parity.core.rows import RunInfo
from parity.numerics.operands import Operands
from parity.store import Run, RunWriter, read_run
from parity.store.columns import RESULTS
from parity.store.files import INFO, refuse_overwriting, replace_file, writing
from parity.store.frames import from_frame
from parity.store.info import dump_info
from parity.tracing.calls import SKETCHES
from parity.tracing.cases import case_of, with_whole_scales
from parity.tracing.judging import judge_call, record_call, sketch
from parity.tracing.records import encode
from parity.tracing.sketch import unpack
from parity.tracing.stage import Stage
from parity.tracing.values import VALUES, ValueWriter
from parity.worker.following import ATTENTION
from parity.worker.recorder import NO, YES
from parity.worker.unseen import CHILD, COMPILED, UNJUDGED

_UNTIL_KNOWN = "program"  # the backend's name, until the end shows which frameworks it used
_HOLDING = {"is": "holding"}
_CUT_SHORT = "was stopped before its trace was finished"
# How to make a call that cannot be recorded into ones that can, by the start of the reason.
_EXPOSURES = {
    "fused attention": "parity judges scaled_dot_product_attention without dropout, in 16 or 32 "
    "bits. Give another call's tensors to `parity check --op attention`.",
    "groups along": "Write it as one matmul for each group.",
    "scale": "Save its tensors, with the scales in their logical order, for `parity check`.",
    "a fused recurrent layer": "Step through the sequence with the layer's cell, such as LSTMCell.",
    "a transposed convolution": "parity cannot judge it. To compare its output in `parity align`, "
    "make it in a layer or give it to parity.mark.",
    "a CUDA graph": "Run without CUDA graphs.",
    f"{COMPILED} (torch.compile)": "Its own kernels may hold matmuls. To see them all, run with "
    "TORCH_COMPILE_DISABLE=1.",
    COMPILED: "It may hold matmuls. Run the uncompiled model, or give a kernel's operands "
    "and result to `parity check`.",
    CHILD: "If it multiplies matrices, trace that work by itself, or do it in the main process.",
    "a static graph": "Call paddle.jit.enable_to_static(False).",
    "a second backward pass": "Repeat the forward pass in place of retain_graph.",
    UNJUDGED: "Free some memory, or else report this as a fault of parity.",
    "": "Write it with matmul or linear, on dense fp64, fp32, fp16 or bf16 tensors.",
}


class Collector:
    """A context manager, which holds the folder."""

    def __init__(self, folder: Path, name: str, judge: bool) -> None:
        refuse_overwriting(folder, (INFO, SKETCHES, VALUES))
        self._folder, self._name, self._judges = folder, name, judge
        self._stage = Stage()
        self._calls = self._products = 0
        self._attention: list[int] = []  # its number, until its output comes as a layer's
        self._frameworks: dict[str, dict[str, Any]] = {}
        self._left_out: Counter[str] = Counter()
        self._gap = ""  # as `failure` in `finish`, if the program went on but its trace did not

    def __enter__(self) -> "Collector":
        with ExitStack() as stack, writing(self._folder):
            info = self._info(_UNTIL_KNOWN, _CUT_SHORT, {})
            self._writer = stack.enter_context(RunWriter(self._folder, info))
            self._sketches = stack.enter_context((self._folder / SKETCHES).open("wb"))
            self._layers = stack.enter_context((self._folder / VALUES).open("wb", 2**20))
            self._values = ValueWriter(self._layers)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def collect(self, channel: socket.socket) -> None:
        """Until the program's end closes the channel."""
        with channel, channel.makefile("rb") as stream:
            while (line := stream.readline()).endswith(b"\n"):
                message = json.loads(line)
                if message["is"] in ("waiting", "stage"):
                    is_done = message["is"] == "waiting" or self._stage.take(message)
                    with suppress(ConnectionError):
                        channel.sendall(YES if is_done else NO)
                    continue
                batch = message.get("messages", [message])
                try:  # all of it first, since the program waits until then
                    tensors = [self._read(stream, each.get("tensors", {})) for each in batch]
                except EOFError:
                    break
                self._gap = "ended before its last calls had left the GPU" * (message == _HOLDING)
                for each in zip(batch, tensors, strict=True):
                    self._receive(*each)
            if line:
                self._gap = "was interrupted while a call was recorded"

    def _read(self, stream: BufferedReader, forms: dict[str, Any]) -> dict[str, Any]:
        return {role: self._stage.read(stream, x) for role, x in forms.items() if x["sent"]}

    def _receive(self, message: dict[str, Any], tensors: dict[str, Any]) -> None:
        if message["is"] == "framework":
            self._frameworks.setdefault(message["framework"], {}).update(message)
        elif message["is"] == "left out":
            self._left_out[message["reason"]] += 1
        elif "tensors" in message:
            self._receive_call(message, tensors)

    def _receive_call(self, message: dict[str, Any], tensors: dict[str, Any]) -> None:
        forms = message["tensors"]
        message["sketches"] = sketches = {}
        for role in [role for role, form in forms.items() if "words" in form]:
            words, form = tensors.pop(role), forms[role]
            sketches[role.lstrip("~")] = unpack(
                words, tuple(form["shape"]), form["parameter"], form["tokens"]
            )
        if message["is"] == "value":
            kept = (
                sketch(tensors["x"], False, forms["x"]["tokens"]) if tensors else sketches.get("x")
            )
            if (message["kind"], message["role"]) == (ATTENTION, "output"):
                message["calls"], self._attention = self._attention, []
            with writing(self._folder):
                self._values.write(message, kept, self._products)
            return
        message["tensors"] = {role: form for role, form in forms.items() if "words" not in form}
        try:
            self._judge(message, tensors)
        except InputError as error:
            self._left_out[f"{error} ({message['op']})"] += 1
        except ParityError:
            raise
        except Exception as error:  # such as a lack of memory, which must not end the program
            self._left_out[f"{UNJUDGED}: {type(error).__name__} ({message['op']})"] += 1

    def _judge(self, message: dict[str, Any], tensors: Operands) -> None:
        forms = message["tensors"]
        case, _ = case_of(message, forms)
        if math.prod(forms["result"]["shape"]) != math.prod(case.result_shape):
            raise InputError("its output has another shape than a matmul's")
        case = replace(case, operands="traced", call=self._calls)
        tensors = with_whole_scales(case, tensors)
        on_gpu = message["device"] == "cuda" and torch.cuda.is_available()
        keep = judge_call if self._judges else record_call
        try:
            row, call = keep(case, message, _placed(tensors, forms, on_gpu))
        except torch.OutOfMemoryError:  # the program has first claim on the GPU
            row, call = keep(case, message, _placed(tensors, forms, False))
        if call:
            call = replace(call, step=self._values.next_step(), place=self._products)
            call = replace(call, attentions_before=self._calls - self._products)
            with writing(self._folder):
                self._sketches.write(encode(call))
                self._sketches.flush()
            self._products += 1
        elif not case.grad:
            self._attention = [self._calls]
        self._writer.append([replace(row, backend=_UNTIL_KNOWN)], [])
        self._calls += 1

    def finish(self, failure: str = "") -> Run:
        """`failure` completes the sentence "The program ...", if it did not reach its end."""
        failure = failure or self._gap
        backend = "+".join(self._frameworks) or _UNTIL_KNOWN
        rows = read_run(self._folder).results.assign(backend=backend)
        self._calls = len(rows)
        info = replace(
            self._info(backend, failure, self._values.counts), created=self._writer.info.created
        )
        with writing(self._folder):
            self._layers.flush()
            replace_file(self._folder / RESULTS.file, RESULTS.header + from_frame(RESULTS, rows))
            replace_file(self._folder / INFO, dump_info(info))
        return read_run(self._folder)

    def _info(self, backend: str, failure: str, counts: dict[str, int]) -> RunInfo:
        frameworks = self._frameworks.values()
        gpu = {key: x[key] for x in frameworks for key in ("gpu", "gpu_arch") if key in x}
        facts: dict[str, Any] = {"kind": backend, "fidelity": "measured" if gpu else "host"}
        facts["settings"], facts["variables"] = {}, numeric_variables(BackendSpec(backend, "torch"))
        facts["version"] = "+".join(each["version"] for each in frameworks)
        notes = [f"The program {failure}, so later calls are missing."] if failure else []
        return RunInfo(
            command="trace",
            name=self._name,
            arch=gpu.get("gpu_arch", DEFAULT_ARCH.name),
            device="cuda" if gpu else "cpu",
            seed=0,
            config={
                "failure": failure,
                "unrecorded": dict(self._left_out),
                "judged": self._judges,
                **counts,
            },
            backends={backend: facts},
            machine=Target(DEFAULT_ARCH, None).machine() | gpu,
            case_count=self._calls,
            cases_digest="",
            notes=[*notes, *self._describe_left_out()],
        )

    def _describe_left_out(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for reason, count in self._left_out.items():
            advice = next(text for start, text in _EXPOSURES.items() if reason.startswith(start))
            unit = "time" if reason.startswith(CHILD) else "call"
            groups.setdefault(advice, []).append(f"{reason}, {count:,} {unit}{'s' * (count != 1)}")
        return [f"Not recorded: {'; '.join(calls)}. {advice}" for advice, calls in groups.items()]


def _placed(tensors: Operands, forms: dict[str, Any], on_gpu: bool) -> Operands:
    """On the device that judges. A matrix that the whole batch shares is made one again."""
    placed = {}
    for role, tensor in tensors.items():
        once = tuple(slice(None if stride else 1) for stride in forms[role]["strides"][:-2])
        placed[role] = tensor[once].to("cuda" if on_gpu else "cpu").expand(tensor.shape)
    return placed
