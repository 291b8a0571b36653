"""torch_npu's fused operators, with the limits that their documentation gives for Atlas A2."""

from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from torch_npu import npu
from torch_npu._memory import Crossing, is_on_device
from torch_npu._records import calls

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
LEFT_UP_CAUSAL, RIGHT_DOWN_CAUSAL, BAND = 2, 3, 4
COMPRESSED_MASK_SIZE = 2048
MOST_PACKED_SEQUENCES = 1024


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _require_floats(*tensors):
    _require(all(map(is_on_device, tensors)), "Expected all tensors to be on the NPU")
    _require(all(each.dtype in FLOAT_TYPES for each in tensors), "Unsupported data type")


def _on_host(tensor):
    with _disable_current_modes():
        return Crossing().to_host(tensor)


class _Fused(torch.autograd.Function):
    """Like a fused kernel, it works in fp32 and keeps only its inputs."""

    @staticmethod
    def forward(context, formula, *inputs):
        context.save_for_backward(*inputs)
        context.formula, context.random_state = formula, npu.get_rng_state()
        with _disable_current_modes(), npu.random.drawing_on_host():
            output = formula(*(_on_host(each).float() for each in inputs))
            return Crossing().to_device(output.to(inputs[0].dtype, copy=True).contiguous())

    @staticmethod
    def backward(context, upstream):
        inputs = context.saved_tensors
        with _disable_current_modes(), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(context.random_state)
            leaves = [_on_host(each).float().requires_grad_() for each in inputs]
            output = context.formula(*leaves)
            gradients = torch.autograd.grad(output, leaves, _on_host(upstream).float())
            return None, *(
                Crossing().to_device(gradient.to(each.dtype, copy=True))
                for gradient, each in zip(gradients, inputs, strict=True)
            )


def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    (left,), (right,) = x, weight
    calls["npu_grouped_matmul"] += 1
    _require_floats(left, right)
    _require(is_on_device(group_list) and group_list.dtype == torch.int64, "group_list: NPU int64")
    _require(1 < len(group_list) <= 1024, "group_list must have 2 to 1024 elements")
    _require(split_item in (2, 3) and group_list_type == 0, "Only one output and a list of ends")
    _require(left.dim() == 2 and right.dim() == {0: 3, 2: 2}[group_type], "Wrong dimensions")
    if group_type == 0:
        _require(left.is_contiguous(), "x must not be transposed when group_type is 0")
    else:
        _require(left.t().is_contiguous(), "x must be transposed when group_type is 2")
        _require(right.is_contiguous(), "weight must not be transposed when group_type is 2")
    with _disable_current_modes():
        left, right, ends = (_on_host(each) for each in (left, right, group_list))
        bounds = list(enumerate(pairwise([0, *ends.tolist()])))
        if group_type == 0:
            output = torch.cat([left[start:end] @ right[group] for group, (start, end) in bounds])
        else:
            output = torch.stack(
                [left[:, start:end] @ right[start:end] for _, (start, end) in bounds]
            )
            # Nothing promises that an empty group is written.
            output[[group for group, (start, end) in bounds if start == end]] = torch.nan
        return [Crossing().to_device(output)]


def npu_rms_norm(self, gamma, epsilon=1e-6):
    calls["npu_rms_norm"] += 1
    _require_floats(self, gamma)
    _require(gamma.dtype in (self.dtype, torch.float32), "gamma is of x's type, or fp32")
    _require(2 <= self.dim() <= 8 and self.shape[-gamma.dim() :] == gamma.shape, "Bad shapes")

    def formula(hidden, weight):
        return hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight

    return _Fused.apply(formula, self, gamma), self.new_empty(*self.shape[:-1], 1).float()


def npu_swiglu(input, dim=-1):
    calls["npu_swiglu"] += 1
    _require_floats(input)
    _require(input.numel() and input.is_contiguous(), "The input is empty or not contiguous")
    _require(input.shape[dim] % 2 == 0, "The split dimension must be even")

    def formula(both):
        gate, up = both.chunk(2, dim)
        return gate * gate.sigmoid() * up

    return _Fused.apply(formula, input)


def npu_geglu(self, dim=-1, approximate=1, activate_left=False):
    calls["npu_geglu"] += 1
    _require_floats(self)
    _require(self.numel() and self.shape[dim] % 2 == 0, "The input is empty, or of an odd size")

    def formula(both):
        gate, up = both.chunk(2, dim)[:: 1 if activate_left else -1]
        return functional.gelu(gate, approximate=("none", "tanh")[approximate]) * up

    return _Fused.apply(formula, self), None


