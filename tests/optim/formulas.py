"""The manual's formulas written out plainly in fp64, and helpers to run a kernel against them."""

import torch

from launcher.optim import kernels
from launcher.optim.update import Slot, Updater
from launcher.options.optimizer import parse_optimizer

NAMES = ["adamw", "fused_ema_adamw", "sgd", "lars", "rmsprop", "muon"]
BATCH = 256
SIMPLE = (3.4445, -4.7750, 2.0315)
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
VARIANTS = [
    {"name": "adamw", "weight_decay": 0.1, "decay_biases_and_norms": False},
    {"name": "adamw", "weight_decay": 0.1, "adam_w_mode": False, "bias_correction": False},
    {"name": "fused_ema_adamw", "ema_decay": 0.22},
    {"name": "fused_ema_adamw", "ema_decay": 0.9, "ema_warmup": False, "adam_w_mode": False},
    {"name": "sgd", "weight_decay": 0.1, "nesterov": True},
    {"name": "sgd", "momentum": 0},
    {"name": "lars", "eeta": 0.1, "ema_decay": 0.22},
    {"name": "lars", "weight_decay": 0.1, "eeta": 0.1, "epsilon": 0.01},
    {"name": "lars", "eeta": 0.1, "nesterov": True},
    {"name": "rmsprop", "epsilon": 1e-3, "ema_decay": 0.9, "ema_warmup": False},
    {"name": "rmsprop", "epsilon": 1e-3, "momentum": 0},
]


def plain_step(options, weights, grads, states, lr, n):
    norm = sum(grad.square().sum() for grad in grads).sqrt().item()
    clip = min(1, options.clip_grad / (norm + 1e-6)) if options.clip_grad else 1
    for w, grad, s in zip(weights, grads, states, strict=True):
        g = grad * clip + options.l2_regularization * w
        exempt = w.ndim <= 1 and not getattr(options, "decay_biases_and_norms", True)
        decay = 0 if exempt else getattr(options, "weight_decay", 0)
        s.setdefault("s", w.clone())
        if options.name == "muon" and s.get("matrices", w.ndim == 2):
            plain_muon(options, w, g, s, lr, decay, s.get("matrices", [slice(None)]))
        elif options.name == "rmsprop":
            rho = 1 - 2**options.base_decay_exponent * BATCH
            s["r"] = rho * s.get("r", 0) + (1 - rho) * g**2
            if options.momentum:
                s["u"] = (
                    options.momentum * s.get("u", 0) + lr * g / (s["r"] + options.epsilon) ** 0.5
                )
            else:
                s["u"] = lr * g / (s["r"] ** 0.5 + options.epsilon)
            w -= s["u"]
        elif options.name in ("sgd", "lars"):
            if options.name == "sgd":
                w -= lr * decay * w
            elif w.ndim > 1:
                q = options.eeta * w.norm() / (g.norm() + decay * w.norm() + options.epsilon)
                g = (q if w.norm() and g.norm() else 1) * (g + decay * w)
            s["u"] = options.momentum * s.get("u", 0) + lr * g
            w -= options.momentum * s["u"] + lr * g if options.nesterov else s["u"]
        else:
            b1, b2 = options.betas
            if options.adam_w_mode:
                w -= lr * decay * w
            else:
                g = g + decay * w
            s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
            s["v"] = b2 * s.get("v", 0) + (1 - b2) * g**2
            c1, c2 = (1 - b1**n, 1 - b2**n) if options.bias_correction else (1, 1)
            w -= lr * s["m"] / c1 / ((s["v"] / c2) ** 0.5 + options.eps)
        if options.ema_decay is not None:
            d = min(options.ema_decay, (1 + n) / (10 + n) if options.ema_warmup else 1)
            s["s"] = d * s["s"] + (1 - d) * w
    return norm


def plain_muon(options, w, g, s, lr, decay, matrices):
    """`matrices` lists the rows of each matrix that `w` holds."""
    m = options.momentum
    s["b"] = m * s.get("b", 0) + (1 - m) * g
    u = (1 - m) * g + m * s["b"] if options.nesterov else s["b"]
    w *= 1 - lr * decay
    for rows in matrices:
        x = u[rows] / u[rows].norm().clamp_min(1e-7)
        is_tall = len(x) > len(x.T)
        x = x.T if is_tall else x
        for step in range(options.ns_steps):
            a, b, c = QUINTIC[step % 5] if options.coefficients == "quintic" else SIMPLE
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        scale = len(x.T) ** 0.5 * (1 if options.scale == "spectral" else 0.2)
        w[rows] -= lr * scale * (x.T if is_tall else x)


def make_slots(shapes, copy_type=None, grad_type=torch.float32, device="cpu", seed=0):
    """Gradients are views of one buffer, so most of them start at an odd address."""
    generator = torch.Generator().manual_seed(seed)
    weights = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    sizes = [weight.numel() for weight in weights]
    grads = torch.zeros(sum(sizes), dtype=grad_type, device=device).split(sizes)
    return [
        Slot(f"p{index}", w, g.view_as(w), copy_type and w.to(copy_type), w.ndim, True)
        for index, (w, g) in enumerate(zip(weights, grads, strict=True))
    ]


def fill_grads(slots, seed):
    """Away from 0, where Adam's first steps would magnify a rounding error."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for slot in slots:
        grad = torch.randn(slot.grad.shape, generator=generator)
        slot.grad.copy_(grad + grad.sign())


def updater_on(kernel, slots, values):
    """`kernel` None: the one that is chosen."""
    build = kernels.choose_kernel, kernels._chosen
    if kernel:
        kernels.choose_kernel, kernels._chosen = (lambda *_: kernel), {}
    try:
        return Updater(slots, parse_optimizer(values), global_batch_size=BATCH)
    finally:
        kernels.choose_kernel, kernels._chosen = build


def check_against_formulas(kernel, slots, values, grad_scale=0.5, copy_tolerance=0.0):
    # With a large eps, a gradient that L2 happens to cancel can't magnify rounding errors.
    values = values | ({"eps": 1e-3} if "adamw" in values["name"] else {})
    updater = updater_on(kernel, slots, values)
    weights = [slot.weight.double() for slot in slots]
    states = [{} for _ in slots]
    for n, lr in enumerate([0.01, 0.03, 0.02], start=1):
        fill_grads(slots, n)
        grads = [slot.grad.double() * grad_scale for slot in slots]
        norm = plain_step(updater.options, weights, grads, states, lr, n)
        assert abs(updater.step(lr, grad_scale) - norm) <= 1e-6 * norm
    for slot, weight, state in zip(slots, weights, states, strict=True):
        torch.testing.assert_close(slot.weight, weight.float(), rtol=1e-5, atol=2e-6)
        if updater.options.has_ema:
            average = updater.state[slot.name]["ema_params"]
            torch.testing.assert_close(average, state["s"].float(), rtol=1e-5, atol=2e-6)
        if slot.model_weight is not None:
            rounded = slot.weight.to(slot.model_weight.dtype)
            torch.testing.assert_close(slot.model_weight, rounded, rtol=copy_tolerance, atol=0)
    return updater
