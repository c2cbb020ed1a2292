"""Different methods and grids side by side. pandas, SciPy and Matplotlib load only when they are used."""

from o2bjax.comparison._compare import columns_of, compare
from o2bjax.comparison._runs import Run as Run
from o2bjax.comparison._runs import runs_of as runs_of
from o2bjax.comparison._runs import setting_label as setting_label
from o2bjax.comparison._table import FIGURE_FORMATS as FIGURE_FORMATS
from o2bjax.comparison._table import Comparison
from o2bjax.comparison._table import figure_bytes as figure_bytes
from o2bjax.comparison._table import frame_bytes as frame_bytes
from o2bjax.comparison._table import side_by_side as side_by_side

__all__ = ["Comparison", "columns_of", "compare"]
