"""Which modes a guide covers."""

import numpy as np
import pandas as pd

_CAPTURED_SHARE = 0.9


def with_guide_mass(modes: pd.DataFrame, guide_labels: np.ndarray) -> pd.DataFrame:
    """Among the draws that lie in some mode: leaving the support is a fault of its own."""
    counts = np.bincount(guide_labels[guide_labels >= 0], minlength=len(modes))
    size = max(int(counts.sum()), 1)
    guide_mass = counts / size
    return modes.assign(
        guide_mass=guide_mass,
        guide_mass_se=np.sqrt(guide_mass * (1 - guide_mass) / size),
        captured=guide_mass >= modes["posterior_mass"] / 2,
    )


def captured_mode(modes: pd.DataFrame) -> int | None:
    top = int(modes["guide_mass"].argmax())
    return top if modes["guide_mass"].iloc[top] >= _CAPTURED_SHARE else None


def missed_mass(modes: pd.DataFrame) -> tuple[float, float]:
    gap = (modes["posterior_mass"] - modes["guide_mass"]).to_numpy()
    errors = np.hypot(modes["posterior_mass_se"], modes["guide_mass_se"]).to_numpy()
    # Masses sum to one, so the error of the missed part is also that of the rest.
    error = min(np.linalg.norm(errors[gap > 0]), np.linalg.norm(errors[gap <= 0]))
    # Noise alone leaves a gap in every mode that the guide has right.
    bias = 0.4 * np.minimum(errors, modes["guide_mass"])[np.abs(gap) < 2 * errors].sum()
    return float(gap.clip(0).sum()), float(np.hypot(error, bias))


def mass_divergence(guide_mass: np.ndarray, modes: pd.DataFrame, count: int) -> tuple[float, float]:
    """KL between the two sets of masses, with its error."""
    used = guide_mass > 0
    q, p = guide_mass[used], modes["posterior_mass"].to_numpy()[used]
    terms = np.log(q / p)
    variance = (q @ terms**2 - (q @ terms) ** 2) / count
    variance += np.sum((q / p * modes["posterior_mass_se"].to_numpy()[used]) ** 2)
    return float(q @ terms), float(np.sqrt(max(variance, 0)))
