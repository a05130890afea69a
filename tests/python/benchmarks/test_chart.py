"""scripts/chart.py draws what the performance page's tables say."""

import runpy
import shutil
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
ROOT = Path(__file__).parents[3]
chart = runpy.run_path(str(ROOT / "scripts/chart.py"))

PAGE = """
### Beside the peers

![Ours beside each peer](experts.svg)

| Case | Tokens | Floor | tilemoe | DeepGEMM | Humming |
|---|--:|--:|--:|--:|--:|
| Qwen3, bfloat16 | 1 | 10 | **20** | 40 | |
| | 8,192 | 1,000 | 1,250 | | |
| Qwen3, fp8 | 1 | 9 | 10 | 30 | 15 |

| Another | table |
"""


def test_each_bar_is_the_floor_over_a_time():
    figure = chart["experts"](chart["table_under"](PAGE, "### Beside the peers"))
    bars = {a.get_title(): [list(bars.datavalues) for bars in a.containers] for a in figure.axes}
    assert bars == {"Qwen3, bfloat16": [[50, 80], [25]], "Qwen3, fp8": [[90], [30], [60]]}
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "tilemoe",
        "DeepGEMM",
        "Humming",
    ]


def test_every_chart_of_the_page_is_drawn(tmp_path):
    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    chart["main"](tmp_path)
    assert {p.name for p in tmp_path.glob("*.svg")} >= {"exchange.svg"}
    (tmp_path / "performance.md").write_text("![](experts.svg)\n")
    with pytest.raises(SystemExit, match="no table under '### Beside the peers'"):
        chart["main"](tmp_path)
