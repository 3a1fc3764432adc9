import re

import pytest

from benchmarks.kernels import main
from tests import oracle


def test_each_kernel_is_set_beside_the_measured_limits(tmp_path, capsys):
    assert main(["--model", str(oracle.save_random_llama(tmp_path)), "--threads", "1", "--rounds", "1"]) == 0
    limits, _, *rows = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"1 threads: [\d.]+ GB/s, \d+ GFLOP/s(, \d+ GOP/s in fixed point)?", limits)
    assert [row.split(",")[0] for row in rows if row.endswith("%")] == ["matmul"] * 11 + ["attention"] * 2


def test_a_missing_model_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--model", str(tmp_path / "absent")])
    assert "absent" in capsys.readouterr().err
