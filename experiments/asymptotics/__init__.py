"""The limit laws of standard and bagged posteriors, with simulations at finite N beside them."""

from experiments.asymptotics import limits, parameters, simulations, toy
from experiments.study import Study


def run(study: Study) -> None:
    for part in (toy, limits, simulations, parameters):
        part.run(study)