def npu_rotary_mul(input, r1, r2, rotary_mode="half"):
    calls["npu_rotary_mul"] += 1
    _require_floats(input, r1, r2)
    _require(rotary_mode == "half" and input.dim() == 4, "The stand-in has half mode on SBND only")
    positions, rows, heads, size = input.shape
    _require(size < 896 and size % 2 == 0 and max(rows, heads) < 1000, "Unsupported input shape")
    shapes = [(positions, *middle, size) for middle in ((1, 1), (rows, 1), (rows, heads))]
    _require(r1.shape == r2.shape and r1.shape in shapes, "Unsupported shape of cos and sin")

    def formula(values, cos, sin):
        first, second = values.chunk(2, -1)
        return values * cos + torch.cat([-second, first], -1) * sin

    return _Fused.apply(formula, input, r1.to(input.dtype), r2.to(input.dtype))


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None,
    scale=1.0, keep_prob=1.0, pre_tockens=2147483647, next_tockens=2147483647, inner_precise=0,
    prefix=None, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
    gen_mask_parallel=True, sync=False, softmax_layout="", sink=None,
):  # fmt: skip
    calls[f"npu_fusion_attention {input_layout}"] += 1
    _require_floats(query, key, value)
    _require(query.dtype == key.dtype == value.dtype, "query, key and value differ in type")
    _require(key.shape == value.shape and query.dim() == key.dim() == 3, "Unsupported shapes")
    _require(0 < keep_prob <= 1, "The keep_prob value must be in range of (0, 1]")
    _require(input_layout in ("SBH", "TND"), "The stand-in has SBH and TND only")
    _require(pse is padding_mask is prefix is None, "The stand-in has no pse or prefix")
    # Without a mask the real operator ignores sparse_mode, and every position sees all others.
    mode = None if atten_mask is None else _causal_mode(atten_mask, sparse_mode)
    size = query.shape[2] if input_layout == "TND" else query.shape[2] // head_num
    groups = key.shape[1] if input_layout == "TND" else key.shape[2] // size
    _require(size <= 768 and head_num <= 256 and head_num % groups == 0, "Unsupported heads")
    sinks = [] if sink is None else [sink]
    if sinks:
        calls["npu_fusion_attention sink"] += 1
        _require(is_on_device(sink) and sink.dtype == torch.float32, "sink is fp32 only")
        _require(sink.shape == (head_num,), "sink has one value for each head")
    if mode == BAND:
        calls["npu_fusion_attention band"] += 1
        _require(pre_tockens + next_tockens >= 0, "The band is empty")
    band = (pre_tockens, next_tockens)
    attend = partial(_attend, mode=mode, band=band, scale=scale, dropout=1 - keep_prob)

    def plain(queries, keys, values, sink=None):
        heads = (part.unflatten(2, (-1, size)) for part in (queries, keys, values))
        return attend(*heads, sink).flatten(2)

    def packed(queries, keys, values, sink=None):
        bounds = (pairwise([0, *ends]) for ends in (actual_seq_qlen, actual_seq_kvlen))
        outputs = [
            attend(queries[a:b, None], keys[c:d, None], values[c:d, None], sink)[:, 0]
            for (a, b), (c, d) in zip(*bounds, strict=True)
        ]
        return torch.cat(outputs)

    if input_layout == "TND":
        _require(query.shape[1] == head_num, "head_num is not the number of query heads")
        for ends, part in ((actual_seq_qlen, query), (actual_seq_kvlen, key)):
            _require(isinstance(ends, list | tuple), "The sequences' ends are a list of integers")
            _require(0 < len(ends) <= MOST_PACKED_SEQUENCES, "Too many sequences, or none")
            _require(ends[-1] == len(part), "The last sequence must end at the last token")
    output = _Fused.apply(packed if input_layout == "TND" else plain, query, key, value, *sinks)
    return output, None, None, None, 0, 0, 0


def _causal_mode(mask, sparse_mode):
    _require(sparse_mode in (LEFT_UP_CAUSAL, RIGHT_DOWN_CAUSAL, BAND), "Not in the stand-in")
    _require(is_on_device(mask) and mask.dtype in (torch.bool, torch.uint8), "Unsupported mask")
    _require(mask.shape == (COMPRESSED_MASK_SIZE,) * 2, "This sparse_mode takes a 2048 x 2048 mask")
    if not hasattr(mask, "is_checked"):
        with _disable_current_modes():
            hidden = _on_host(mask).bool()
            # The real operator would give wrong numbers without a word.
            _require(hidden.equal(torch.ones_like(hidden).triu(1)), "1 must mark the future")
        mask.is_checked = True
    return sparse_mode


def _attend(query, key, value, sink, mode, band, scale, dropout):
    """On [position, row, head, size]."""
    seen, earlier = torch.ones(len(query), len(key), dtype=torch.bool), len(key) - len(query)
    if mode == BAND:
        seen = seen.triu(earlier - band[0]).tril(earlier + band[1])
    elif mode is not None:
        seen = seen.tril(earlier if mode == RIGHT_DOWN_CAUSAL else 0)
    if sink is not None:
        # One more key, whose score is the sink and whose value is 0.
        key, value = (torch.cat([part, torch.zeros_like(part[:1])]) for part in (key, value))
        bias = torch.where(seen, 0.0, -torch.inf).expand(len(sink), -1, -1)
        seen = torch.cat([bias, sink[:, None, None].expand(-1, len(query), 1)], dim=2)
    parts = (part.permute(1, 2, 0, 3) for part in (query, key, value))
    output = functional.scaled_dot_product_attention(
        *parts, attn_mask=seen, dropout_p=dropout, scale=scale, enable_gqa=True
    )
    return output.permute(2, 0, 1, 3)
