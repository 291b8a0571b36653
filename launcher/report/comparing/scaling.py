"""Fits loss = E + A / parameters^alpha + B / tokens^beta, and says how sure a prediction is.

A ladder has few runs for so many unknowns, and a bootstrap of four points means nothing. So this
samples the posterior: exponents evenly from their range, and for each, the noise and the positive
coefficients from the exact posterior of a linear regression.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from launcher.errors import UserError
from launcher.units import count_text

CONFIDENCE = 0.9
EXPONENTS = (0.02, 1.5)
DRAWS, NARROWINGS, KEPT_DRAWS = 40_000, 3, 4000
# No run's loss is known better than this share of it, even if a few happen to lie on a curve.
LEAST_NOISE = 1e-3
# Runs within this factor of one line, in log parameters and log tokens, cannot tell the two apart.
SAME_LINE = 1.25
DOES_NOT_FALL = "fit: the loss does not fall with more parameters and tokens, so no law fits"


class Prediction(NamedTuple):
    """The median, and the interval for one run's loss."""

    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class Law:
    """Draws of loss = floor + sum of coefficient * (x / centre)^-exponent over its variables."""

    # Indices into (parameters, tokens).
    variables: tuple[int, ...]
    centre: np.ndarray
    # The unit vector across the runs' line, if they lie on one.
    across: np.ndarray | None
    exponents: np.ndarray
    coefficients: np.ndarray
    # Each draw's relative error of one run.
    errors: np.ndarray

    @classmethod
    def fit(cls, sizes: np.ndarray, losses: np.ndarray) -> Self:
        """`sizes` has a row of parameters and tokens for each loss."""
        logs = np.log(sizes)
        centre = logs.mean(0)
        across = np.linalg.svd(logs - centre)[2][-1] if len(logs) > 1 else np.array([0.0, 1.0])
        is_line = np.abs((logs - centre) @ across).max() < np.log(SAME_LINE)
        variables = (int(np.ptp(logs[:, 0]) < np.log(SAME_LINE)),) if is_line else (0, 1)
        if len(losses) < (needed := 2 * len(variables) + 2):
            raise UserError(
                f"fit: it needs finished runs of at least {needed} sizes, and there are "
                f"{len(losses)}. Sweep a width or a length, as experiment=ladder does"
            )
        do_both_vary = np.ptp(logs, axis=0).min() > np.log(SAME_LINE)
        if is_line and do_both_vary and across.prod() > 0:
            raise UserError(
                "fit: these runs trade parameters for tokens along one line, so it cannot tell "
                "what each brings. Add runs of another budget"
            )
        offsets = (logs - centre)[:, variables]
        if (np.linalg.lstsq(offsets, losses - losses.mean(), rcond=None)[0] >= 0).any():
            raise UserError(DOES_NOT_FALL)
        draws = _posterior(offsets, losses, np.random.default_rng(0))
        return cls(variables, centre, across if is_line else None, *draws)

    def predict(self, parameters: float, tokens: float) -> Prediction:
        logs = np.log([parameters, tokens]) - self.centre
        if self.across is not None and abs(logs @ self.across) > np.log(SAME_LINE):
            own = self.variables[0]
            fitting = self.on_line((parameters, tokens)[own])
            raise UserError(
                "--predict: in these runs the parameters and the tokens do not vary "
                "independently, so the law holds only along their line, as at "
                f"{count_text(fitting[0])} parameters and {count_text(fitting[1])} tokens. Sweep "
                "both to predict elsewhere"
            )
        terms = _terms(logs[None, self.variables], self.exponents)[:, 0]
        losses = (terms * self.coefficients).sum(1)
        low, high = np.quantile(
            losses * (1 + self.errors), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
        )
        return Prediction(float(np.median(losses)), float(low), float(high))

    def on_line(self, value: float) -> np.ndarray:
        """The parameters and tokens on the runs' line at which the law's variable has `value`."""
        assert self.across is not None
        along, own = np.array([self.across[1], -self.across[0]]), self.variables[0]
        return np.exp(self.centre + along * (np.log(value) - self.centre[own]) / along[own])

    def typical(self) -> dict[str, float]:
        """E, A, alpha, B and beta of the draw nearest to the medians, so that they fit together."""
        draws = np.hstack([self.exponents, self.coefficients])
        distances = np.square((draws - np.median(draws, 0)) / (draws.std(0) + 1e-12)).sum(1)
        exponents, (floor, *scales) = self.exponents[i := distances.argmin()], self.coefficients[i]
        named = {"E": float(floor)}
        for variable, exponent, scale in zip(self.variables, exponents, scales, strict=True):
            coefficient = scale * np.exp(exponent * self.centre[variable])
            named |= {
                "AB"[variable]: float(coefficient),
                ("alpha", "beta")[variable]: float(exponent),
            }
        return named


def _terms(logs: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """For each draw and run: 1, and each variable's power."""
    powers = np.exp(-exponents[:, None, :] * logs)
    return np.concatenate([np.ones_like(powers[..., :1]), powers], -1)


def _posterior(
    logs: np.ndarray, losses: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    runs, variables = logs.shape
    low, high = (np.full(variables, end) for end in EXPONENTS)
    for _ in range(NARROWINGS):
        exponents = random.uniform(low, high, (DRAWS, variables))
        # Divided by the loss, because its noise is a share of it.
        terms = _terms(logs, exponents) / losses[:, None]
        orthogonal, triangle = np.linalg.qr(terms)
        projected = orthogonal.sum(1)
        residuals = 1 - np.einsum("drc,dc->dr", orthogonal, projected)
        freedom = runs - variables - 1
        squares = np.square(residuals).sum(1) + freedom * LEAST_NOISE**2
        noise = np.sqrt(squares / random.chisquare(freedom, DRAWS))
        moved = projected + noise[:, None] * random.standard_normal(projected.shape)
        coefficients = np.linalg.solve(triangle, moved[..., None])[..., 0]
        evidence = -np.log(np.abs(np.einsum("dcc->dc", triangle))).sum(1) - freedom / 2 * np.log(
            squares
        )
        # The prior is even in the loss's slope, which the runs show, so it favours no exponent.
        evidence += np.log(exponents).sum(1)
        if not (is_sound := (coefficients > 0).all(1)).any():
            raise UserError(DOES_NOT_FALL)
        weights = np.exp(np.where(is_sound, evidence - evidence[is_sound].max(), -np.inf))
        kept = random.choice(DRAWS, KEPT_DRAWS, p=weights / weights.sum())
        # Many exact runs leave few draws with any weight, so look closer.
        margin = np.maximum(np.ptp(exponents[kept], axis=0) / 2, (high - low) / 20)
        low = np.maximum(exponents[kept].min(0) - margin, EXPONENTS[0])
        high = np.minimum(exponents[kept].max(0) + margin, EXPONENTS[1])
    return exponents[kept], coefficients[kept], noise[kept] * random.standard_normal(KEPT_DRAWS)
