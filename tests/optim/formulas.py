"""Each local optimizer's update of one tensor, written plainly. `s` is the tensor's state."""

import math


def moments(s, g, betas):
    s["m"] = betas[0] * s.get("m", 0) + (1 - betas[0]) * g
    s["v"] = betas[1] * s.get("v", 0) + (1 - betas[1]) * g * g
    return s["m"], s["v"], 1 - betas[0] ** s["t"], 1 - betas[1] ** s["t"]


def bert_adamw(p, g, s, *, lr, betas, eps, weight_decay, correct_bias, **_):
    m, v, c1, c2 = moments(s, g, betas)
    p = p - lr * (math.sqrt(c2) / c1 if correct_bias else 1) * m / (v.sqrt() + eps)
    return p * (1 - lr * weight_decay)


def radam(p, g, s, *, lr, betas, eps, weight_decay, decoupled_weight_decay, **_):
    if decoupled_weight_decay:
        p = p * (1 - lr * weight_decay)
    else:
        g = g + weight_decay * p
    m, v, c1, c2 = moments(s, g, betas)
    top = 2 / (1 - betas[1]) - 1
    rho = top - 2 * s["t"] * betas[1] ** s["t"] / c2
    if rho <= 5:
        return p - lr * m / c1
    r = math.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
    return p - lr * r * (m / c1) * math.sqrt(c2) / (v.sqrt() + eps)


def adagrad_clip(p, g, s, *, lr, lr_decay, weight_decay, initial_accumulator_value, grad_clip, **_):
    g = g + weight_decay * p
    rate = lr / (1 + (s["t"] - 1) * lr_decay)
    if 0 < grad_clip < g.norm():
        rate = rate * grad_clip / (g.norm() + 1e-10)
    s["sum"] = s.get("sum", initial_accumulator_value) + g * g
    return p - rate * g / (s["sum"].sqrt() + 1e-10)
