"""The tools for a card, without one."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import check_accelerator
from accelerator.sizes import Row
from measure import hlo
from tests.support import ROOT

PROGRAM = """
%fused (p: f32[100]) -> f32[100] {
  ROOT %inside = f32[100]{0} copy(%p)
}

ENTRY %main (x: bf16[8,16]) -> f32[8] {
  %x = bf16[8,16]{1,0} parameter(0)
  %mask = pred[8]{0} parameter(1)
  %both = (f32[8]{0}, bf16[8,16]{1,0}) fusion(%x, %mask), kind=kLoop, calls=%fused, metadata={op_name="jit(step)/add"}
  %product = bf16[8,8]{1,0} custom-call(%x, %x), custom_call_target="__cublas$lt$matmul"
  %sum = bf16[8,8]{1,0} all-reduce-start(%product), to_apply=%add
  ROOT %moved = bf16[8,8]{0,1} copy(%product)
}
"""


def test_a_programs_bytes_and_collectives_are_counted():
    moved = [(each.result_bytes, each.operand_bytes, each.origin) for each in hlo.fusions(PROGRAM)]
    assert moved == [(32 + 256, 256 + 8, "jit(step)/add"), (128, 128, "")]
    assert [(each.opcode, each.arrays) for each in hlo.collectives(PROGRAM)] == [("all-reduce", ["bf16[8,8]"])]


def test_the_checks_that_start_no_process_pass_and_are_tabled(tmp_path, monkeypatch):
    def in_this_process(self, jobs, count=1):
        return {name: job(*arguments) for name, (job, *arguments) in jobs.items() if name != "Resuming and export"}

    monkeypatch.setattr(check_accelerator.Workers, "run", in_this_process)
    monkeypatch.setattr(check_accelerator, "check_sweep", lambda *_: Row("A sweep", "left out"))
    monkeypatch.setattr(check_accelerator, "cores", lambda: 2)
    monkeypatch.setattr(sys, "argv", ["check_accelerator.py", "--out", str(tmp_path / "table.md")])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
        check_accelerator.main()
    table = (tmp_path / "table.md").read_text()
    assert not ended.value.code, table
    assert table.count("| pass |") >= 3
    for row in ("A whole run from JPEG files", "with plain attention", "no accelerator"):
        assert row in table


@pytest.mark.slow
def test_the_accelerator_check_passes_at_its_tiny_size(tmp_path):
    command = [sys.executable, ROOT / "scripts/check_accelerator.py", "--minutes", "15"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = (tmp_path / "accelerator-check.md").read_text()
    assert table.count("| pass |") >= 6
    for row in ("0 of", "A whole run from JPEG files", "with plain attention", "no accelerator"):
        assert row in table
