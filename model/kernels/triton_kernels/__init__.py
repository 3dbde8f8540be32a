"""These GPU kernels have no backward pass. Importing this package imports triton."""

from blockport.model.kernels.triton_kernels.chunked import ssd_scan
from blockport.model.kernels.triton_kernels.convolution import causal_conv
from blockport.model.kernels.triton_kernels.selective import selective_scan

__all__ = ["causal_conv", "selective_scan", "ssd_scan"]
