"""fp32 products through oneDNN. PyTorch sends only bf16 there by itself."""

import torch
from torch import Tensor


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() == 3:  # PyTorch offers only oneDNN's single product.
        return torch.stack(list(map(onednn_matmul, left, right)))
    # oneDNN copies a transposed left operand but not a right one, so the smaller goes left.
    if not left.is_contiguous() and left.numel() > right.numel():
        return onednn_matmul(right.T.contiguous(), left.T).T
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product
