"""Different methods and grids side by side. pandas, SciPy and Matplotlib load only when they are used."""

from o2bjax.comparison import style as style
from o2bjax.comparison._compare import compare
from o2bjax.comparison._table import Comparison
from o2bjax.comparison._table import Run as Run
from o2bjax.comparison._table import figure_bytes as figure_bytes
from o2bjax.comparison._table import frame_bytes as frame_bytes
from o2bjax.comparison._table import runs_of as runs_of

__all__ = ["Comparison", "compare"]
