"""Intel's CPUs, GPUs and NPUs, through OpenVINO."""
