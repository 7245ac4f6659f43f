import platform

import pytest

from tests.programs import python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs it")
def test_once_an_engine_is_open_a_pictures_memory_is_reused(double):
    printed = python(f"""
        import resource, numpy as np, evo
        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            pictures = [np.ones(1_000_000, np.uint8) for _ in range(4)]
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        with evo.Engine({str(double)!r}, backend="onnxruntime"):
            print([faults() for _ in range(5)][-1])
    """)
    assert int(printed) < 50
