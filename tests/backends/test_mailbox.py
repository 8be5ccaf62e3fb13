import torch

from parity.backends.mailbox import Mailbox


def test_a_buffer_that_grew_while_judging_can_be_written_afterwards():
    mailbox = Mailbox("cpu")
    with torch.inference_mode():
        mailbox.reserve(16)
    mailbox.bytes[:16] = 7
    assert mailbox.bytes[:16].tolist() == [7] * 16
    mailbox.close()
