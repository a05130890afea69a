"""What `tilemoe bench` runs. Installed as tilemoe.benchmarks."""

from .bench import Bench, Row, suite_names
from .peers import PEERS

__all__ = ["PEERS", "Bench", "Row", "suite_names"]
