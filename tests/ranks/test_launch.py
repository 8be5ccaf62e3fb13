"""A rank's GPU, on a test double of PyTorch's three functions, and its messages."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch

from parity.core.errors import SetupError
from parity.ranks.job import Job
from parity.ranks.launch import Launch, launched, seated


@pytest.fixture
def four_gpus(monkeypatch):
    def visible():
        return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")

    def properties(index):
        return SimpleNamespace(name="H100", uuid=f"uuid-{visible()[index]}")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible()))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)


def seats(ranks):
    for local in range(ranks):
        with seated(Launch(8 + local, 16, local, ranks, "", 0, True), "auto") as (rank, sharing):
            assert rank.uuid == f"uuid-{os.environ['CUDA_VISIBLE_DEVICES']}"
            yield os.environ["CUDA_VISIBLE_DEVICES"], sharing


@pytest.mark.usefixtures("four_gpus")
def test_each_rank_takes_one_of_the_visible_gpus(monkeypatch):
    assert list(seats(4)) == [("0", 1), ("1", 1), ("2", 1), ("3", 1)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert list(seats(3)) == [("3", 2), ("1", 1), ("3", 2)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SetupError, match="before a GPU was chosen"):
        list(seats(2))


def test_the_variables_of_another_launcher_start_no_job(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    assert launched() is None


def test_a_message_may_pass_the_stores_limit_and_must_have_the_expected_form():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    job = Job(Launch(0, 1, 0, 1, "127.0.0.1", port, has_store=False))
    long = ["é" * 5 * 2**20]
    job.send(0, long)
    job.send(0, "text")
    assert job.receive(0, list[str]) == long
    with pytest.raises(SetupError, match="same command"):
        job.receive(0, list[int])
