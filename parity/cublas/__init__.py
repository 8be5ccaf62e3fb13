"""What is known of cuBLAS: its log, its choices as plans, and its default workspaces."""
