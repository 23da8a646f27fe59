"""Write visits.csv: counts with the mean of a Poisson regression, and far more variance."""

from pathlib import Path

import numpy as np
import pandas as pd

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    risk = rng.normal(size=300).round(3)
    visits = rng.poisson(np.exp(2 + 0.5 * risk) * rng.exponential(size=len(risk)))
    table = pd.DataFrame({"risk": risk, "visits": visits})
    table.to_csv(Path(__file__).with_name("visits.csv"), index=False)
