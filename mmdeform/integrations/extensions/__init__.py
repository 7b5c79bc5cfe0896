"""The interfaces of compiled extensions, implemented with `mmdeform.ops`.

Callers wrap the forward and backward functions in their own `torch.autograd.Function`. Arguments
that only tune the CUDA kernels, such as `im2col_step`, are ignored.
"""
