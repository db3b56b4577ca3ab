"""What the Pallas TPU kernels share. Each operator's kernels are in its own `tpu.py`."""

LANES = 128  # an array's last axis is laid out in tiles of this many values
