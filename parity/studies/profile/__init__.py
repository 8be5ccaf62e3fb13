"""`parity profile`: records what cuBLAS chooses, and checks each choice against the twin."""
