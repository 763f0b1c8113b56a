"""Runs the factor analysis experiments that the arguments name. Use it through `benches/factor`."""

import factor_accuracy
import factor_pictures
import factor_speed
from program import run_parts

PARTS = {
    "mnist": factor_accuracy.mnist,
    "chip": factor_accuracy.chip,
    "passes": factor_accuracy.passes,
    "caltech": factor_accuracy.caltech,
    "shapes": factor_pictures.shapes,
    "parts": factor_pictures.parts,
    "curves": factor_pictures.curves,
    "priors": factor_pictures.priors,
    "sporco": factor_speed.sporco,
    "rate": factor_speed.rate,
    "fft": factor_speed.fft,
}

if __name__ == "__main__":
    run_parts(PARTS)
