import os
import subprocess
import sys

CALLER = """
from distmmf.kernels.jit import kernel
from callee import offset

@kernel
def shifted(x):
    return x + offset()
"""
CALLEE = "from distmmf.kernels.jit import kernel\n\n@kernel\ndef offset():\n    return {}\n"
RUN = "from caller import shifted; print(shifted(1), sum(shifted.stats.cache_hits.values()))"


def test_a_kernel_is_compiled_once_for_each_processor_and_callee(tmp_path):
    def run(processes=1, **variables):
        env = (
            os.environ
            | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
            | variables
        )
        command = [sys.executable, "-c", RUN]
        started = [
            subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
            for _ in range(processes)
        ]
        return sorted(process.communicate()[0].strip() for process in started)

    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "callee.py").write_text(CALLEE.format(10))
    assert run(2) == ["11 0", "11 1"]
    assert run(NUMBA_CPU_NAME="generic") == ["11 0"]
    assert len({path.parent for path in tmp_path.rglob("caller.shifted*.nbi")}) == 2
    (tmp_path / "callee.py").write_text(CALLEE.format(20))
    assert run() == ["21 0"]
