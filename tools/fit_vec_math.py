"""Fit the polynomials of vec.h's maths functions.

    python tools/fit_vec_math.py > include/oarlock/detail/vec_coefficients.h

Each is a weighted minimax fit, whose weight turns the polynomial's error into the relative error
of the function that uses it. Coefficients are rounded to the lane type one at a time, lowest
first, and the remaining ones are fitted again to make up for it. Needs mpmath.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 60
SAMPLES = 600


@dataclass
class Fit:
    name: str
    formula: str
    terms: int
    low: float
    high: float
    # Maps a point of low..high to the polynomial's argument, its ideal value and its weight.
    sample: Callable[[Any], tuple[Any, Any, Any]]


def expm1_sample(r: Any) -> tuple[Any, Any, Any]:
    return r, (mp.expm1(r) - r) / r**2, r**2 / abs(mp.expm1(r))


def log_sample(s: Any) -> tuple[Any, Any, Any]:
    return s**2, 2 * (mp.atanh(s) - s) / s**3, s**2 / 2


def fits(dtype: type, terms: list[int], erf_end: float, erfc_end: float, pole: int) -> list[Fit]:
    def erf_sample(a: Any) -> tuple[Any, Any, Any]:
        # The floor holds the fit where erf has all but saturated, so that it ends on exactly 1.
        slope = max(mp.erfc(a), float(np.finfo(dtype).eps))
        return a, -mp.log(mp.erfc(a)) / a - 1, a * slope / mp.erf(a)

    def erfc_sample(q: Any) -> tuple[Any, Any, Any]:
        a = pole * (1 + q) / (1 - q)
        scaled = (1 + 2 * a) * mp.exp(a * a) * mp.erfc(a)
        return q, scaled - 1, 1 / scaled

    erfc_formula = "(1 + 2a) exp(a^2) erfc(a) = 1 + P((a - pole) / (a + pole))"
    q_end = (erfc_end - pole) / (erfc_end + pole)
    return [
        Fit("expm1", "exp(r) = 1 + r + r^2 P(r)", terms[0], -0.3467, 0.3467, expm1_sample),
        Fit("log", "log((1 + s) / (1 - s)) = 2s + s^3 P(s^2)", terms[1], 0, 0.1716, log_sample),
        Fit("erf", "-log(erfc(a)) = a + a P(a)", terms[2], 0, erf_end, erf_sample),
        Fit("erfc", erfc_formula, terms[3], -1, q_end, erfc_sample),
    ]


def minimax(basis: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Lawson's algorithm: least squares, reweighted towards the worst points."""
    norms = np.linalg.norm(basis, axis=0)
    q, r = np.linalg.qr(basis / norms)
    weights = np.ones(len(target))
    for _ in range(100):
        solution = np.linalg.solve(q.T * weights @ q, q.T * weights @ target)
        weights *= np.abs(q @ solution - target)
        weights = weights / weights.max() + 1e-9
    return np.asarray(np.linalg.solve(r, solution) / norms)


def solve(fit: Fit, dtype: type) -> tuple[list[Any], float]:
    """The coefficients, lowest first, and the largest weighted error."""
    nodes = (mp.sin(mp.pi * (i + 0.5) / SAMPLES / 2) ** 2 for i in range(SAMPLES))
    x, ideal, weight = np.array([fit.sample(fit.low + (fit.high - fit.low) * t) for t in nodes]).T
    basis = np.stack([weight * x**k for k in range(fit.terms)], axis=1)
    coefficients = np.array([mp.mpf(0)] * fit.terms)

    def residual() -> np.ndarray:
        return np.asarray(weight * ideal - basis @ coefficients, dtype=float)

    for k in range(fit.terms):
        # The solver works in doubles; repeating it on the exact residual gains the digits beyond.
        for _ in range(3 if k == 0 else 1):
            coefficients[k:] += minimax(basis[:, k:].astype(float), residual())
        coefficients[k] = mp.mpf(float(dtype(float(coefficients[k]))))
    return [dtype(float(c)) for c in coefficients], float(np.abs(residual()).max())


def print_table(
    lane: str, dtype: type, terms: list[int], erf_end: float, erfc_end: float, pole: int
) -> None:
    suffix = "f" if lane == "float" else ""
    print(f"template <>\nstruct Coefficients<{lane}> {{")
    print(f"  static constexpr {lane} erf_end = {erf_end}, erfc_end = {erfc_end}, pole = {pole};")
    for fit in fits(dtype, terms, erf_end, erfc_end, pole):
        coefficients, error = solve(fit, dtype)
        values = ", ".join(str(c) + suffix for c in coefficients)
        print(f"  // {fit.formula}; relative error {error:.1e}")
        print(f"  static constexpr {lane} {fit.name}[] = {{")
        print(textwrap.indent(textwrap.fill(values + "};", 94), " " * 6))
    print("};\n")


if __name__ == "__main__":
    print("// Written by tools/fit_vec_math.py. The coefficients of each P come lowest first.")
    print("#pragma once\n\nnamespace oarlock::detail {\n")
    print("template <class T>\nstruct Coefficients;\n\n// clang-format off")
    print_table("float", np.float32, [5, 3, 8, 10], erf_end=4, erfc_end=10.25, pole=2)
    print_table("double", np.float64, [11, 7, 23, 22], erf_end=6, erfc_end=27.5, pole=4)
    print("// clang-format on\n\n}  // namespace oarlock::detail")
