"""Read-only installs, full disks, kills and threads, all imposed by the operating system."""

import ctypes
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import kernelrl as krl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="They use Linux's own limits.")

ONE_KERNEL_VALUE = "print(krl.kernels.Gaussian(2).apply([[0]], [[2]], [1])[0])"
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def python(code, **environment):
    def obey_permissions():  # Root would write anywhere. For other users this call does nothing.
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)

    line = [sys.executable, "-c", dedent(code)]
    settings = {"env": os.environ | environment, "preexec_fn": obey_permissions, "timeout": 300}
    done = subprocess.run(line, capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_read_only_install_with_no_home(tmp_path):
    site, caches = tmp_path / "site", shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(krl.__file__).parent, site / "kernelrl", ignore=caches)
    folders = [site, *(path for path in site.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    code = f"""
        import os, kernelrl as krl
        assert krl.__file__.startswith({str(site)!r})
        print(os.access(krl.__path__[0], os.W_OK))
        [getattr(krl, name) for name in ("train", "fit", "solve", "KBSF", "CTGP", "open_log")]
        {ONE_KERNEL_VALUE}
    """
    places = dict.fromkeys(["PYTHONPATH", "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(site))
    writable, value = python(code, **places).split()
    for folder in folders:
        folder.chmod(0o755)
    if writable == "True":
        pytest.skip("This user can write to read-only folders.")
    assert float(value) == pytest.approx(math.exp(-0.5))
    assert not list(site.rglob("*.nbi"))


def test_no_room_for_the_compiled_loops(tmp_path):
    code = f"""
        import resource, kernelrl as krl
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        {ONE_KERNEL_VALUE}
    """
    assert float(python(code, NUMBA_CACHE_DIR=str(tmp_path))) == pytest.approx(math.exp(-0.5))
    assert not list(tmp_path.rglob("*.nbc"))


def test_old_files_survive_a_full_disk_and_a_kill(tmp_path):
    """A limit on the size of files makes a write fail or, with the signal on, kills the writer."""
    code = f"""
        import os, resource, signal, kernelrl as krl
        from functools import partial
        from pathlib import Path

        os.chdir({str(tmp_path)!r})
        data = krl.collect("CartPole-v1", steps=300)
        policy = krl.KBRL(krl.kernels.Gaussian(), 0.5).fit(data).policy_
        page = krl.report(policy)
        writers = {{"p.krl": policy.save, "p.c": policy.export, "p.html": page.save}}
        for suffix in "csv", "parquet", "npz":
            writers["log." + suffix] = partial(krl.write_transitions, data)

        def attempt(write, name, room, kill):
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
            try:
                write(name)
            except krl.InputError as error:
                os._exit(2 if str(error).endswith(": File too large.") else 1)
            finally:
                os._exit(0)

        for name, write in writers.items():
            write(name)
            size, written = Path(name).stat().st_size, sorted(Path().iterdir())
            for path in written:
                path.write_text("old")
            write = partial(write, force=True)
            for room in 10, size - 1:
                for kill in False, True:
                    status = attempt(write, name, room, kill)
                    assert status == (-signal.SIGXFSZ if kill else 2), (name, room, kill, status)
                    assert {{path.read_bytes() for path in written}} == {{b"old"}}, (name, room)
                    drafts = list(Path().glob(".*.partial"))
                    assert bool(drafts) == kill
                    for draft in drafts:
                        draft.unlink()
            for path in written:
                path.unlink()
    """
    python(code)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "log.csv")
    with pytest.raises(krl.InputError, match="not a regular file"):
        krl.write_transitions(krl.Transitions([0], [0], [0], [0]), pipe)
    assert pipe.is_fifo()


def test_threads_get_what_one_thread_does_and_leave_the_process_as_it_was(tmp_path):
    """The threads come first, so that they also race to import and to load the compiled loops."""
    code = f"""
        import os, warnings, kernelrl as krl
        from concurrent.futures import ThreadPoolExecutor

        import matplotlib

        os.chdir({str(tmp_path)!r})

        def job(seed):
            name = f"log{{seed}}.csv"
            krl.write_transitions(krl.collect("CartPole-v1", steps=400, seed=seed), name)
            data, kernel = krl.read_transitions(name), krl.kernels.Gaussian(0.3)
            models = krl.KBRL(kernel, 0.9), krl.KBSF(30, kernel, neighbors=(4, 3), additive=True)
            policies = [krl.fit(data), *(model.fit(data).policy_ for model in models)]
            policies[0].save("shared.krl")
            krl.load("shared.krl")
            page = krl.report(policies[1], "CartPole-v1", episodes=5)
            return [policy.q_values(data.states).tolist() for policy in policies], page.html

        style = dict(matplotlib.rcParams.copy().find_all("font|axes|svg"))
        with ThreadPoolExecutor(3) as threads:
            together = list(threads.map(job, [0, 1, 0]))
        assert together[0] == together[2] == job(0) != together[1]
        assert style == dict(matplotlib.rcParams.find_all("font|axes|svg"))
        assert ("ignore", None, Warning, None, 0) not in warnings.filters
    """
    python(code, NUMBA_NUM_THREADS="2")
