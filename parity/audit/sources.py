"""What a run reads besides its config, so that rows from other code or operands never mix."""

from dataclasses import replace
from pathlib import Path

import torch

from parity.audit.jobs import operands_of
from parity.backends import Pool
from parity.backends.framework import FrameworkBackend
from parity.core.config import Config
from parity.cublas.profile import shipped_profiles
from parity.worker.sources import digest, file_digest


def operand_digests(config: Config) -> dict[str, str]:
    """Of the values, so a file that is saved again is the same. Raises InputError for a bad one."""
    digests = {}
    for case in config.cases:
        if case.operands:
            for role, tensor in operands_of(replace(case, grad=""), config, "cpu").items():
                name = f"{role} in {case.operands}{config.operand_files[case.operands].suffix}"
                if name not in digests:
                    digests[name] = digest([_bytes(tensor)])
    return digests


def backend_digests(pool: Pool) -> dict[str, str]:
    digests: dict[str, str] = {}
    for name, spec in pool.specs.items():
        backend, files = pool.backends[name], {}
        if isinstance(backend, FrameworkBackend) and spec.function and not spec.is_in_memory:
            files = backend.sources()
        elif spec.profile and spec.profile not in shipped_profiles():
            files = {Path(spec.profile).name: file_digest(Path(spec.profile))}
        digests |= {f"{name}'s {file}": each for file, each in files.items()}
    return digests


def _bytes(tensor: torch.Tensor) -> memoryview:
    # A copy, because the stride of a single element can be anything.
    flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
